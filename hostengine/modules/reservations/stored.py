"""A reservation as it is stored. Times are monotonic, which holds across engines since the rows end with the boot."""

from dataclasses import dataclass

from hostengine.core.documents import Table
from hostengine.core.selection import Wish


@dataclass(frozen=True)
class Process:
    """The process that keeps a reservation alive. Its start tells it from a later one with the same pid."""

    pid: int
    started: int  # In clock ticks since the boot.
    key: str  # In the name of the descriptor that its children inherit. It is never shown.
    first_started: int  # Of the process that asked. No older one can have inherited anything from it.


@dataclass(frozen=True)
class Reservation:
    wish: Wish
    since: float
    uid: int | None = None  # None if the token's holder has asked over TCP.
    user: str | None = None
    has_quota: bool = True
    is_shared: bool = False
    process: Process | None = None  # A hold has one only while it waits.
    hold_s: float | None = None
    deadline: float | None = None  # Of the waiting, and then of the holding.
    uuids: tuple[str, ...] = ()  # None yet while it waits.


def _awaited_group(_: int, reservation: Reservation) -> int | None:
    return None if reservation.uuids else reservation.wish.group


RESERVATIONS = Table[int, Reservation]("reservation", group_of=_awaited_group, ends_with_boot=True, has_ids=True)
