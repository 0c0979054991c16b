"""A dry run has one step for each that a repair would take. It only reads the scheduler."""

import asyncio
import time
from dataclasses import replace

from hostengine.core.remedy import Remedy
from hostengine.modules.repair import decisions
from hostengine.modules.repair.context import Context, RepairRun, reason_of
from hostengine.modules.repair.decisions import Apply, Hold, Observation
from hostengine.modules.repair.draining import BREAKER_S
from hostengine.modules.repair.faults import causes
from hostengine.modules.repair.settings import Level
from hostengine.modules.repair.stored import Stage
from hostengine.schedulers.scheduler import SchedulerError
from hostengine.workflows.runner import End, Next
from hostengine.workflows.stored import Progress


async def rehearse(context: Context, run: RepairRun) -> Next | End:
    repair = run.data
    decision = decisions.decide(repair, Observation(repair.faults), Level.REBOOT, context.settings)
    level = decisions.diagnostic_level(repair, context.settings)
    match run.workflow.step.name:
        case Stage.ISOLATE:
            run.update(replace(repair, out_since=time.time()))
            slots = ", ".join(sorted({fault.bus_id or "" for fault in causes(repair.faults)}))
            return Next(Stage.WAIT, f"would keep {slots} from new work, or drain the node if there is no way")
        case Stage.DRAIN:
            run.update(replace(repair, out_since=time.time()))
            return Next(Stage.WAIT, await _drain_note(context, run))
        case Stage.WAIT if isinstance(decision, Apply):
            seconds = context.settings.evict_after_s
            eviction = "" if seconds is None or not repair.is_of_node else f", and evict it after {seconds:g} s"
            return Next(decision.remedy, f"would wait for running work to end{eviction}")
        case Stage.WAIT:
            why = decision.reason if isinstance(decision, Hold) else ""
            return Next(Stage.RESUME if repair.is_of_checks else Stage.DIAGNOSE, f"would wait: {why}")
        case Stage.DIAGNOSE:
            level = context.settings.diagnostic_level if isinstance(decision, Apply) else level
            return Next(Stage.RESUME, f"would run a diagnostic of level {level}")
        case Stage.RESUME:
            return End(Progress.DONE, "would return the node if it is well. This was a dry run, and changed nothing")
        case name:
            targets = ", ".join(decision.targets) if isinstance(decision, Apply) else ""
            remedy = Remedy(name)
            needed = f"with --repair {decisions.LEVELS[remedy]}"
            return Next(Stage.DIAGNOSE, f"would, {needed}, apply {decisions.WORDS[remedy]} to: {targets}")


async def _drain_note(context: Context, run: RepairRun) -> str:
    scheduler = context.drains.scheduler
    note = f"would drain the node ({reason_of(run)})"
    if context.drains.error:
        return f"{note}, but {scheduler.name} does not answer, or refuses: {context.drains.error}"
    try:
        async with asyncio.timeout(BREAKER_S):
            cluster = await scheduler.cluster()
    except (SchedulerError, TimeoutError) as error:
        return f"{note}, and go no further while the breaker cannot be read: {str(error) or 'it took too long'}"
    objection = decisions.breaker_objection(cluster, scheduler.node_name, context.settings)
    return f"{note}, but not while {objection}" if objection else note
