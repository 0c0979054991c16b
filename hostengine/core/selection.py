"""What is asked of a choice of GPUs, and what stands in its way. Topology chooses, and reservations keep the choice."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from hostengine.core.errors import Refusal
from hostengine.core.inventory import Gpu


@dataclass(frozen=True)
class Wish:
    size: int | None
    by: str
    group: int
    entities: tuple[str, ...] = ()  # Exactly these, in place of a count.
    capability: str | None = None  # The lowest, as in 8.0.
    min_free_mib: int = 0
    idle: bool = False  # Leave out the busy ones.
    outside: tuple[str, ...] = ()  # UUIDs that the caller has not been given.

    @property
    def count(self) -> int:
        return self.size or len(self.entities)


class Claims(NamedTuple):
    """What others have been given or wait for, by UUID."""

    reserved: Collection[str] = ()  # Left out.
    shared: Collection[str] = ()  # These count as busy.
    awaited: Collection[str] = ()  # Left out, since an earlier waiter could use them.
    promised_mib: Mapping[str, int] = {}  # What those who share a GPU have asked for, and may not have taken yet.


class Obstacle(Enum):
    UNSUITED = auto()  # No waiting helps.
    OUT_OF_SERVICE = auto()  # It may return.
    TAKEN = auto()  # Until others are done with it.


class Objection(NamedTuple):
    obstacle: Obstacle
    reason: str


class Verdict(NamedTuple):
    wanted: int
    fit: list[Gpu]
    excluded: dict[Gpu, Objection]

    @property
    def is_met(self) -> bool:
        return len(self.fit) >= self.wanted

    def fit_but_for(self, *obstacles: Obstacle) -> list[Gpu]:
        return [*self.fit, *(gpu for gpu, objection in self.excluded.items() if objection.obstacle in obstacles)]


class Chooser(Protocol):
    """Judges any number of wishes by one reading of the GPUs."""

    def judge(self, wish: Wish, claims: Claims) -> Verdict: ...

    def too_few(self, verdict: Verdict) -> Refusal: ...

    async def pick(self, wish: Wish, claims: Claims, verdict: Verdict) -> list[Gpu]: ...
