"""Runs workflows. Each step is stored before it acts, and the next engine repeats the one that was under way."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Generic, NamedTuple

from hostengine.core.documents import Table
from hostengine.engine import Engine
from hostengine.workflows.stored import D, Progress, Step, Workflow

RETRY_S = 2
STORE_S = 5


class Next(NamedTuple):
    """A step's answer: go on with this one."""

    step: str
    note: str = ""
    state: Progress = Progress.DONE  # Of the step that ends.


class End(NamedTuple):
    """A step's answer: the workflow is over."""

    outcome: Progress
    reason: str = ""


class Wait(Exception):
    """The step cannot go on yet. It is run again from its start after these seconds, or at `Runner.wake`."""

    def __init__(self, reason: str, seconds: float | None = None, details: str = "") -> None:
        super().__init__(reason)
        self.details = details
        self.seconds = seconds


class Run(Generic[D]):
    """What a step is given."""

    def __init__(self, runner: "Runner[D]", workflow_id: int) -> None:
        self.id = workflow_id
        self._runner = runner

    @property
    def workflow(self) -> Workflow[D]:
        return self._runner.all[self.id]

    @property
    def data(self) -> D:
        return self.workflow.data

    def update(self, data: D) -> None:
        self._runner.update(self.id, data)

    def proceed(self) -> None:
        """Shows a step that has waited as running again."""
        self._runner.show(self.id, Progress.RUNNING, "")

    async def stored(self) -> None:
        """Returns once all updates so far are on disk, or raises Wait."""
        await self._runner.stored()


class Action(NamedTuple, Generic[D]):
    """What a step does. It must be safe to repeat, from any point."""

    act: Callable[[Run[D]], Awaitable[Next | End]]
    needs_disk: bool = True  # False for what a full disk must not hold up, such as a drain or a clean-up.


class Runner(Generic[D]):
    def __init__(
        self,
        engine: Engine,
        table: Table[int, Workflow[D]],
        actions: Mapping[str, Action[D]],
        kept: int,
        on_change: Callable[[Workflow[D] | None, Workflow[D]], None] = lambda before, after: None,
    ) -> None:
        """`kept` is how many ended workflows stay."""
        self._engine = engine
        self._node = engine.node
        self._table = table
        self._actions = actions
        self._kept = kept
        self._on_change = on_change
        self._part = f"workflow/{table.kind}"
        self._wakers: dict[int, asyncio.Event] = {}  # Of those that are being run.
        self._attempts: dict[int, asyncio.Task[None]] = {}

    @property
    def all(self) -> Mapping[int, Workflow[D]]:
        """Oldest first."""
        return self._node.definitions.rows(self._table)

    @property
    def open(self) -> list[Workflow[D]]:
        return [each for each in self.all.values() if each.is_open]

    def go_on(self) -> None:
        """Takes up what the last engine has left open. Call it once the modules are all there."""
        for workflow in self.open:
            self._spawn(workflow.id)

    def start(self, data: D, step: str) -> Workflow[D]:
        number = self._node.definitions.next_id(self._table)
        workflow = Workflow(number, data, time.time(), (self._new_step(step),))
        ended = [each.id for each in self.all.values() if not each.is_open]
        dropped = ended[: max(0, len(ended) - self._kept)]
        self._node.amend(lambda stored: stored.without_rows(self._table, *dropped))
        self._put(workflow)
        self._spawn(number)
        return workflow

    def update(self, workflow_id: int, data: D) -> None:
        self._put(replace(self.all[workflow_id], data=data))

    def show(self, workflow_id: int, state: Progress, note: str, details: str = "") -> None:
        self._put(self.all[workflow_id].with_step_in(state, note, time.time(), details))

    def wake(self) -> None:
        """Has the steps that wait tried again now."""
        for waker in self._wakers.values():
            waker.set()

    def interrupt(self, workflow_id: int, answer: Next | End) -> None:
        """Cancels the current step, and answers in its place. The next starts once that one has cleaned up."""
        if not self.all[workflow_id].is_open:
            return
        attempt = self._attempts.get(workflow_id)
        if attempt:
            attempt.cancel()
        self._advance(workflow_id, answer)
        self.wake()

    async def stored(self) -> None:
        """Returns once all changes so far are on disk, or raises Wait."""
        writer = self._engine.state_writer
        has_tried = await self._engine.until(writer.when_stored(), STORE_S)
        if not has_tried or writer.error:
            raise Wait(f"the step cannot be stored: {writer.error or 'the disk does not answer'}")

    def _spawn(self, workflow_id: int) -> None:
        if workflow_id not in self._wakers and not self._engine.is_stopping:
            self._wakers[workflow_id] = asyncio.Event()
            self._engine.spawn(self._run(workflow_id), self._part)

    async def _run(self, workflow_id: int) -> None:
        try:
            while workflow_id in self.all and self.all[workflow_id].is_open:
                # A task of its own, so that `interrupt` cancels the step and not the workflow.
                async with asyncio.TaskGroup() as group:
                    self._attempts[workflow_id] = group.create_task(self._attempt(workflow_id))
        finally:
            self._attempts.pop(workflow_id, None)
            del self._wakers[workflow_id]

    async def _attempt(self, workflow_id: int) -> None:
        waker = self._wakers[workflow_id]
        waker.clear()
        details = ""
        try:
            action = self._actions[self.all[workflow_id].step.name]
            if action.needs_disk:
                await self.stored()
            answer = await action.act(Run(self, workflow_id))
        except Wait as wait:
            reason = str(wait)
            details = wait.details
            seconds = wait.seconds or RETRY_S
            self._node.parts.succeed(self._part)
        except Exception as error:
            reason = f"it raised {type(error).__name__}: the engine's log has the cause"
            seconds = RETRY_S
            self._node.parts.fail_with(self._part, error)
        else:
            self._node.parts.succeed(self._part)
            if not _is_cancelled():
                self._advance(workflow_id, answer)
            return
        if _is_cancelled():
            return
        self.show(workflow_id, Progress.WAITING, reason, details)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await waker.wait()

    def _advance(self, workflow_id: int, answer: Next | End) -> None:
        now = time.time()
        workflow = self.all[workflow_id]
        if isinstance(answer, Next):
            self._put(workflow.with_step_in(answer.state, answer.note, now).with_next(self._new_step(answer.step)))
        else:
            self._put(workflow.with_end(answer.outcome, answer.reason, now))

    def _new_step(self, name: str) -> Step:
        return Step(name, time.time(), self._node.boot_id)

    def _put(self, workflow: Workflow[D]) -> None:
        before = self.all.get(workflow.id)
        if workflow != before:
            self._node.amend(lambda stored: stored.with_row(self._table, workflow.id, workflow))
            self._on_change(before, workflow)
            self._engine.step_soon()


def _is_cancelled() -> bool:
    """A step that has swallowed its cancellation must not answer for the step after it."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
