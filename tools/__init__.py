"""For those who work on hostengine. None of this is in the wheel."""
