"""Begins maintenances, one at a time, takes their clients' reports, and journals them."""

import asyncio
from dataclasses import replace
from typing import Any, Literal, cast

from dcgmi_py import types
from dcgmi_py.maintenance.processes import unmark_self
from hostengine.core.errors import Code, Refusal
from hostengine.core.notices import Detail, Notice
from hostengine.engine import Engine
from hostengine.modules.maintenance import client
from hostengine.modules.maintenance.steps import Peers, Steps, owner_of
from hostengine.modules.maintenance.stored import MAINTENANCES, Maintenance, StepName
from hostengine.workflows.runner import End, Runner
from hostengine.workflows.stored import Progress, Workflow

KEPT = 10
PREPARING = (StepName.DRAIN, StepName.WAIT_FOR_WORK, StepName.DETACH, StepName.STOP_SERVICES)


class Maintenances:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._node = engine.node
        self._drains = peers.drains
        self._runner = Runner(engine, MAINTENANCES, Steps(engine, peers, self._end_earlier).actions, KEPT, self._report)
        for workflow in self._runner.open:
            unmark_self(workflow.data.mark)  # The command may have started this engine, which would wait for itself.
        self._runner.go_on()

    async def begin(self, mark: int, drains: bool, stops_services: bool, lease_wait_s: float) -> types.Maintenance:
        if drains and not self._drains:
            raise Refusal(Code.NOT_CONFIGURED, "a drain needs an engine that was started with --scheduler")
        proc = await asyncio.to_thread(client.locate, self._engine.root, mark)
        active = self._active
        if active and active.data.mark == mark:  # The first answer was lost.
            return _view(active)
        if active:
            message = f"maintenance {active.id} is not over, at its step {active.step.name}"
            if active.step.note:
                message += f": {active.step.note}"
            if active.step.name == StepName.COMMAND:
                message += ". If its client is gone, `dcgmi_py set --attach-driver` ends it"
            raise Refusal(Code.IN_USE, message)
        maintenance = Maintenance(
            mark=mark,
            boot_id=self._node.boot_id,
            proc=proc,
            drains=drains,
            stops_services=stops_services,
            lease_wait_s=lease_wait_s,
            is_latched_by_operator=self._node.definitions.is_driver_detached,
        )
        return _view(self._runner.start(maintenance, StepName.DRAIN if drains else StepName.DETACH))

    def view(self, maintenance_id: int) -> types.Maintenance:
        return _view(self._find(maintenance_id))

    def release(self, maintenance_id: int) -> None:
        self._update(self._find(maintenance_id), is_released=True)

    def finish(self, maintenance_id: int, exit_code: int) -> None:
        self._update(self._find(maintenance_id), is_released=True, exit_code=exit_code)

    def note_plain_detach(self) -> None:
        if self._active:
            self._update(self._active, is_latched_by_operator=True)

    def wake(self) -> None:
        self._runner.wake()

    @property
    def _active(self) -> Workflow[Maintenance] | None:
        return next((each for each in self._runner.open if each.step.name != StepName.KEEP_OUT), None)

    def _find(self, maintenance_id: int) -> Workflow[Maintenance]:
        if maintenance_id not in self._runner.all:
            raise Refusal(Code.UNKNOWN_MAINTENANCE, f"there is no maintenance {maintenance_id}")
        return self._runner.all[maintenance_id]

    def _update(self, workflow: Workflow[Maintenance], **changes: Any) -> None:
        if workflow.is_open:
            self._runner.update(workflow.id, replace(workflow.data, **changes))
            self._runner.wake()

    def _end_earlier(self, maintenance_id: int) -> None:
        """One that has gone well makes up for those that keep the node out."""
        for workflow in self._runner.open:
            if workflow.id != maintenance_id and self._drains:
                self._runner.interrupt(workflow.id, End(Progress.FAILED, workflow.data.trouble or ""))
                self._drains.forget(owner_of(workflow.id))

    def _report(self, before: Workflow[Maintenance] | None, after: Workflow[Maintenance]) -> None:
        """A step's note may name jobs and programs, so the journal does not get it."""
        if before and (before.step.name, before.outcome) == (after.step.name, after.outcome):
            return
        text = f"is at its step {after.step.name}" if after.is_open else f"has ended as {after.state}"
        if after.data.trouble:
            text += f": {after.data.trouble}"
        data: dict[str, Detail] = {"id": after.id, "step": str(after.step.name), "state": after.state.value}
        self._node.notices.append(Notice("maintenance", f"maintenance {after.id} {text}", data=data))


def _view(workflow: Workflow[Maintenance]) -> types.Maintenance:
    data = workflow.data
    return types.Maintenance(
        id=workflow.id,
        state=cast(Any, workflow.state.value),
        phase=_phase(workflow),
        step=str(workflow.step.name),
        note=workflow.step.note,
        sees_processes=data.proc is not None,
        services=list(data.services),
        services_obstacle=data.services_obstacle,
        restart_needs_reset=data.restart_needs_reset,
        failures=[
            types.StepFailure(step=each.step.value, code=each.code, message=each.message) for each in data.failures
        ],
        trouble=data.trouble,
    )


def _phase(workflow: Workflow[Maintenance]) -> Literal["preparing", "ready", "restoring", "restored", "over"]:
    step = workflow.step.name
    if not workflow.is_open or step == StepName.KEEP_OUT:
        return "over"
    if step in (StepName.CHECK, StepName.RESUME):
        return "restored"
    if step in PREPARING or (step == StepName.COMMAND and not workflow.data.is_ready):
        return "preparing"
    return "ready" if step == StepName.COMMAND and not workflow.data.is_released else "restoring"
