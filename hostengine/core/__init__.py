"""What the engine knows and decides, with no I/O and no clock. Every `now` is in monotonic seconds."""
