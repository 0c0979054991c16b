"""The state folder: its lock, its token and its database."""


class StoreError(Exception):
    """The state folder cannot be used. The message says why, and what to do."""
