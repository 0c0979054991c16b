"""Decides whether a request to the metrics port is answered: by its rate, and by its password."""

import asyncio
import base64
import hashlib
from typing import NamedTuple

from hostengine.core.shares import Shares

WAITING_LOGINS = 32  # One address gets half of them.
REMEMBERED_LOGINS = 256


class RateLimit(NamedTuple):
    interval_s: float
    burst: int


class TokenBucket:
    """It starts full, and gains one token in each interval."""

    def __init__(self, limit: RateLimit, now: float) -> None:
        self._limit = limit
        self._tokens: float = limit.burst
        self._counted_at = now

    def take(self, now: float) -> bool:
        gained = (now - self._counted_at) / self._limit.interval_s
        self._tokens = min(self._tokens + gained, self._limit.burst)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Logins:
    """bcrypt is slow on purpose, so it runs off the loop, one check at a time, and a good login is remembered."""

    def __init__(self, users: tuple[tuple[str, str], ...]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in users}
        self._good: set[bytes] = set()
        self._lock = asyncio.Lock()
        self._waiting = Shares(WAITING_LOGINS)

    def knows(self, authorization: bytes) -> bool:
        """Whether it has been found good before."""
        return hashlib.sha256(authorization).digest() in self._good

    async def status(self, authorization: bytes, caller: str = "") -> int:
        """200, 401, or 429 if too many wait to be checked."""
        digest = hashlib.sha256(authorization).digest()
        if not self._hashes or digest in self._good:
            return 200
        scheme, _, encoded = authorization.partition(b" ")
        if scheme.lower() != b"basic":
            return 401
        if self._waiting.room(caller) < 1:
            return 429
        self._waiting.add(caller, 1)
        try:
            async with self._lock:
                if digest not in self._good and not await asyncio.to_thread(self._is_good, encoded):
                    return 401
                if len(self._good) >= REMEMBERED_LOGINS:
                    self._good.clear()
                self._good.add(digest)
                return 200
        finally:
            self._waiting.add(caller, -1)

    def _is_good(self, encoded: bytes) -> bool:
        import bcrypt

        try:
            user, _, password = base64.b64decode(encoded).partition(b":")
            # An unknown user is checked against the cheapest hash, so that timing does not show who exists.
            hashed = self._hashes.get(user) or min(self._hashes.values(), key=lambda known: known.split(b"$")[2])
            matches = bcrypt.checkpw(password[:72], hashed)  # bcrypt takes no more.
        except ValueError:
            return False
        return matches and user in self._hashes
