"""What the node asks of health, policy and the other modules."""

from collections.abc import Iterable

from hostengine.core.plan import LiveWatch
from hostengine.core.states import Notice


class Module:
    def follow(self) -> Iterable[LiveWatch]:
        """The definitions or the GPUs have changed. Returns what must be sampled from now on."""
        return ()

    def hear(self, notice: Notice, now: float) -> None:
        """Every event, in order, before the next `review`."""

    def review(self, now: float) -> None:
        """Look at the cache. Called each second, and after every change or event."""

    def store(self) -> None:
        """The engine is stopping: amend the definitions with what is only in memory."""
