"""The steps of a maintenance. Each is safe to repeat."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from hostengine.core.errors import Code, Refusal
from hostengine.engine import Engine
from hostengine.modules.maintenance import client
from hostengine.modules.maintenance.stored import Maintenance, StepFailure, StepName
from hostengine.schedulers.scheduler import DrainedBy
from hostengine.workflows.drains import Drains
from hostengine.workflows.runner import Action, End, Next, Run, Wait
from hostengine.workflows.stored import Progress

SERVICES_S = 300
CHECK_S = 600  # For a client that the engine cannot see to report on its checks.
KEPT_OUT_POLL_S = 15
NAMED = 3  # Jobs or processes, in a note.

MaintenanceRun = Run[Maintenance]


class Latch(Protocol):
    async def detach(self, wait_s: float, is_abandoned: Callable[[], Awaitable[bool]], restores: bool) -> None: ...

    async def attach(self, wait_s: float, is_abandoned: Callable[[], Awaitable[bool]]) -> None: ...


class Daemons(Protocol):
    async def stop_daemons(self, timeout_s: float) -> Sequence[str]: ...

    async def start_daemons(self, timeout_s: float) -> Sequence[str]: ...

    async def restart_resets_gpus(self, name: str) -> bool: ...


class Peers(NamedTuple):
    """What a maintenance needs of the other modules."""

    latch: Latch
    daemons: Daemons
    drains: Drains | None
    health_failure: Callable[[], Awaitable[str | None]]  # The id of an incident that keeps the node from work.
    obstacle: Callable[[], str | None]  # What would run into the command, such as a reset or a reboot.


def owner_of(maintenance_id: int) -> str:
    return f"maintenance {maintenance_id}"


class Steps:
    def __init__(self, engine: Engine, peers: Peers, end_earlier: Callable[[int], None]) -> None:
        self._engine = engine
        self._node = engine.node
        self._peers = peers
        self._end_earlier = end_earlier

    @property
    def actions(self) -> dict[str, Action[Maintenance]]:
        """A full disk refuses the detach. It holds up neither the drain nor the way back from that."""
        return {
            StepName.DRAIN: Action(self._drain, needs_disk=False),
            StepName.WAIT_FOR_WORK: Action(self._wait_for_work, needs_disk=False),
            StepName.DETACH: Action(self._detach, needs_disk=False),
            StepName.STOP_SERVICES: Action(self._stop_services, needs_disk=False),
            StepName.COMMAND: Action(self._await_command, needs_disk=False),
            StepName.START_SERVICES: Action(self._start_services, needs_disk=False),
            StepName.ATTACH: Action(self._attach, needs_disk=False),
            StepName.CHECK: Action(self._check, needs_disk=False),
            StepName.RESUME: Action(self._resume, needs_disk=False),
            StepName.KEEP_OUT: Action(self._keep_out, needs_disk=False),
        }

    @property
    def _drains(self) -> Drains:
        if not self._peers.drains:
            raise Wait("the engine has been restarted without --scheduler")
        return self._peers.drains

    # Before the command.

    async def _drain(self, run: MaintenanceRun) -> Next:
        if await self._is_called_off(run):
            return Next(StepName.RESUME, state=Progress.CANCELLED)
        await self._drains.hold(owner_of(run.id), "maintenance")
        return Next(StepName.WAIT_FOR_WORK)

    async def _wait_for_work(self, run: MaintenanceRun) -> Next:
        if await self._is_called_off(run):
            return Next(StepName.RESUME, state=Progress.CANCELLED)
        state = await self._drains.state()
        if state.drained_by is DrainedBy.NOBODY:
            _fail(run, Refusal(Code.OPERATION_FAILED, "someone has undone the drain"))
            return Next(StepName.KEEP_OUT, state=Progress.FAILED)
        if state.work:
            raise Wait(f"work is still running: {_listed(state.work)}")
        return Next(StepName.DETACH)

    async def _detach(self, run: MaintenanceRun) -> Next:
        if await self._is_called_off(run):
            return Next(StepName.ATTACH, state=Progress.CANCELLED)
        if not run.data.has_detached and (obstacle := self._peers.obstacle()):
            raise Wait(obstacle)
        if run.data.stops_services and not run.data.has_detached:  # The GPUs are known best while they are attached.
            needs_reset = await self._peers.daemons.restart_resets_gpus("fabric-manager")
            run.update(replace(run.data, restart_needs_reset=needs_reset))
        run.update(replace(run.data, has_detached=True))  # It is stored with the latch at the latest.
        try:
            await self._peers.latch.detach(run.data.lease_wait_s, lambda: self._is_called_off(run), True)
        except Refusal as refusal:
            if not await self._is_called_off(run):
                _fail(run, refusal)
            return Next(StepName.ATTACH, state=Progress.FAILED)
        return Next(StepName.STOP_SERVICES if run.data.stops_services else StepName.COMMAND)

    async def _stop_services(self, run: MaintenanceRun) -> Next:
        if await self._is_called_off(run):
            return Next(StepName.START_SERVICES, state=Progress.CANCELLED)
        try:
            stopped = await self._peers.daemons.stop_daemons(SERVICES_S)
        except Refusal as refusal:
            if refusal.code in (Code.NOT_SUPPORTED, Code.NO_PERMISSION):
                run.update(replace(run.data, services_obstacle=str(refusal)))
                return Next(StepName.COMMAND, "the services are left to the client")
            _fail(run, refusal)
            return Next(StepName.START_SERVICES, state=Progress.FAILED)
        run.update(replace(run.data, services=tuple(dict.fromkeys([*run.data.services, *stopped]))))
        return Next(StepName.COMMAND)

    async def _is_called_off(self, run: MaintenanceRun) -> bool:
        seen = await self._look(run)
        return run.data.is_released or seen.is_client_gone

    # The command.

    async def _await_command(self, run: MaintenanceRun) -> Next:
        if run.data.is_released:
            run.update(replace(run.data, is_ready=True))  # A killed engine may have said so, and not stored it.
            return Next(StepName.START_SERVICES)
        seen = await self._look(run)
        is_attached_by_hand = not self._node.definitions.is_driver_detached and not seen.has_client
        if seen.processes == [] or is_attached_by_hand:
            has_rebooted = run.data.boot_id != self._node.boot_id
            cause = "the node was rebooted" if has_rebooted else "its client did not report"
            _note_trouble(run, f"the command's result is unknown, as {cause}")
            return Next(StepName.START_SERVICES, state=Progress.FAILED)
        if not run.data.is_ready:
            await run.stored()  # The next engine must not stop services under a running command.
            run.update(replace(run.data, is_ready=True))
            await self._engine.stored()
        if seen.processes and not seen.has_client:
            raise Wait(f"its client is gone, and these still run: {_listed(seen.processes)}")
        raise Wait("its command runs")

    async def _look(self, run: MaintenanceRun) -> client.Seen:
        return await asyncio.to_thread(client.look, run.data, self._node.boot_id)

    # After the command.

    async def _start_services(self, run: MaintenanceRun) -> Next:
        if run.data.stops_services and not run.data.services_obstacle and not _stays_detached(run.data):
            try:
                await self._peers.daemons.start_daemons(SERVICES_S)
            except Refusal as refusal:
                if refusal.code is Code.IN_USE:  # Another operation is under way.
                    raise Wait(str(refusal)) from None
                _fail(run, refusal)
                return Next(StepName.ATTACH, state=Progress.FAILED)
        return Next(StepName.ATTACH)

    async def _attach(self, run: MaintenanceRun) -> Next | End:
        if self._node.definitions.is_driver_detached and not _stays_detached(run.data):
            try:
                await self._attach_or_unlatch(run)
            except Refusal as refusal:
                if refusal.code is Code.STORAGE and not run.data.is_released:
                    raise Wait(str(refusal)) from None
                _fail(run, refusal)
        if not run.data.drains:
            return _outcome(run.data)
        return Next(StepName.CHECK if run.data.is_ready or run.data.trouble else StepName.RESUME)

    async def _attach_or_unlatch(self, run: MaintenanceRun) -> None:
        try:
            await self._peers.latch.attach(0, _never)
        except Refusal:
            # Nobody is there to try again. Unlatched, the engine does that itself, and reports the node as failed.
            if not run.data.is_released and not _stays_detached(run.data) and not self._engine.is_stopping:
                await self._engine.change(lambda node: node.definitions.with_latch(None))
            raise

    async def _check(self, run: MaintenanceRun) -> Next:
        """The client checks the GPUs, their settings and the fabric."""
        if not run.data.trouble and run.data.exit_code is None:
            is_overdue = time.time() - run.workflow.step.started > CHECK_S
            if not is_overdue and not (await self._look(run)).is_client_gone:
                raise Wait("its client checks the GPUs")
        if run.data.exit_code is None:
            _note_trouble(run, "its client did not report")
        elif run.data.exit_code:
            _note_trouble(run, f"it exited with {run.data.exit_code}")
        elif incident := await self._peers.health_failure():
            _note_trouble(run, f"the node has the failure {incident}")
        if run.data.trouble:
            return Next(StepName.KEEP_OUT, state=Progress.FAILED)
        self._end_earlier(run.id)
        return Next(StepName.RESUME)

    async def _resume(self, run: MaintenanceRun) -> End:
        if owner_of(run.id) in self._drains.reasons:
            await self._drains.release(owner_of(run.id))
        return _outcome(run.data)

    async def _keep_out(self, run: MaintenanceRun) -> End:
        """Until an operator resumes the node, or makes the drain their own."""
        owner = owner_of(run.id)
        reason = f"maintenance failed: {run.data.trouble}"
        if (await self._drains.state()).drained_by is not DrainedBy.ENGINE:
            if self._drains.reasons.keys() - {owner}:
                self._drains.forget(owner)  # A release would drain the node again for the others.
            else:
                await self._drains.release(owner)  # The engine's marks may still be on the node.
            return _outcome(run.data)
        if self._drains.reasons.get(owner) != reason:
            await self._drains.hold(owner, reason)
        raise Wait(f"the node stays drained: {run.data.trouble}", KEPT_OUT_POLL_S)


def _stays_detached(maintenance: Maintenance) -> bool:
    if not maintenance.has_detached:
        return True
    return maintenance.is_latched_by_operator and not (maintenance.is_ready and maintenance.is_released)


def _outcome(maintenance: Maintenance) -> End:
    if maintenance.trouble:
        return End(Progress.FAILED, maintenance.trouble)
    if not maintenance.is_ready:
        return End(Progress.CANCELLED, "its client left before the command")
    return End(Progress.DONE)


def _fail(run: MaintenanceRun, refusal: Refusal) -> None:
    step = StepName(run.workflow.step.name)
    failure = StepFailure(step, refusal.code.value, str(refusal))
    run.update(replace(run.data, failures=(*run.data.failures, failure)))
    _note_trouble(run, f"the step {step} failed ({refusal.code})")


def _note_trouble(run: MaintenanceRun, trouble: str) -> None:
    run.update(replace(run.data, trouble=run.data.trouble or trouble))


def _listed(items: Sequence[object]) -> str:
    text = ", ".join(map(str, items[:NAMED]))
    return f"{text} and {len(items) - NAMED} more" if len(items) > NAMED else text


async def _never() -> bool:
    return False
