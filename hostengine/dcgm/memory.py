"""Bounds the memory that connections hold in messages and unread replies.

Nobody waits for room, since a slow client could then hold up the others. Whoever holds the most loses a connection.
"""

from typing import Protocol

LIMIT_BYTES = 64 * 1024 * 1024
SMALL_BYTES = 64 * 1024  # A connection that holds no more than this is not counted.


class Holder(Protocol):
    is_dropped: bool

    @property
    def is_idle(self) -> bool: ...

    def drop(self) -> None: ...


class Memory:
    def __init__(self) -> None:
        self._by_share: dict[str, dict[Holder, int]] = {}  # The one that has held for longest comes first.

    def record(self, share: str, holder: Holder, size: int) -> None:
        """A dropped connection still holds its commands that are under way."""
        if size > SMALL_BYTES:
            self._by_share.setdefault(share, {})[holder] = size
        elif holder in self._by_share.get(share, ()):
            del self._by_share[share][holder]
            if not self._by_share[share]:
                del self._by_share[share]

    def enforce(self) -> None:
        while sum(map(_total, self._by_share.values())) > LIMIT_BYTES:
            greediest_first = sorted(self._by_share.values(), key=_total, reverse=True)
            for holders in greediest_first:
                if candidates := [each for each in holders if not each.is_dropped]:
                    next((each for each in candidates if each.is_idle), candidates[-1]).drop()
                    break
            else:
                return


def _total(sizes: dict[Holder, int]) -> int:
    return sum(sizes.values())
