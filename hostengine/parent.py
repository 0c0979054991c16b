"""Ties a child of the engine to its life. The driver process imports this, so it imports next to nothing."""

import ctypes
import signal

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """A parent that is gone already sends no signal, so the caller must find that out for itself."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
