class ActionFailed(Exception):
    """The message goes into the journal, which anyone can read, so it holds no URL and no program's output."""
