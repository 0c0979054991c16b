"""The node has one drain in the scheduler, however many workflows want it out. It ends when the last lets go."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hostengine.core.documents import Table
from hostengine.core.notices import Notice
from hostengine.engine import Engine
from hostengine.schedulers.scheduler import NodeState, Scheduler, SchedulerError
from hostengine.workflows.runner import Wait

RECOVERY_S = 20.0  # One kind of request may fail each time that it is tried again, while the others work.

DRAINS = Table[str, str]("drain")  # The reason, by who wants the node out.


class Drains:
    """Where the scheduler does not answer, each method raises Wait, so that a step is simply tried again."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.error: str | None = None  # The latest, until the scheduler has been answering for a while.
        self._engine = engine
        self._node = engine.node
        self._lock = asyncio.Lock()
        self._recovery: asyncio.TimerHandle | None = None

    @property
    def reasons(self) -> Mapping[str, str]:
        """By owner."""
        return self._node.definitions.rows(DRAINS)

    async def state(self) -> NodeState:
        with self.asking():
            return await self.scheduler.state()

    async def hold(self, owner: str, reason: str) -> None:
        """Drains the node. It does not wait for the disk."""
        async with self._lock:
            if self.reasons.get(owner) != reason:
                self._node.amend(lambda stored: stored.with_row(DRAINS, owner, reason))
                self._engine.step_soon()
            with self.asking():
                await self.scheduler.drain("; ".join(self.reasons.values()))

    async def release(self, owner: str) -> None:
        """Undoes the engine's drain, unless another owner still wants the node out."""
        async with self._lock:
            others = [reason for name, reason in self.reasons.items() if name != owner]
            with self.asking():
                if others:
                    await self.scheduler.drain("; ".join(others))
                else:
                    await self.scheduler.resume()
            self.forget(owner)

    def forget(self, owner: str) -> None:
        """For a drain that someone else has undone."""
        if owner in self.reasons:
            self._node.amend(lambda stored: stored.without_rows(DRAINS, owner))
            self._engine.step_soon()

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Goes round any request to the scheduler, and journals when it stops or starts to answer."""
        try:
            yield
        except SchedulerError as error:
            self._set_error(str(error))
            raise Wait(f"{self.scheduler.name} does not answer, or refuses: {error}") from None
        if self.error and not self._recovery:
            self._recovery = asyncio.get_running_loop().call_later(RECOVERY_S, self._set_error, None)

    def _set_error(self, error: str | None) -> None:
        name = self.scheduler.name
        if self._recovery:
            self._recovery.cancel()
            self._recovery = None
        if error and not self.error:
            self._node.notices.append(Notice("scheduler_failed", f"{name} does not answer, or refuses: {error}"))
        elif self.error and not error:
            self._node.notices.append(Notice("scheduler_recovered", f"{name} answers again"))
        if error != self.error:
            self.error = error
            self._node.revision += 1
            self._engine.step_soon()
