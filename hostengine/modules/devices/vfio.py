"""Moves a card, with its other functions, between the host's drivers and vfio-pci. Each move is safe to repeat."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.host import parse_bus_id, sysfs_address
from hostengine.core.node import Node
from hostengine.core.restoring import RESTORE_S, Restorer
from hostengine.engine import Engine
from hostengine.hotplug import iommu
from hostengine.hotplug.write import GROUP_IS_OPEN, VFIO
from hostengine.modules.devices import verify
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.memberships import end_absence
from hostengine.modules.devices.plan import Card, ResetPlan, plan_hand_over, plan_take_back
from hostengine.modules.devices.resets import Resets, with_plan
from hostengine.modules.devices.stored import HANDED_OVER, HandedOver, Handover
from hostengine.modules.devices.tools import SYSTEMCTL, Tools

LOAD_UNIT = "modprobe@vfio_pci.service"  # systemd's own. The engine's sandbox may load no module.
QUESTION_S = 30


class Vfio:
    def __init__(
        self,
        engine: Engine,
        cards: Cards,
        resets: Resets,
        tools: Tools,
        is_reserved: Callable[[str | None], bool],  # By UUID.
        restorers: Sequence[Restorer],
    ) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._resets = resets
        self._tools = tools
        self._is_reserved = is_reserved
        self._restorers = restorers

    async def prepare(self, wanted: Handover) -> tuple[str, ...]:
        """Refuses what no wait would cure. Returns the bus ids of the functions that move with the card."""
        root = self._engine.root
        address = sysfs_address(wanted.bus_id)
        situation = await self._resets.observe()
        if wanted.to_guest:
            found = await asyncio.to_thread(iommu.functions_to_hand_over, root, address)
            if self._driver(wanted) != VFIO:
                plan_hand_over(wanted.bus_id, situation, self._node.is_fabric_shared)
            await self._load_module()
        elif self._node.host.obstacle:
            raise Refusal(Code.CONFLICT, self._node.host.obstacle)
        else:
            found = await asyncio.to_thread(iommu.functions_on_vfio, root, address)
        functions = tuple(parse_bus_id(each) or each for each in found)
        away = self._node.definitions.rows(HANDED_OVER).get(wanted.bus_id)
        return away.functions if away and not wanted.to_guest else functions

    async def require_free(self, handover: Handover) -> None:
        """Raises IN_USE for what may end by itself."""
        if self._cards.is_busy(handover.bus_id):
            raise Refusal(Code.IN_USE, f"the kernel is still busy with {handover.bus_id}")
        if not handover.to_guest:
            await self._require_no_guests(handover)
        elif self._driver(handover) == "nvidia":
            situation = await self._resets.observe()
            if situation.census.blind_spot and not handover.force:
                raise _unseen(situation.census.blind_spot)
            plan = plan_hand_over(handover.bus_id, situation, self._node.is_fabric_shared)
            self._resets.require_no_jobs(plan, situation.census, handover.force)
        if handover.to_guest and self._is_reserved(self._node.occupant(handover.bus_id)):  # Also while it is detached.
            advice = "`dcgmi_py reservations` shows by whom"
            raise Refusal(Code.IN_USE, f"the GPU at {handover.bus_id} is reserved: {advice}")

    async def hand_over(self, handover: Handover) -> None:
        bus_id = handover.bus_id
        situation = await self._resets.observe()
        plan = plan_hand_over(bus_id, situation, self._node.is_fabric_shared)
        self._resets.require_no_new_job(plan, situation.census)
        await self._resets.require_systemd(plan)
        links_up = situation.cards.get(bus_id, Card()).links_up
        await self._engine.change(partial(self._before_hand_over, handover, plan, links_up))
        async with self._resets.daemons_stopped(plan, has_links=links_up > 0):
            if self._driver(handover) == "nvidia":
                await self._cards.unbind(bus_id)
            await self._to_vfio(handover)

    async def take_back(self, handover: Handover) -> None:
        plan = await self._plan_return(handover)
        await self._engine.change(lambda node: with_plan(node.definitions, plan))
        await self._return(handover, plan)

    async def undo(self, handover: Handover) -> None:
        await self._engine.rescan()
        if not handover.to_guest:
            if handover.driver_before == VFIO:
                await self._to_vfio(handover)
        elif handover.driver_before == VFIO:
            await self._from_vfio(*handover.functions)
            await self._probe(handover.functions)
        elif not handover.driver_before:
            await self._from_vfio(handover.bus_id, *handover.functions)
            await self._probe(handover.functions)
        elif self._driver(handover) != "nvidia":
            plan = await self._plan_return(handover)
            self._node.amend(lambda old: with_plan(old, plan))  # A full disk must not leave the card without a driver.
            await self._return(handover, plan)
        else:  # The card leaves its driver first, so nothing has moved.
            await self._put_back(handover.bus_id)

    async def _plan_return(self, handover: Handover) -> ResetPlan:
        await self._require_no_guests(handover)  # One may have started while no engine ran.
        return plan_take_back(handover.bus_id, self._away(handover), await self._resets.observe())

    async def _return(self, handover: Handover, plan: ResetPlan) -> None:
        links_up = self._away(handover).links_up
        async with self._resets.daemons_stopped(plan, has_links=links_up > 0):
            await self._from_vfio(handover.bus_id, *handover.functions)
            await self._probe(handover.functions)
            await self._cards.bind(handover.bus_id)
            await verify.wait_for_links(self._engine, self._cards, {handover.bus_id: links_up})
        await self._put_back(handover.bus_id)

    def _away(self, handover: Handover) -> HandedOver:
        """Nothing is known of a card that another program has handed over."""
        return self._node.definitions.rows(HANDED_OVER).get(handover.bus_id) or HandedOver(None, ())

    def _driver(self, handover: Handover) -> str | None:
        return self._node.host.cards.get(handover.bus_id)

    async def _load_module(self) -> None:
        if await asyncio.to_thread(iommu.is_vfio_loaded, self._engine.root):
            return
        advice = f"{VFIO} is not loaded, and the engine could not have it loaded: run `modprobe {VFIO}`"
        try:
            await self._tools.run(SYSTEMCTL, "start", LOAD_UNIT, deadline=time.monotonic() + QUESTION_S)
        except Refusal as refusal:
            raise Refusal(Code.NOT_SUPPORTED, f"{advice} ({refusal})") from None
        if not await asyncio.to_thread(iommu.is_vfio_loaded, self._engine.root):  # The unit ignores a failure.
            raise Refusal(Code.NOT_SUPPORTED, advice)

    async def _require_no_guests(self, handover: Handover) -> None:
        for bus_id in (handover.bus_id, *handover.functions):  # With ACS, each has a group of its own.
            await self._require_no_guest(bus_id, handover.force)

    async def _require_no_guest(self, bus_id: str, force: bool) -> None:
        check = self._cards.start("check-group", bus_id)
        if not await self._engine.until(lambda: check.poll() is not None, QUESTION_S):
            raise Refusal(Code.NO_ANSWER, f"the kernel has not said in {QUESTION_S} s whether {bus_id} is in use")
        reason = check.communicate()[1].strip()[-300:]
        if check.returncode == GROUP_IS_OPEN:
            raise Refusal(Code.IN_USE, reason)
        if check.returncode and not force:
            raise _unseen(reason)

    def _before_hand_over(self, handover: Handover, plan: ResetPlan, links_up: int, node: Node) -> Definitions:
        bus_id = handover.bus_id
        new = with_plan(node.definitions, plan)
        uuid = node.occupant(bus_id)
        groups = tuple(group.id for group in new.groups.values() if uuid in group.members)
        away = new.rows(HANDED_OVER).get(bus_id) or HandedOver(uuid, groups)  # An earlier try knows the groups.
        away = replace(
            away,
            functions=tuple(sorted({*away.functions, *handover.functions})),
            daemons=away.daemons | plan.stops.services,
            had_pods=away.had_pods or plan.pauses_pods,
            links_up=max(away.links_up, links_up),
        )
        new = new.with_row(HANDED_OVER, bus_id, away)
        for restorer in self._restorers:
            new = restorer.before_reset(new, bus_id)
        return new

    async def _to_vfio(self, handover: Handover) -> None:
        await self._write("to-vfio", (handover.bus_id, *handover.functions))
        await self._cards.until(lambda: self._driver(handover) == VFIO, f"the card is not on {VFIO}")

    async def _from_vfio(self, *bus_ids: str) -> None:
        await self._write("from-vfio", bus_ids)

    async def _probe(self, functions: Sequence[str]) -> None:
        await self._write("probe", functions)

    async def _write(self, verb: str, bus_ids: Sequence[str]) -> None:
        try:
            for bus_id in bus_ids:
                await self._cards.finish(self._cards.start(verb, bus_id), f"something still holds {bus_id}")
        finally:
            if bus_ids and not self._engine.is_stopping:
                await self._engine.rescan()  # Only nvidia's own bindings are seen at once.

    async def _put_back(self, bus_id: str) -> None:
        if self._cards.attached_in(bus_id):
            end_absence(self._node, bus_id)
            self._engine.refresh()
            await self._engine.until(lambda: all(each.has_restored() for each in self._restorers), RESTORE_S)


def _unseen(reason: str) -> Refusal:
    return Refusal(Code.NO_PERMISSION, f"a holder may be unseen, as {reason}. Force it, if you are sure")
