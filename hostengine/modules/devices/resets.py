"""Resets GPUs, and stops and restarts the driver's daemons, in the order that the hardware needs.

What has to be started again is stored before it is stopped, so the next engine can finish the work.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from hostengine.core.definitions import Definitions
from hostengine.core.entity import GPU, Entity
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.restoring import RESTORE_S, Restorer
from hostengine.engine import Engine
from hostengine.hotplug.daemons import DAEMONS, MANAGER, SUBNET_MANAGER, VGPU_MANAGER, RunBy
from hostengine.hotplug.holders import Census
from hostengine.modules.devices import verify
from hostengine.modules.devices.cards import Cards, sysfs_obstacle
from hostengine.modules.devices.daemons import START_S, Daemons
from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.memberships import end_reset
from hostengine.modules.devices.plan import VGPU_GUEST, Method, ResetPlan, Situation, Switches, plan_reset, stops_of
from hostengine.modules.devices.situation import VIRTUAL_MODE, find_switches, has_guests, observe
from hostengine.modules.devices.stored import (
    FABRIC_LACKS_RESET,
    HANDED_OVER,
    PODS_PAUSED,
    RESETS,
    STOPPED,
    Reset,
    Stopped,
)
from hostengine.modules.devices.tools import NVIDIA_SMI, Tools
from hostengine.schedulers.scheduler import Scheduler

MANAGER_ENTITY = Entity("service", MANAGER.name)
SERVICES = {MANAGER_ENTITY: MANAGER.name, Entity("imex", "daemon"): "imex"}
RESTARTABLE = (*SERVICES.values(), "gridd")
RETRY_S = 10
CENSUS_EVERY_S = 1


class Resets:
    def __init__(
        self,
        engine: Engine,
        cards: Cards,
        holders: Holders,
        tools: Tools,
        restorers: Sequence[Restorer],
        scheduler: Scheduler | None,
    ) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._holders = holders
        self._restorers = restorers
        self._tools = tools
        self._daemons = Daemons(engine.node, self._tools, scheduler)
        self._is_finishing = False
        self._retry_at = 0.0
        self._node.is_in_reset = bool(self._daemons.stopped.services)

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

    def service_of(self, entity: Entity) -> str | None:
        """The daemon that is meant when an incident of this entity asks for a restart."""
        node = self._node
        if entity.kind != GPU:
            return SERVICES.get(entity)
        if node.latest(entity, VIRTUAL_MODE, node.parts.now) == VGPU_GUEST:
            return "gridd"
        return MANAGER.name if MANAGER_ENTITY in node.present else None

    async def restart_resets_gpus(self, name: str) -> bool:
        return name == MANAGER.name and await find_switches(self._engine) is Switches.HOPPER

    async def restart_service(self, name: str, timeout_s: float) -> None:
        """It need not be running."""
        if name not in RESTARTABLE:
            raise Refusal(Code.INVALID, f"only {', '.join(RESTARTABLE)} can be restarted")
        situation = await self.observe()
        usual = RunBy.DRIVER_CONTAINER if situation.has_driver_container else RunBy.SYSTEMD
        stops = stops_of({name: situation.census.daemons.get(name, usual)}, (), situation.switches)
        if stops.owes_reset:
            await self.reset((), timeout_s, whole_node=True)
            return
        if name == MANAGER.name and situation.has_guests:
            raise Refusal(Code.NOT_SUPPORTED, "Fabric Manager is not restarted while virtual machines may depend on it")
        with self._cards.operation(f"the restart of {DAEMONS[name].program}", timeout_s):
            self._require_idle(stops, situation.census)
            await self._daemons.require_systemd(stops, self._cards.deadline)
            await self._engine.change(lambda node: _with_stopped(node.definitions, stops))
            with self._cards.announced("restart", ()):
                async with verify.health_held(self._engine), self._cards.driver_closed(), self._started_afterwards():
                    await self._daemons.stop(self._cards.deadline)

    async def stop_daemons(self, timeout_s: float) -> list[str]:
        """For work on a detached driver. They start again with `start_daemons`, or else after the attach."""
        with self._cards.operation("the stop of the driver's daemons", timeout_s):
            if not self._node.definitions.is_driver_detached:
                raise Refusal(Code.CONFLICT, "the daemons are stopped only while the driver is detached")
            await self._require_no_guests()
            situation = await self.observe()
            if blind_spot := situation.census.blind_spot:
                raise Refusal(Code.NO_PERMISSION, f"the daemons cannot be found, as {blind_spot}")
            running = situation.census.daemons
            on_host = {name: by for name, by in running.items() if by not in (RunBy.POD, RunBy.DRIVER_CONTAINER)}
            services = {name: by for name, by in on_host.items() if name != SUBNET_MANAGER.name}
            persistent = [bus_id for bus_id, card in situation.cards.items() if card.is_persistent and services]
            stops = replace(stops_of(services, persistent, situation.switches), lasts_for_detach=True)
            await self._daemons.require_systemd(stops, self._cards.deadline)
            self._require_idle(stops, situation.census)
            await self._engine.change(lambda node: _with_stopped(node.definitions, stops))
            with self._cards.announced("stop", ()):
                await self._daemons.stop(self._cards.deadline)
            return sorted(self._daemons.stopped.services)

    async def start_daemons(self, timeout_s: float) -> list[str]:
        with self._cards.operation("the start of the driver's daemons", timeout_s):
            names = sorted(self._daemons.stopped.services)
            await self._engine.rescan()  # The module may have been loaded a moment ago.
            with self._cards.announced("start", ()):
                await self._start_all()
            return names

    def finish_interrupted(self, now: float, part: str) -> bool:
        """Start what an earlier operation has left stopped. Returns whether that is under way."""
        has_paused_pods = (
            self._daemons.scheduler and self._node.definitions.value(PODS_PAUSED) and now >= self._retry_at
        )
        if not self._is_finishing and not self._is_kept_stopped and (self._daemons.has_any_to_start or has_paused_pods):
            self._is_finishing = True
            self._retry_at = now + RETRY_S
            self._engine.spawn(self._finish(), part)
        elif not self._is_finishing:
            self._node.is_in_reset = False
        return self._is_finishing

    async def _finish(self) -> None:
        try:
            # A failure is in the journal, or is tried again.
            with suppress(Refusal), self._cards.operation("the start of the driver's daemons", START_S):
                if self._daemons.stopped.services:
                    async with verify.health_held(self._engine), self._cards.driver_closed():
                        await self._start_all()
                else:
                    await self._start_all()
        finally:
            self._is_finishing = False

    @property
    def _is_kept_stopped(self) -> bool:
        return self._daemons.stopped.lasts_for_detach and self._node.definitions.is_driver_detached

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

    def _require_idle(self, stops: Stopped, census: Census) -> None:
        if any(DAEMONS[name].serves_jobs for name in stops.services):
            self._cards.require_free(self._node.host.cards, census.jobs, census.blind_spot)

    async def _require_no_guests(self) -> None:
        """Their jobs are in no census. This comes before each refusal that leaves the daemons to the client."""
        census = await self._holders.census()
        may_run = MANAGER.name in census.daemons or census.blind_spot
        has_any = has_guests(self._node) or VGPU_MANAGER.name in census.daemons
        if may_run and has_any and await find_switches(self._engine) is not Switches.NONE:
            advice = "end them, and stop it yourself"
            raise Refusal(Code.IN_USE, f"virtual machines may depend on Fabric Manager: {advice}")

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
                await self._reset_by_smi(plan.bus_ids, is_all=plan.method is Method.ALL)

    @asynccontextmanager
    async def _released(self, plan: ResetPlan) -> AsyncIterator[None]:
        async with AsyncExitStack() as until_started, self._started_afterwards():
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

    async def _reset_by_smi(self, bus_ids: Collection[str], is_all: bool) -> None:
        selection = () if is_all else ("-i", ",".join(bus_ids))
        try:
            async with self._cards.driver_closed():
                await self._tools.run(NVIDIA_SMI, "-r", *selection, deadline=self._cards.deadline)
                self._engine.read_kernel_log()  # What was logged before the reset ends with it.
                self._engine.step()
                self._node.on_reset(bus_ids, is_all)
        except Refusal:
            if is_all and self._daemons.stopped.owes_reset:
                self._node.amend(partial(_after_fabric_reset, False))
            raise
        if is_all:
            self._node.amend(partial(_after_fabric_reset, True))

    @asynccontextmanager
    async def _started_afterwards(self) -> AsyncIterator[None]:
        """Not when the engine stops, which has no time for it. The next one does it."""
        try:
            yield
        except Refusal as refusal:
            try:
                if not self._is_kept_stopped:
                    await self._start_all()
            except Refusal as second:
                raise Refusal(refusal.code, f"{refusal}. After that, {second}") from None
            raise
        if not self._is_kept_stopped:
            await self._start_all()

    async def _start_all(self) -> None:
        stopped = self._daemons.stopped
        failures = await self._make_up_for_reset() if stopped.owes_reset else []
        failures += await self._daemons.start()
        failures += await self._daemons.resume_pods()
        if stopped.services:
            await self._engine.rescan()  # So that health knows that they run.
        if failures:
            raise Refusal(Code.OPERATION_FAILED, "; ".join(failures))

    async def _make_up_for_reset(self) -> list[str]:
        """From Hopper on, a Fabric Manager that has stopped may start only after a reset. Returns what failed."""
        cards = self._cards
        cards.deadline = max(cards.deadline, time.monotonic() + START_S)
        try:
            if await self._daemons.is_active(MANAGER.name, cards.deadline):
                if not self._daemons.stopped.has_manager_stopped:
                    return []
                census = await self._holders.census()  # Someone else has started it, as a driver's package does.
                if census.blind_spot or any(job.bus_ids for job in census.jobs):
                    raise Refusal(Code.IN_USE, "Fabric Manager was started without a reset, and the node is not idle")
            await self._daemons.stop(cards.deadline)  # The others may not have been reached.
            await self._reset_by_smi([binding.bus_id for binding in self._node.host.bound], is_all=True)
        except Refusal as refusal:
            self._node.amend(partial(_after_fabric_reset, False))
            return [str(refusal)]
        return []


def with_plan(old: Definitions, plan: ResetPlan) -> Definitions:
    """With what it stops, so that the next engine would start that again."""
    new = _with_stopped(old, plan.stops)
    return new.with_value(PODS_PAUSED, True) if plan.pauses_pods else new


def _with_stopped(old: Definitions, more: Stopped) -> Definitions:
    """Always a new object. That is written, which shows that the disk takes writes."""
    stopped = old.value(STOPPED)
    both = Stopped(
        stopped.services | more.services,
        stopped.persistent | more.persistent,
        stopped.owes_reset or more.owes_reset,
        stopped.lasts_for_detach or more.lasts_for_detach,
        stopped.has_manager_stopped,
    )
    return replace(old.with_value(STOPPED, both))


def _after_fabric_reset(has_worked: bool, old: Definitions) -> Definitions:
    new = old.with_value(STOPPED, replace(old.value(STOPPED), owes_reset=False))
    return new.with_value(FABRIC_LACKS_RESET, not has_worked)
