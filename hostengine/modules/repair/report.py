"""Repairs as clients and the journal see them."""

from collections.abc import Iterator
from typing import Any, cast

from dcgmi_py import types
from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.notices import Detail, Notice
from hostengine.modules.repair import history
from hostengine.modules.repair.faults import summary
from hostengine.modules.repair.stored import REPAIRS, Fault, Repair
from hostengine.workflows.stored import Progress, Step, Workflow


def views(definitions: Definitions, with_details: bool) -> list[types.Repair]:
    holder = history.current(definitions) if history.holds_node(definitions) else None
    return [_view(each, each is holder, with_details) for each in definitions.rows(REPAIRS).values()]


def find(definitions: Definitions, number: int, with_details: bool) -> types.Repair:
    for view in views(definitions, with_details):
        if view["id"] == number:
            return view
    raise Refusal(Code.UNKNOWN_REPAIR, f"there is no repair {number}: `dcgmi_py repair` lists them")


def current(definitions: Definitions) -> types.Repair | None:
    workflow = history.current(definitions)
    return _view(workflow, history.holds_node(definitions), with_details=False) if workflow else None


def _view(workflow: Workflow[Repair], holds_node: bool, with_details: bool) -> types.Repair:
    repair = workflow.data
    return types.Repair(
        id=workflow.id,
        state=cast(Any, workflow.state.value),
        dry_run=repair.is_dry_run,
        summary=summary(repair.faults),
        reason=_note(workflow.step, with_details),
        needs_person=cast(Any, repair.hindrance.value) if repair.hindrance and workflow.is_open else None,
        holds_node=holds_node,
        isolated_gpus=[card.bus_id for card in repair.cards],
        diagnostic=repair.diagnostic,
        started=workflow.started,
        ended=workflow.ended,
        incidents=[_incident(fault) for fault in repair.faults],
        steps=[_step(step, with_details) for step in workflow.steps],
    )


def _incident(fault: Fault) -> types.RepairIncident:
    remedy = cast(Any, fault.cure.remedy.value)
    return types.RepairIncident(id=fault.id, rule=fault.rule, remedy=remedy, message=fault.message)


def _note(step: Step, with_details: bool) -> str:
    return f"{step.note}: {step.details}" if with_details and step.details else step.note


def _step(step: Step, with_details: bool) -> types.RepairStep:
    state = cast(Any, step.state.value)
    note = _note(step, with_details)
    return types.RepairStep(name=str(step.name), state=state, note=note, started=step.started, ended=step.ended)


def notices(before: Workflow[Repair] | None, after: Workflow[Repair]) -> Iterator[Notice]:
    """Of its start, of each step's end, and of its own."""
    if before is None:
        yield notice("repair_started", after, f"has started: {summary(after.data.faults)}")
    elif before.is_open and not after.is_open:
        words = {Progress.DONE: "is done", Progress.FAILED: "has failed", Progress.CANCELLED: "is cancelled"}
        yield notice(f"repair_{after.state}", after, f"{words[after.state]}: {after.reason}")
    elif (before.step.name, before.step.started) != (after.step.name, after.step.started):
        ended = after.steps[-2]
        text = f"has ended its step {ended.name} ({ended.state}): {ended.note}"
        yield notice("repair_step", after, text, step=str(ended.name), state=ended.state.value)


def notice(kind: str, workflow: Workflow[Repair], text: str, **data: Detail) -> Notice:
    is_dry_run = workflow.data.is_dry_run
    name = f"repair {workflow.id}, a dry run," if is_dry_run else f"repair {workflow.id}"
    return Notice(kind, f"{name} {text}", data={"repair": workflow.id, "dry_run": is_dry_run, **data})
