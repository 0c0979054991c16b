"""Hands a card to vfio-pci for a virtual machine, and takes it back. Each is a workflow: wait, move, and else undo."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from enum import StrEnum, auto

from hostengine.core.errors import Code, Refusal
from hostengine.engine import Engine
from hostengine.hotplug.write import VFIO
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.stored import HANDOVERS, Handover
from hostengine.modules.devices.vfio import Vfio
from hostengine.workflows.runner import Action, End, Next, Run, Runner, Wait
from hostengine.workflows.stored import Progress, Workflow

KEPT = 16
POLL_S = 1

Act = Callable[[Run[Handover]], Awaitable[Next | End]]


class StepName(StrEnum):
    WAIT = auto()
    MOVE = auto()
    UNDO = auto()


class Handovers:
    def __init__(self, engine: Engine, cards: Cards, vfio: Vfio) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._vfio = vfio
        self._lock = asyncio.Lock()  # Two requests must not both start one.
        actions = {
            StepName.WAIT.value: Action(self._in_this_boot(self._wait), needs_disk=False),
            StepName.MOVE.value: Action(self._in_this_boot(self._move), needs_disk=False),  # It stores, or fails.
            StepName.UNDO.value: Action(self._in_this_boot(self._undo), needs_disk=False),
        }
        self._runner = Runner(engine, HANDOVERS, actions, KEPT, self._on_change)
        self._runner.go_on()

    def under_way(self, bus_id: str) -> Workflow[Handover] | None:
        return next((each for each in self._runner.open if each.data.bus_id == bus_id), None)

    async def perform(self, wanted: Handover, has_hung_up: Callable[[], Awaitable[bool]]) -> None:
        """Returns once it is done. A repeated request joins the one under way, and the opposite one ends its wait."""
        asked = time.time()
        async with self._lock:
            workflow = self._joined(wanted) or await self._start(wanted)
        if not workflow:
            return
        number = workflow.id
        has_joined = workflow.started < asked
        while not await self._engine.until(lambda: not self._runner.all[number].is_open, POLL_S):
            step = self._runner.all[number].step
            if step.name == StepName.UNDO and step.state is Progress.WAITING:
                failure = self._runner.all[number].data.failure
                raise Refusal(Code.OPERATION_FAILED, f"{failure}. It is undone later: {step.note}")
            if has_joined and step.name == StepName.WAIT and time.time() > asked + wanted.wait_s:
                raise Refusal(Code.IN_USE, f"{wanted.title} goes on waiting: {step.details or step.note}")
            if await has_hung_up() and not self._engine.is_stopping:
                self._cancel_if_waiting(number, "a client that waited for it has left")
        ended = self._runner.all[number]
        if ended.outcome is not Progress.DONE:
            raise Refusal(ended.data.refused_with or Code.OPERATION_FAILED, ended.reason)

    def _joined(self, wanted: Handover) -> Workflow[Handover] | None:
        other = self.under_way(wanted.bus_id)
        if not other:
            return None
        if other.data.to_guest == wanted.to_guest and other.step.name != StepName.UNDO:
            return other
        if not self._cancel_if_waiting(other.id, f"{wanted.title} was asked for"):
            raise Refusal(Code.IN_USE, f"{other.data.title} is under way: try again when it is over")
        return None

    def _cancel_if_waiting(self, number: int, why: str) -> bool:
        workflow = self._runner.all[number]
        is_waiting = workflow.step.name == StepName.WAIT
        if is_waiting:
            self._runner.interrupt(number, End(Progress.CANCELLED, f"{workflow.data.title} is cancelled, as {why}"))
        return is_waiting

    async def _start(self, wanted: Handover) -> Workflow[Handover] | None:
        await self._engine.rescan()  # libvirt may have moved the card a moment ago.
        driver = self._node.host.cards.get(wanted.bus_id)
        if driver not in (None, "nvidia", VFIO):
            raise Refusal(Code.CONFLICT, f"the card at {wanted.bus_id} belongs to {driver}, and is left alone")
        if not wanted.to_guest and driver == "nvidia":
            return None
        functions = await self._vfio.prepare(wanted)
        if wanted.to_guest and driver == VFIO and not functions:
            return None
        return self._runner.start(replace(wanted, driver_before=driver, functions=functions), StepName.WAIT)

    def _on_change(self, before: Workflow[Handover] | None, after: Workflow[Handover]) -> None:
        moving = frozenset(each.data.bus_id for each in self._runner.open if each.step.name != StepName.WAIT)
        if moving != self._node.definitions.boot.changing_driver:
            self._node.amend(lambda old: old.with_boot(changing_driver=moving))

    # The steps.

    def _in_this_boot(self, act: Act) -> Act:
        """A reboot has given every device back to its usual driver."""

        async def checked(run: Run[Handover]) -> Next | End:
            await self._engine.started()
            if run.workflow.step.boot_id != self._node.boot_id:
                return End(Progress.CANCELLED, "the node has rebooted")
            return await act(run)

        return checked

    async def _wait(self, run: Run[Handover]) -> Next | End:
        try:
            self._cards.require_no_operation()
            await self._vfio.require_free(run.data)
        except Refusal as refusal:
            if refusal.code is Code.IN_USE and time.time() < run.workflow.started + run.data.wait_s:
                raise Wait("the card is in use", POLL_S, details=str(refusal)) from None
            run.update(replace(run.data, refused_with=refusal.code))
            return End(Progress.FAILED, str(refusal))
        return Next(StepName.MOVE)

    async def _move(self, run: Run[Handover]) -> Next | End:
        handover = run.data
        self._wait_for_turn(handover)
        run.proceed()
        try:
            with (
                self._cards.operation(handover.title, handover.timeout_s),
                self._cards.announced("hand_over" if handover.to_guest else "take_back", [handover.bus_id]),
            ):
                await (self._vfio.hand_over if handover.to_guest else self._vfio.take_back)(handover)
        except Refusal as refusal:
            if not handover.to_guest and self._node.host.cards.get(handover.bus_id) == "nvidia":
                return End(Progress.FAILED, str(refusal))  # On vfio-pci, health could not say what is wrong with it.
            run.update(replace(handover, failure=str(refusal)))
            return Next(StepName.UNDO, state=Progress.FAILED)
        return End(Progress.DONE)

    async def _undo(self, run: Run[Handover]) -> Next | End:
        handover = run.data
        if self._cards.current:
            await self._engine.until(lambda: not self._cards.current, handover.timeout_s)
        self._wait_for_turn(handover)
        run.proceed()
        try:
            with self._cards.operation(f"the undoing of {handover.title}", handover.timeout_s):
                await self._vfio.undo(handover)
        except Refusal as refusal:
            return End(Progress.FAILED, f"{handover.failure}. It could not be undone: {refusal}")
        return End(Progress.FAILED, f"{handover.failure}. Everything is as it was")

    def _wait_for_turn(self, handover: Handover) -> None:
        if self._cards.current:
            raise Wait(f"{self._cards.current} is under way", POLL_S)
        if any(map(self._cards.is_busy, (handover.bus_id, *handover.functions))):
            raise Wait("the kernel is still busy with the card", POLL_S)
