"""The step between all others. It looks at the node and the scheduler afresh, and says what may be done."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from hostengine.core.errors import Refusal
from hostengine.core.remedy import Remedy
from hostengine.modules.repair import decisions, draining
from hostengine.modules.repair.context import Context, RepairRun, reason_of, stopping, waiting
from hostengine.modules.repair.decisions import Apply, Diagnose, Fail, Hold, Resume
from hostengine.modules.repair.stored import OWNER, Hindrance, Stage
from hostengine.schedulers.scheduler import DrainedBy, NodeState
from hostengine.workflows.runner import Next
from hostengine.workflows.stored import Progress

RECOUNT_S = 2.0  # Schedulers keep whole seconds, so the order of the drains is final only after more than one.
NAMED_WORK = 5
RESUMED = "someone else has resumed the node"

Allowed = Apply | Diagnose | Resume


async def wait(context: Context, run: RepairRun) -> Next:
    found = await clearance(context, run)
    return found if isinstance(found, Next) else Next(stage_of(found), _describe(found))


def stage_of(allowed: Allowed) -> Stage:
    if isinstance(allowed, Apply):
        return Stage(allowed.remedy)
    return Stage.DIAGNOSE if isinstance(allowed, Diagnose) else Stage.RESUME


def _describe(allowed: Allowed) -> str:
    if isinstance(allowed, Apply):
        return f"nothing is in the way of {decisions.WORDS[allowed.remedy]}"
    return "the faults are gone"


async def clearance(context: Context, run: RepairRun) -> Allowed | Next:
    """What may be done at this moment, or the step to go to instead. Raises Wait."""
    state = await context.drains.state()
    if detour := await _keep_out(context, run, state):
        return detour
    is_anothers = state.drained_by is DrainedBy.OTHER
    if not (is_anothers or run.data.is_counted or Hindrance.BREAKER in run.data.approved):
        return await _count(context, run) or await clearance(context, run)
    decision = context.decide(run.data)
    if isinstance(decision, Fail):
        return stopping(run, Progress.FAILED, decision.reason)
    if is_anothers and Hindrance.OPERATOR not in run.data.approved:
        if not run.data.attempts and isinstance(decision, Diagnose | Resume):
            return Resume("the fault has gone, and the node is left untested to whoever else has drained it")
        raise waiting(run, f"someone else has drained the node: {state.reason}", Hindrance.OPERATOR)
    if others := sorted(context.drains.reasons.keys() - {OWNER}):
        raise waiting(run, f"{others[0]} is under way")
    if run.data.is_of_node:
        await _let_work_end(context, run, decision, state)
    elif isinstance(decision, Apply) and await _takes_whole_node(context, decision):
        return draining.widen(run, "this reset takes all of its GPUs")
    if isinstance(decision, Hold):
        raise waiting(run, decision.reason, decision.hindrance)
    run.update(replace(run.data, hindrance=None))
    return decision


async def _keep_out(context: Context, run: RepairRun, state: NodeState) -> Next | None:
    if not run.data.is_of_node:
        why_not = await draining.exclude(context, run)
        return draining.widen(run, why_not) if why_not else None
    last = run.data.drained
    is_same_boot = last is not None and last.boot_id == context.engine.node.boot_id
    if state.drained_by is DrainedBy.NOBODY:
        if last and is_same_boot and last.by is DrainedBy.ENGINE:
            return stopping(run, Progress.CANCELLED, RESUMED)
        # It was another's drain that has ended, or a boot has lost ours. Work may have come since.
        run.update(replace(run.data, is_counted=bool(run.data.attempts), drained=None))
        return Next(Stage.DRAIN, "the node is no longer drained")
    if not last or not is_same_boot or (last.reason, last.by) != (reason_of(run), state.drained_by):
        await draining.hold(context, run, state.drained_by)
    return None


async def _count(context: Context, run: RepairRun) -> Next | None:
    """Nodes with one cause drain at the same moment, and each has counted before the others went."""
    scheduler = context.drains.scheduler
    await asyncio.sleep(min(RECOUNT_S, max(0, run.workflow.step.started + RECOUNT_S - time.time())))
    with context.drains.asking():
        cluster = await scheduler.cluster()
    objection = decisions.breaker_objection(cluster, scheduler.node_name, context.settings)
    if not objection:
        run.update(replace(run.data, is_counted=True))
        return None
    if run.data.is_of_node:
        return Next(Stage.BACK_OUT, objection)
    raise waiting(run, objection, Hindrance.BREAKER)


async def _let_work_end(context: Context, run: RepairRun, decision: decisions.Decision, state: NodeState) -> None:
    work = decisions.work_in_the_way(decision, state)
    refused: list[str] = []
    if (work or state.work) and decisions.should_evict(run.data, decision, context.settings, time.time()):
        await run.stored()
        with context.drains.asking():
            refused += await context.drains.scheduler.evict()
            if isinstance(decision, Apply) and decision.remedy is Remedy.REBOOT:
                refused += await context.drains.scheduler.evict_others()
    if work:
        more = f". This cannot be evicted now: {_listed(refused)}" if refused else ""
        raise waiting(run, "running work has yet to end", details=f"{_listed(work)}{more}")


async def _takes_whole_node(context: Context, decision: Apply) -> bool:
    try:
        return (await context.peers.resets.plan(decision.targets)).needs_idle_node
    except Refusal:  # The reset itself will say why.
        return False


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:NAMED_WORK])
    return f"{listed} and {len(names) - NAMED_WORK} more" if len(names) > NAMED_WORK else listed
