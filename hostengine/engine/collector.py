"""What the engine asks of a source of entities and values."""

from abc import ABC, abstractmethod
from functools import cached_property
from math import inf


class Collector(ABC):
    """Finds the entities of its kinds, and reads what the node plans for them.

    These methods run on the loop and never block. An exception in one costs only this collector's answers.
    """

    name: str

    @cached_property
    def part(self) -> str:
        return f"collector/{self.name}"

    @property
    def due_at(self) -> float:
        """When it next needs a poll, in monotonic seconds."""
        return -inf

    @abstractmethod
    def poll(self, is_forced: bool) -> None:
        """Start a read, if one is due or forced. Called after a uevent, and twice a second while it is due or fails."""

    @abstractmethod
    def step(self) -> None:
        """The node has taken a step, and its plan may be new."""

    @abstractmethod
    def stop(self) -> None:
        """The engine is stopping. Called at each step from then on."""

    @property
    @abstractmethod
    def is_reading(self) -> bool:
        """A read that `poll` has started is outstanding."""

    @property
    def has_processes(self) -> bool:
        return False
