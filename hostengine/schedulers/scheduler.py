"""What a repair asks of Slurm or Kubernetes."""

from abc import abstractmethod
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple, Protocol


class SchedulerError(Exception):
    """It did not answer, or refused. The text says which, for the operator, and holds no secret."""


class DrainedBy(StrEnum):
    NOBODY = auto()
    ENGINE = auto()
    OTHER = auto()  # An operator or another program, also if it came after the engine's own drain.


class NodeState(NamedTuple):
    drained_by: DrainedBy
    reason: str
    work: Sequence[str]  # The jobs or pods that have not ended, by name. Pods that belong to the node are left out.
    other_work: Sequence[str] = ()  # Pods without a GPU, which `work` lacks. Only a reboot has to wait for them.


class Cluster(NamedTuple):
    """What the breaker counts. Every engine reads the same, so all agree on who was first."""

    nodes: int
    drained: Sequence[str]  # The nodes that engines have taken out, earliest first, and by name within one second.


class Card(NamedTuple):
    bus_id: str
    uuid: str | None
    minor: int | None


class Finding(NamedTuple):
    """An open incident, as it is shown in the scheduler."""

    system: str
    rule: str
    is_failure: bool
    message: str


class Scheduler(Protocol):
    """The view of one node. Each method is safe to repeat, has a deadline, and raises only SchedulerError."""

    name: str
    node_name: str

    @abstractmethod
    async def state(self) -> NodeState: ...

    @abstractmethod
    async def cluster(self) -> Cluster: ...

    @abstractmethod
    async def drain(self, reason: str) -> None:
        """Stops new work. Another's drain keeps its reason and stays theirs. The engine's own gets the new reason."""

    @abstractmethod
    async def resume(self) -> None:
        """Undoes the engine's own drain, and nothing else."""

    @abstractmethod
    async def evict(self) -> Sequence[str]:
        """Asks running work to leave. Returns what cannot be evicted now, each with its reason."""

    async def evict_others(self) -> Sequence[str]:
        """The same for `other_work`."""
        return ()

    @abstractmethod
    async def reboot(self, reason: str) -> None:
        """Asks for a reboot of the drained node, which stays drained after it."""

    @abstractmethod
    async def cancel_reboot(self) -> None:
        """Takes back the engine's own request, if it is still open."""

    async def pause_gpu_clients(self) -> None:
        """Asks the scheduler's own programs that hold the GPUs to leave, for a reset. It does not wait for them."""

    async def resume_gpu_clients(self) -> None:
        """Lets those back that the engine has paused."""

    async def publish(self, findings: Sequence[Finding]) -> None:
        """Shows the node's health, where the scheduler has a place for it."""

    async def announce(self, kind: str, text: str, is_warning: bool) -> None:
        """Shows a step of a repair, where the scheduler has a place for it."""

    async def exclude(self, cards: Sequence[Card], reason: str) -> str | None:
        """Keeps exactly these cards from new work, and no longer any others. Returns why not, if there is no way."""
        return f"{self.name} has no way to keep one GPU from new work" if cards else None

    async def close(self) -> None:
        """The engine is stopping."""
