"""Resets GPUs, with the driver's daemons stopped in the order that the hardware needs.

What has to be started again is stored before it is stopped, so the next engine can finish the work.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.restoring import RESTORE_S, Restorer
from hostengine.engine import Engine
from hostengine.hotplug.daemons import MANAGER, RunBy
from hostengine.hotplug.holders import Census
from hostengine.modules.devices import verify
from hostengine.modules.devices.cards import Cards, sysfs_obstacle
from hostengine.modules.devices.daemons import Daemons
from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.memberships import end_reset
from hostengine.modules.devices.plan import Method, ResetPlan, Situation, plan_reset
from hostengine.modules.devices.restarts import Restarts
from hostengine.modules.devices.situation import observe
from hostengine.modules.devices.smi_reset import reset_by_smi
from hostengine.modules.devices.stored import (
    HANDED_OVER,
    PODS_PAUSED,
    RESETS,
    Reset,
    Stopped,
    with_stopped,
)
from hostengine.modules.devices.tools import Tools

CENSUS_EVERY_S = 1


class Resets:
    def __init__(
        self,
        engine: Engine,
        cards: Cards,
        holders: Holders,
        daemons: Daemons,
        restarts: Restarts,
        tools: Tools,
        restorers: Sequence[Restorer],
    ) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._holders = holders
        self._restorers = restorers
        self._tools = tools
        self._daemons = daemons
        self._restarts = restarts

    def obstacle(self) -> str | None:
        """Why no reset can work. A read-only sysfs is how a site forbids them, also by nvidia-smi. This can block."""
        return sysfs_obstacle(self._engine.root)

    @property
    def under_way(self) -> str | None:
        """The operation on the GPUs or the daemons, as messages name it."""
        return self._cards.current

    def has_handed_over(self) -> bool:
        """A card is with a virtual machine that no scheduler knows of."""
        cards = self._node.host.cards
        return any(cards.get(bus_id) == "vfio-pci" for bus_id in self._node.definitions.rows(HANDED_OVER))

    async def plan(self, bus_ids: Collection[str], whole_node: bool = False) -> ResetPlan:
        """What a reset would take. This changes nothing, and does not look for jobs."""
        return self._plan(bus_ids, whole_node, await self.observe())

    async def reset(
        self, bus_ids: Collection[str], timeout_s: float, whole_node: bool = False, force: bool = False
    ) -> tuple[str, ...]:
        """Returns the bus ids of the GPUs that were reset, which may be more than were asked for."""
        cards = self._cards
        with cards.operation(f"the reset of {'all GPUs' if whole_node else ', '.join(bus_ids)}", timeout_s):
            situation = await self.observe()
            plan = self._plan(bus_ids, whole_node, situation)
            if plan.method is Method.ALL:
                cards.current = "the reset of all GPUs"
            self.require_no_jobs(plan, situation.census, force)
            await self.require_systemd(plan)
            await self._engine.change(partial(self._before_reset, plan))
            with cards.announced("reset", plan.bus_ids):
                async with verify.health_held(self._engine, plan.method is not Method.PCI or plan.needs_idle_node):
                    await self._carry_out(plan)
                    if plan.method is not Method.PCI:
                        await self._wait_for_return(plan, situation)
                await self._engine.until(lambda: all(each.has_restored() for each in self._restorers), RESTORE_S)
                await verify.require_recovered(self._engine, cards, plan.bus_ids)
            return plan.bus_ids

    # Before anything is changed.

    async def observe(self) -> Situation:
        if obstacle := await asyncio.to_thread(self.obstacle):
            raise Refusal(Code.NO_PERMISSION, obstacle)
        return await observe(self._engine, self._tools, await self._holders.census(), bool(self._daemons.scheduler))

    def _plan(self, bus_ids: Collection[str], whole_node: bool, situation: Situation) -> ResetPlan:
        for bus_id in bus_ids:
            self._cards.require_ours(bus_id)
        if self._node.host.obstacle:
            raise Refusal(Code.CONFLICT, self._node.host.obstacle)
        for bus_id in bus_ids:
            if bus_id not in situation.cards:
                raise Refusal(Code.DETACHED, f"the card at {bus_id} is not bound: bind it first")
        if not situation.cards or not (bus_ids or whole_node):
            raise Refusal(Code.NO_GPUS, "there is no GPU to reset")
        return plan_reset(bus_ids, whole_node, situation)

    def require_no_jobs(self, plan: ResetPlan, census: Census, force: bool) -> None:
        needed = self._node.host.cards if plan.needs_idle_node else plan.bus_ids
        try:
            self._cards.require_free(needed, census.jobs, None if force else census.blind_spot)
        except Refusal as refusal:
            if not plan.needs_idle_node:
                raise
            why = plan.reason if plan.method is Method.ALL else "a daemon that all jobs need has to stop"
            raise Refusal(Code.IN_USE, f"{why}, so the node must be idle, but {refusal}") from None

    async def require_systemd(self, plan: ResetPlan) -> None:
        await self._daemons.require_systemd(plan.stops, self._cards.deadline)

    def _before_reset(self, plan: ResetPlan, node: Node) -> Definitions:
        new = with_plan(node.definitions, plan)
        for bus_id in plan.bus_ids:
            if bus_id not in new.rows(RESETS):  # An unfinished one knows the groups that the GPU has left since.
                uuid = node.occupant(bus_id)
                groups = tuple(group.id for group in new.groups.values() if uuid in group.members)
                new = new.with_row(RESETS, bus_id, Reset(uuid, groups))
            for restorer in self._restorers:
                new = restorer.before_reset(new, bus_id)
        return new

    # The steps.

    @asynccontextmanager
    async def daemons_stopped(self, plan: ResetPlan, has_links: bool) -> AsyncIterator[None]:
        """For a change of driver. Store the plan first, with `with_plan`."""
        async with verify.health_held(self._engine, has_links or plan.needs_idle_node), self._released(plan):
            yield

    async def _carry_out(self, plan: ResetPlan) -> None:
        async with self._released(plan):
            if plan.method is Method.PCI:
                for bus_id in plan.bus_ids:
                    await self._reset_on_bus(bus_id)
            else:
                is_all = plan.method is Method.ALL
                await reset_by_smi(self._engine, self._cards, self._tools, plan.bus_ids, is_all)

    @asynccontextmanager
    async def _released(self, plan: ResetPlan) -> AsyncIterator[None]:
        async with AsyncExitStack() as until_started, self._restarts.started_afterwards():
            if plan.pauses_pods:
                await self._daemons.pause_pods()
                await self._wait_for_pods(plan)
            if plan.needs_idle_node:  # Values from before Fabric Manager is back would look like faults.
                await until_started.enter_async_context(self._cards.driver_closed())
                self.require_no_new_job(plan, await self._holders.census())
            await self._daemons.stop(self._cards.deadline)
            if plan.stops != Stopped():
                await self._require_released(plan)
            yield

    async def _wait_for_return(self, plan: ResetPlan, before: Situation) -> None:
        await verify.require_answers(self._engine, self._cards, plan.bus_ids)
        for bus_id in plan.bus_ids:
            end_reset(self._node, bus_id)
        await verify.require_registered(self._engine, self._cards, plan.bus_ids)
        links = {bus_id: before.cards[bus_id].links_up for bus_id in plan.bus_ids}
        await verify.wait_for_links(self._engine, self._cards, links)

    async def _wait_for_pods(self, plan: ResetPlan) -> None:
        while True:
            census = await self._holders.census()
            self.require_no_new_job(plan, census)
            pods = [name for name, by in census.daemons.items() if by is RunBy.POD]
            if not pods:
                return
            if time.monotonic() > self._cards.deadline:
                raise Refusal(Code.NO_ANSWER, f"the time is up, and the GPU Operator has not removed {pods[0]}")
            await asyncio.sleep(CENSUS_EVERY_S)

    def require_no_new_job(self, plan: ResetPlan, census: Census) -> None:
        try:
            self.require_no_jobs(plan, census, force=True)
        except Refusal:  # It names users and their programs, and anyone can read the journal.
            raise Refusal(Code.IN_USE, "a job has started meanwhile") from None

    async def _require_released(self, plan: ResetPlan) -> None:
        """A job may have started meanwhile. nvidia-smi would refuse that too, but an unbind would wait for good."""
        processes = (await self._holders.census()).processes
        if plan.method is Method.NAMED:
            processes = [each for each in processes if not each.daemon or each.daemon.daemon is not MANAGER]
        if any(not set(each.bus_ids).isdisjoint(plan.bus_ids) for each in processes):
            raise Refusal(Code.IN_USE, "a process holds the GPU, though the daemons have let go")

    async def _reset_on_bus(self, bus_id: str) -> None:
        """A PCI function reset while no driver has the card."""
        cards = self._cards
        await cards.unbind(bus_id)
        write = cards.start("reset", bus_id)
        try:
            await cards.finish(write, "the card has not come out of its reset")
        finally:
            if write.poll() is not None:  # Also after a reset that it refused, the card goes back to its driver.
                await cards.bind(bus_id)
                end_reset(self._node, bus_id)


def with_plan(old: Definitions, plan: ResetPlan) -> Definitions:
    """With what it stops, so that the next engine would start that again."""
    new = with_stopped(old, plan.stops)
    return new.with_value(PODS_PAUSED, True) if plan.pauses_pods else new
