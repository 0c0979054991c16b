"""The steps that take the node or a card out, and return it."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace

from hostengine.core.node import Node
from hostengine.modules.repair import decisions
from hostengine.modules.repair.context import Context, RepairRun, reason_of, waiting
from hostengine.modules.repair.faults import causes, summary
from hostengine.modules.repair.settings import Level
from hostengine.modules.repair.stored import OWNER, Drained, Fault, Hindrance, Repair, Stage
from hostengine.schedulers.scheduler import Card, DrainedBy, SchedulerError
from hostengine.workflows.runner import End, Next
from hostengine.workflows.stored import Progress

BREAKER_S = 2  # A slow count must not hold up the drain. There is another one after it.


async def isolate(context: Context, run: RepairRun) -> Next:
    why_not = await exclude(context, run)
    if why_not:
        return widen(run, why_not)
    run.update(replace(run.data, out_since=run.data.out_since or time.time()))
    return Next(Stage.WAIT, f"kept from new work: {', '.join(card.bus_id for card in run.data.cards)}")


async def exclude(context: Context, run: RepairRun) -> str | None:
    """Keeps the faulty cards from new work. Returns why the whole node has to go instead."""
    node = context.engine.node
    faults = context.observe(run.data).faults
    slots = [card.bus_id for card in run.data.cards]
    if not decisions.can_isolate(faults, slots, len(node.host.cards), context.level, context.settings):
        return "the faults, or their remedy, concern more than single GPUs"
    before = run.data.cards
    run.update(replace(run.data, cards=with_cards(node, before, faults)))
    with context.drains.asking():
        why_not = await context.drains.scheduler.exclude(run.data.cards, reason_of(run))
    if why_not and run.data.out_since is None:
        run.update(replace(run.data, cards=before))
    return why_not


def with_cards(node: Node, cards: tuple[Card, ...], faults: Iterable[Fault]) -> tuple[Card, ...]:
    """A card's minor can change with a reset, so each is described anew while it is attached."""
    known = {card.bus_id: card for card in cards}
    for bus_id in {*known, *(fault.bus_id for fault in causes(faults) if fault.bus_id)}:
        gpu = node.inventory.in_slot(bus_id)
        if gpu and gpu.is_attached and gpu.identity:
            known[bus_id] = Card(bus_id, gpu.uuid, gpu.identity.minor)
        known.setdefault(bus_id, Card(bus_id, node.occupant(bus_id), None))
    return tuple(known[bus_id] for bus_id in sorted(known))


def widen(run: RepairRun, why: str) -> Next:
    run.update(replace(run.data, is_of_node=True, is_counted=False, hindrance=None))
    return Next(Stage.DRAIN, f"the node is drained instead: {why}")


async def drain(context: Context, run: RepairRun) -> Next | End:
    repair = run.data
    seen = context.observe(repair)
    is_well = not (seen.faults or seen.doubt or seen.pause) and seen.steady_s >= context.settings.settle_s
    if is_well and repair.out_since is None and not repair.is_retry:
        await release(context, run)  # A drain whose answer was lost may have got through.
        return End(Progress.CANCELLED, "the fault has gone, and the node was never taken out")
    has_passed = repair.is_counted or Hindrance.BREAKER in repair.approved  # As when a boot has lost the drain.
    if not has_passed and (objection := await _first_count(context)):
        raise waiting(run, objection, Hindrance.BREAKER)
    await hold(context, run, DrainedBy.NOBODY)
    run.update(replace(run.data, out_since=run.data.out_since or time.time(), hindrance=None))
    return Next(Stage.WAIT, reason_of(run))


async def _first_count(context: Context) -> str | None:
    """A breaker that cannot be read allows the drain."""
    scheduler = context.drains.scheduler
    try:
        async with asyncio.timeout(BREAKER_S):
            cluster = await scheduler.cluster()
    except (SchedulerError, TimeoutError):
        return None
    return decisions.breaker_objection(cluster, scheduler.node_name, context.settings)


async def hold(context: Context, run: RepairRun, found: DrainedBy) -> None:
    """`found` is who had drained the node before."""
    reason = reason_of(run)
    await context.drains.hold(OWNER, reason)
    by = DrainedBy.OTHER if found is DrainedBy.OTHER else DrainedBy.ENGINE
    run.update(replace(run.data, drained=Drained(context.engine.node.boot_id, reason, by)))


async def back_out(context: Context, run: RepairRun) -> Next:
    await context.drains.release(OWNER)
    repair = run.data
    run.update(replace(repair, drained=None, out_since=repair.out_since if repair.cards else None))
    return Next(Stage.DRAIN, "the node takes work again, until the breaker closes")


async def release(context: Context, run: RepairRun) -> None:
    if run.data.cards:
        with context.drains.asking():
            await context.drains.scheduler.exclude((), "")
    if run.data.is_of_node:
        await context.drains.release(OWNER)
    run.update(released(run.data))


def released(repair: Repair) -> Repair:
    return replace(repair, cards=(), drained=None, hindrance=None)


async def stop(context: Context, run: RepairRun) -> End:
    """Ends a repair that has failed or is cancelled. The node stays out, unless a person has said otherwise."""
    drains = context.drains
    outcome, reason = run.data.ending or (Progress.CANCELLED, "")
    if run.data.reboot and not run.data.reboot.is_over:
        with drains.asking():
            await drains.scheduler.cancel_reboot()
    if run.data.returns_at_stop:
        await release(context, run)
    elif OWNER in drains.reasons and context.level.includes(Level.DRAIN):
        state = await drains.state()
        if state.drained_by is DrainedBy.NOBODY:
            await release(context, run)
        else:
            words = "has failed" if outcome is Progress.FAILED else "is cancelled"
            await drains.hold(OWNER, f"repair {run.id} {words}: {summary(run.data.faults)}; {reason}")
    return End(outcome, reason)
