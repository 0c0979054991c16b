"""The supervisor's records: one for each driver process, and one for each bound card."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hostengine.core.boot import KnownGpu
from hostengine.core.entity import State
from hostengine.core.host import Binding, Host
from hostengine.core.messages import Identity

# An excluded card must be tried at least every 10 s, and may first have to wait for the probe of a hung one.
MAX_RETRY_S = 4
OUT_OF_REACH = "out_of_reach"
REACH_RETRY_S = 60  # What a container may open hardly ever changes, and each try costs a process.


def retry_delay(failures: int) -> float:
    return min(MAX_RETRY_S, 0.25 * 2.0 ** min(failures, 5))


class CardStatus(NamedTuple):
    """What NVML last showed of a card. The state is None until it has been tried."""

    identity: Identity | None = None
    state: State | None = None
    reason: str | None = None


@dataclass
class CardRecord:
    status: CardStatus = field(default_factory=CardStatus)
    is_excluded: bool = False  # It has failed, and is left out of new main sessions until it passes a probe.
    before_restart: KnownGpu | None = None  # What the last engine knew of it, if that had it attached.
    missed_windows: int = 0
    failures: int = 0
    retry_at: float = 0

    def set_state(self, state: State | None, reason: str | None = None) -> None:
        if state is not self.status.state or reason != self.status.reason:
            self.status = CardStatus(self.status.identity, state, reason)

    def postpone(self, tried_at: float) -> None:
        self.failures += 1
        self.retry_at = tried_at + retry_delay(self.failures)


@dataclass(eq=False)
class Session:
    """A driver process, from the decision to start it until it has exited."""

    host: Host  # As it was at the start: NVML's view is a snapshot.
    started_at: float
    cards: dict[str, Binding]  # By bus id.
    is_serial: bool  # It reads one card at a time, so that a crash can be traced to its card.
    heard_at: float = field(init=False)
    awaited: set[Binding] = field(init=False)  # The cards that have neither answered nor failed yet.
    entered: Binding | None = None  # The card that a serial session is reading now.
    version: str | None = None  # Set once nvmlInit has returned.
    has_gpus: bool = False  # By NVML's count.
    settled_at: float | None = None  # When the last of its cards answered or failed.
    stopped_at: float | None = None  # When the engine was told to kill it.
    is_superseded: bool = False  # It is to be replaced, as when a card has passed its probe and needs a new handle.
    tests_library: bool = False

    def __post_init__(self) -> None:
        self.heard_at = self.started_at
        self.awaited = set(self.cards.values())

    def excuse_pause(self, seconds: float, now: float) -> None:
        """The engine was paused, and the process may have been too, so that time counts against no deadline."""
        self.heard_at = now
        if not self.version:
            self.started_at = min(now, self.started_at + seconds)
        if self.stopped_at is not None:
            self.stopped_at = min(now, self.stopped_at + seconds)

    def stop(self, now: float) -> None:
        if self.stopped_at is None:
            self.stopped_at = now
