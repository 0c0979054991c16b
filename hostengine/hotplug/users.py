"""Users' names. NSS may ask a server that never answers, so each uid is looked up on a thread of its own."""

import pwd
import threading
import time
from contextlib import suppress
from functools import lru_cache

WAIT_S = 1
FRESH_S = 3600
RETRY_S = 60  # NSS also answers "no such user" while its server is down.


class _User:
    def __init__(self, uid: int) -> None:
        self._uid = uid
        self._name = str(uid)
        self._due_at = 0.0
        self._is_known = threading.Event()
        self._wait_until = time.monotonic() + WAIT_S
        self._is_asking = threading.Lock()

    def name(self) -> str:
        if time.monotonic() >= self._due_at and self._is_asking.acquire(blocking=False):
            threading.Thread(target=self._ask, name="user", daemon=True).start()
        self._is_known.wait(max(0, self._wait_until - time.monotonic()))
        return self._name

    def _ask(self) -> None:
        fresh_s = RETRY_S
        with suppress(KeyError, OSError):
            self._name = printable(pwd.getpwuid(self._uid).pw_name)
            fresh_s = FRESH_S
        self._due_at = time.monotonic() + fresh_s
        self._is_known.set()
        self._is_asking.release()


_user = lru_cache(maxsize=4096)(_User)


def user_name(uid: int) -> str:
    """The uid's digits, while it has no name. The first call for a uid can take a second, so it is not for the loop."""
    return _user(uid).name()


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)
