"""Bounds the memory that connections hold in messages and unread replies.

Nobody waits for room, since a slow client could then hold up the others. The caller that holds the most loses the
connection that has held for longest, which a prompt client's never has.
"""

from typing import Protocol

LIMIT_BYTES = 64 * 1024 * 1024
SMALL_BYTES = 64 * 1024  # A connection that holds no more than this is not counted.


class Holder(Protocol):
    is_dropped: bool

    @property
    def serves_admin(self) -> bool: ...

    def drop(self) -> None: ...


class Memory:
    def __init__(self) -> None:
        self._by_share: dict[str, dict[Holder, int]] = {}  # The one that has held for longest comes first.

    def record(self, share: str, holder: Holder, size: int) -> None:
        if size > SMALL_BYTES:
            self._by_share.setdefault(share, {})[holder] = size
        elif holder in self._by_share.get(share, ()):
            del self._by_share[share][holder]
            if not self._by_share[share]:
                del self._by_share[share]

    def enforce(self) -> None:
        while self._is_full():
            for sizes in sorted(self._by_share.values(), key=lambda sizes: sum(sizes.values()), reverse=True):
                if holders := [each for each in sizes if not each.is_dropped]:
                    min(holders, key=lambda each: each.serves_admin).drop()
                    break
            else:
                return

    def _is_full(self) -> bool:
        """A dropped connection holds its commands until they end. Those get as much room again, to spare the others."""
        held = [(holder, size) for sizes in self._by_share.values() for holder, size in sizes.items()]
        total = sum(size for _, size in held)
        connected = sum(size for holder, size in held if not holder.is_dropped)
        return connected > LIMIT_BYTES or total > 2 * LIMIT_BYTES
