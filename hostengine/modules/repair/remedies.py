"""The steps that apply a remedy. Each asks once more, right before it acts, whether it may."""

import time
from dataclasses import replace

from hostengine.core.errors import Code, Refusal
from hostengine.core.remedy import Remedy
from hostengine.modules.repair.context import Context, RepairRun, reason_of, stopping, waiting
from hostengine.modules.repair.decisions import Apply
from hostengine.modules.repair.settings import Level
from hostengine.modules.repair.stored import OWNER, WHOLE_NODE, Attempt, Hindrance, Repair, Stage
from hostengine.modules.repair.waiting import RESUMED, clearance
from hostengine.schedulers.scheduler import DrainedBy
from hostengine.workflows.runner import Next, Wait
from hostengine.workflows.stored import Progress

REMEDY_S = 600
PASSING = (Code.IN_USE, Code.STORAGE)  # Such a refusal has changed nothing.
CHANGED = Next(Stage.WAIT, "something else is due now", Progress.CANCELLED)


async def restart_or_reset(context: Context, run: RepairRun) -> Next:
    wanted = await _cleared(context, run)
    if isinstance(wanted, Next):
        return wanted
    before = run.data.attempts
    run.update(_with_attempt(context, run.data, wanted))
    try:
        await run.stored()
        run.proceed()
        await _apply(context, run, wanted)
    except Wait:
        run.update(replace(run.data, attempts=before))
        raise
    except Refusal as refusal:
        run.update(_with_attempt_over(run.data, str(refusal)))
        return Next(Stage.WAIT, str(refusal), Progress.FAILED)
    run.update(_with_attempt_over(run.data))
    return Next(Stage.WAIT, ", ".join(wanted.targets))


async def _apply(context: Context, run: RepairRun, wanted: Apply) -> None:
    peers = context.peers
    try:
        if wanted.remedy is Remedy.RESET:
            bus_ids = [target for target in wanted.targets if target != WHOLE_NODE]
            await peers.resets.reset(bus_ids, REMEDY_S, whole_node=WHOLE_NODE in wanted.targets)
        else:
            for service in wanted.targets:
                await peers.daemons.restart_service(service, REMEDY_S)
    except Refusal as refusal:
        if refusal.code in PASSING:
            raise waiting(run, "the remedy cannot start yet", details=str(refusal)) from None
        raise


async def reboot(context: Context, run: RepairRun) -> Next:
    """It is keyed on the boot id: once that has changed, for whatever reason, the repair has had its reboot."""
    drains = context.drains
    attempt = run.data.reboot
    if attempt and attempt.boot_id != context.engine.node.boot_id:
        with drains.asking():
            await drains.scheduler.cancel_reboot()
        run.update(_with_attempt_over(run.data))
        return Next(Stage.WAIT, "the node has booted")
    if not attempt:
        wanted = await _cleared(context, run)
        if isinstance(wanted, Next):
            return wanted
        run.update(replace(_with_attempt(context, run.data, wanted), reboot_since=time.time()))
    run.update(replace(run.data, gpu_settings=context.peers.config.saved()))
    if not context.level.includes(Level.REBOOT):
        return stopping(run, Progress.CANCELLED, f"its reboot is taken back, as --repair is now {context.level}")
    timeout_s = context.settings.reboot_timeout_s
    if time.time() - run.data.reboot_since > timeout_s:
        return stopping(run, Progress.FAILED, f"the node has not rebooted within {timeout_s:g} s")
    await run.stored()
    state = await drains.state()
    if state.drained_by is DrainedBy.NOBODY:
        return stopping(run, Progress.CANCELLED, RESUMED)
    if state.drained_by is DrainedBy.OTHER and Hindrance.OPERATOR not in run.data.approved:
        return stopping(run, Progress.CANCELLED, f"someone else has drained the node: {state.reason}")
    has_guest = context.peers.resets.has_handed_over()
    if has_guest or context.engine.node.definitions.is_driver_detached or drains.reasons.keys() - {OWNER}:
        with drains.asking():  # kured may come hours after the request, in the middle of a driver's upgrade.
            await drains.scheduler.cancel_reboot()
        run.update(replace(run.data, is_reboot_asked=False))
        if has_guest:
            raise waiting(run, "the reboot is put off until the GPUs are taken back from their virtual machines")
        raise waiting(run, "the reboot is put off while a maintenance is under way, or the driver is detached")
    if not run.data.is_reboot_asked:
        if state.work or state.other_work:
            raise waiting(run, "running work has yet to end")
        with drains.asking():
            await drains.scheduler.reboot(reason_of(run))
        run.update(replace(run.data, is_reboot_asked=True))
    raise waiting(run, f"{drains.scheduler.name} has been asked to reboot the node")


async def _cleared(context: Context, run: RepairRun) -> Apply | Next:
    found = await clearance(context, run)
    if isinstance(found, Next):
        return found._replace(state=Progress.CANCELLED)
    return found if isinstance(found, Apply) and found.remedy == run.workflow.step.name else CHANGED


def _with_attempt(context: Context, repair: Repair, wanted: Apply) -> Repair:
    attempt = Attempt(wanted.remedy, wanted.targets, wanted.cures, context.engine.node.boot_id)
    return replace(repair, attempts=(*repair.attempts, attempt), is_tested=False)


def _with_attempt_over(repair: Repair, error: str | None = None) -> Repair:
    return replace(repair, attempts=(*repair.attempts[:-1], replace(repair.attempts[-1], is_over=True, error=error)))
