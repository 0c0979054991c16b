"""Unbinds and binds, and ends the operations that were cut short. Nothing here ends a job."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.host import parse_bus_id
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.names import find_gpu
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.problems import Problem
from hostengine.core.restoring import Restorer
from hostengine.engine import Engine
from hostengine.modules.devices.cards import Cards, sysfs_obstacle
from hostengine.modules.devices.daemon_operations import DaemonOperations
from hostengine.modules.devices.daemons import Daemons
from hostengine.modules.devices.handovers import Handovers
from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.memberships import end_absence, end_reset, rejoin_groups, with_members
from hostengine.modules.devices.resets import Resets
from hostengine.modules.devices.restarts import Restarts
from hostengine.modules.devices.stored import FABRIC_LACKS_RESET, HANDED_OVER, RESETS, Reset
from hostengine.modules.devices.tools import Tools
from hostengine.modules.devices.vfio import Vfio
from hostengine.schedulers.scheduler import Scheduler

RETRY_S = 10


class Operations(Module):
    def __init__(
        self,
        engine: Engine,
        holders: Holders,
        command: Sequence[str],
        user_of: Callable[[Gpu], str | None],
        is_reserved: Callable[[str | None], bool],
        restorers: Sequence[Restorer],
        scheduler: Scheduler | None,
    ) -> None:
        self._engine = engine
        self._node = engine.node
        self._holders = holders
        self._cards = Cards(engine, holders, command, user_of)
        self._restorers = restorers
        self._retry_at = 0.0
        tools = Tools(engine.root, engine.state_writer.database.path.with_name("tools.lock"))
        daemons = Daemons(engine.node, tools, scheduler)
        self._restarts = Restarts(engine, self._cards, holders, daemons, tools)
        self.resets = Resets(engine, self._cards, holders, daemons, self._restarts, tools, restorers)
        self.daemons = DaemonOperations(engine, self._cards, holders, daemons, self._restarts, self.resets)
        vfio = Vfio(engine, self._cards, self.resets, tools, is_reserved, restorers)
        self.handovers = Handovers(engine, self._cards, vfio)

    def on_event(self, notice: Notice, now: float) -> None:
        """Members rejoin before any module's `evaluate`, so that health never sees a group without them."""
        if notice.kind != "gpu_attached":
            return
        rejoin_groups(self._node)
        for reset in self._node.definitions.rows(RESETS).values():
            if reset.uuid == notice.uuid:
                self._node.amend(partial(with_members, memberships=reset.memberships))
        for away in self._node.definitions.rows(HANDED_OVER).values():
            if away.uuid == notice.uuid:
                self._node.amend(partial(with_members, memberships=away.memberships))

    def problems(self) -> Iterator[Problem]:
        for bus_id, reset in self._node.definitions.rows(RESETS).items():
            if reset.is_overdue and self._cards.is_unbound(bus_id):
                message = f"the card at {bus_id} has not come back from its reset"
                yield Problem("reset_unfinished", message, bus_id, missing=1)
        if self._node.definitions.value(FABRIC_LACKS_RESET):
            yield Problem("reset_unfinished", "the GPUs could not be reset while Fabric Manager was stopped")

    def evaluate(self, now: float) -> None:
        node = self._node
        for bus_id in node.definitions.rows(HANDED_OVER):
            gpu = self._cards.attached_in(bus_id)
            if gpu and gpu.uuid and bus_id not in node.definitions.boot.changing_driver:
                end_absence(node, bus_id)
        rejoin_groups(node)
        if self._cards.current or self._restarts.finish_interrupted(now, self.part):
            return
        for bus_id in node.definitions.boot.released:
            is_bound = node.host.cards.get(bus_id) == "nvidia"
            if is_bound and not self._cards.is_busy(bus_id):  # The unbind never happened.
                node.amend(partial(_with_released, bus_id, False))
        for bus_id, reset in node.definitions.rows(RESETS).items():
            self._continue_reset(bus_id, reset, now)

    def _continue_reset(self, bus_id: str, reset: Reset, now: float) -> None:
        """One that has passed its deadline, or has outlived its engine."""
        node = self._node
        if not reset.is_overdue:
            node.amend(lambda old: old.with_row(RESETS, bus_id, replace(reset, is_overdue=True)))
            return
        if self._cards.is_busy(bus_id) or node.host.obstacle:
            return
        gpu = node.inventory.in_slot(bus_id)
        is_attached = gpu and gpu.is_attached and gpu.uuid
        is_gone = not self._cards.is_unbound(bus_id) and node.host.cards.get(bus_id) != "nvidia"
        if self._cards.is_unbound(bus_id) and now >= self._retry_at:
            self._retry_at = now + RETRY_S
            with suppress(Refusal):
                self._cards.start("bind", bus_id)
        elif is_attached or is_gone:
            end_reset(node, bus_id)

    def slots_in_reset(self) -> list[str]:
        return list(self._node.definitions.rows(RESETS))

    def slot_of(self, name: str) -> str:
        """A card that was never bound has only its bus id."""
        bus_id = parse_bus_id(name.strip())
        if bus_id and bus_id in self._node.host.cards:
            return bus_id
        gpu = find_gpu(self._node.inventory, name)
        if gpu.binding.bus_id not in self._node.host.cards or gpu.reason == "replaced":
            raise Refusal(Code.DETACHED, f"GPU {gpu.id} is no longer in its slot ({gpu.reason})")
        return gpu.binding.bus_id

    async def perform(self, verb: str, bus_id: str, timeout_s: float, force: bool = False) -> None:
        """The verb is unbind or bind."""
        with self._cards.operation(f"the {verb} of {bus_id}", timeout_s):
            await self._check(verb, bus_id, force)
            await self._engine.change(partial(self._before, verb, bus_id))
            with self._cards.announced(verb, [bus_id]):
                await (self._release if verb == "unbind" else self._cards.bind)(bus_id)

    async def _check(self, verb: str, bus_id: str, force: bool) -> None:
        census = await self._holders.census() if verb == "unbind" else None
        if obstacle := await asyncio.to_thread(sysfs_obstacle, self._engine.root):
            raise Refusal(Code.NO_PERMISSION, obstacle)
        host = self._node.host
        self._cards.require_ours(bus_id)
        if verb == "bind" and host.obstacle:
            raise Refusal(Code.CONFLICT, host.obstacle)
        if census and host.cards.get(bus_id):
            self._cards.require_free([bus_id], census.processes, None if force else census.blind_spot)
        else:
            self._cards.require_free([bus_id], (), None)

    async def _release(self, bus_id: str) -> None:
        """An unbind that a client has asked for. One that the kernel is still busy with ends later, and counts."""
        try:
            await self._cards.unbind(bus_id)
        finally:
            is_released = not self._node.host.cards.get(bus_id) or self._cards.is_busy(bus_id)
            self._node.amend(partial(_with_released, bus_id, is_released))

    def _before(self, verb: str, bus_id: str, node: Node) -> Definitions:
        """What is stored before anything is done."""
        new = replace(node.definitions)  # A new object is always written, which shows that the disk takes writes.
        if verb == "unbind":
            new = _with_released(bus_id, True, new.without_rows(RESETS, bus_id))
            if not new.is_driver_detached:  # Otherwise this is a step of a maintenance, which puts everything back.
                for restorer in self._restorers:
                    new = restorer.before_unbind(new, bus_id)
        return new


def _with_released(bus_id: str, is_released: bool, old: Definitions) -> Definitions:
    released = old.boot.released
    return old.with_boot(released=released | {bus_id} if is_released else released - {bus_id})
