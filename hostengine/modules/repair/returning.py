"""The steps that test the node and return it."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.modules.repair import draining
from hostengine.modules.repair.context import Context, RepairRun, poll_s, stopping, waiting
from hostengine.modules.repair.decisions import Diagnose, Resume
from hostengine.modules.repair.remedies import CHANGED, PASSING
from hostengine.modules.repair.stored import Stage
from hostengine.modules.repair.waiting import clearance
from hostengine.schedulers.scheduler import DrainedBy
from hostengine.workflows.runner import End, Next, Wait
from hostengine.workflows.stored import Progress

LOWER_LEVEL = "Where loads cannot run, `repair: {diagnostic_level: 1}` lets the node return without one"


async def diagnose(context: Context, run: RepairRun) -> Next:
    wanted = await clearance(context, run)
    if not isinstance(wanted, Diagnose):
        return wanted._replace(state=Progress.CANCELLED) if isinstance(wanted, Next) else CHANGED
    try:
        number = (await context.peers.start_diagnostic(wanted.level, _gpus(context, run)))["id"]
    except Refusal as refusal:
        if refusal.code in (*PASSING, Code.LIMIT, Code.DETACHED):
            raise waiting(run, "the diagnostic cannot start yet", details=str(refusal)) from None
        return stopping(run, Progress.FAILED, f"the diagnostic could not start: {refusal}")
    run.update(replace(run.data, diagnostic=number, tests=run.data.tests + 1))
    run.proceed()
    try:
        is_ours = await _follow(context, run, number)
    finally:
        report = await context.peers.diagnostics.stop(number, f"repair {run.id} no longer needs it")
    if not is_ours or report["stopped_by"] not in (None, "request"):
        return Next(Stage.WAIT, f"diagnostic {number} was stopped: {report['reason']}", Progress.CANCELLED)
    if objection := objection_to(report, {incident.rule for incident in context.observer.acknowledged()}):
        return stopping(run, Progress.FAILED, f"diagnostic {number} {objection}")
    run.update(replace(run.data, is_tested=True))
    return Next(Stage.RESUME, f"diagnostic {number}, of level {wanted.level}, has passed")


def _gpus(context: Context, run: RepairRun) -> list[str]:
    """They are named, so that a problem of the node which a person has acknowledged does not count."""
    slots = {card.bus_id for card in run.data.cards}
    attached = context.engine.node.inventory.attached
    return [f"gpu:{gpu.id}" for gpu in attached if run.data.is_of_node or gpu.binding.bus_id in slots]


async def _follow(context: Context, run: RepairRun, number: int) -> bool:
    """Waits for its end. Returns False as soon as the node is open to work again, which a load must not disturb."""
    diagnostics = context.peers.diagnostics
    while not await context.engine.until(lambda: diagnostics.find(number)["state"] != "running", poll_s(run)):
        with suppress(Wait):
            if run.data.is_of_node and (await context.drains.state()).drained_by is DrainedBy.NOBODY:
                return False
    return True


def objection_to(report: types.Diagnostic, acknowledged: Container[str]) -> str | None:
    """None if it has passed. A finding's kind is its incident's rule, and an acknowledged one does not count."""
    if report["stopped_by"]:
        return f"was stopped: {report['reason']}"
    results = report["results"]
    for result in results:
        for found in result["findings"]:
            if found["status"] == "fail" and found["kind"] not in acknowledged:
                return f"has failed: GPU {result['gpu']}, {result['test']}: {found['message']}"
    for result in results:
        gaps = [found["message"] for found in result["findings"] if found["status"] == "not_run"]
        if gaps or result["status"] == "not_run":
            why = "; ".join(gaps or result["info"])
            advice = "" if result["test"] == "software" else f". {LOWER_LEVEL}"
            return f"could not run, which is no pass: GPU {result['gpu']}, {result['test']}: {why}{advice}"
    return None


async def resume(context: Context, run: RepairRun) -> Next | End:
    is_back = run.data.is_of_node and (await context.drains.state()).drained_by is DrainedBy.NOBODY
    note = "the node is back"  # If so, the last engine was killed right after it had resumed the node.
    if not is_back:
        allowed = await clearance(context, run)
        if not isinstance(allowed, Resume):
            return allowed._replace(state=Progress.CANCELLED) if isinstance(allowed, Next) else CHANGED
        note = allowed.note
    await draining.release(context, run)
    return End(Progress.DONE, note)
