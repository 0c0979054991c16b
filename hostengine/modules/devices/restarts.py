"""Starts again what an operation has stopped, also after the engine that stopped it has ended."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from hostengine.core.errors import Code, Refusal
from hostengine.engine import Engine
from hostengine.hotplug.daemons import MANAGER
from hostengine.modules.devices import verify
from hostengine.modules.devices.cards import Cards
from hostengine.modules.devices.daemons import START_S, Daemons
from hostengine.modules.devices.holders import Holders
from hostengine.modules.devices.smi_reset import after_fabric_reset, reset_by_smi
from hostengine.modules.devices.stored import PODS_PAUSED
from hostengine.modules.devices.tools import Tools

RETRY_S = 10


class Restarts:
    def __init__(self, engine: Engine, cards: Cards, holders: Holders, daemons: Daemons, tools: Tools) -> None:
        self._engine = engine
        self._node = engine.node
        self._cards = cards
        self._holders = holders
        self._daemons = daemons
        self._tools = tools
        self._is_finishing = False
        self._retry_at = 0.0
        self._node.is_in_reset = bool(daemons.stopped.services)

    @asynccontextmanager
    async def started_afterwards(self) -> AsyncIterator[None]:
        """Not when the engine stops, which has no time for it. The next one does it."""
        try:
            yield
        except Refusal as refusal:
            try:
                if not self._is_kept_stopped:
                    await self.start_all()
            except Refusal as second:
                raise Refusal(refusal.code, f"{refusal}. After that, {second}") from None
            raise
        if not self._is_kept_stopped:
            await self.start_all()

    async def start_all(self) -> None:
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
            bus_ids = [binding.bus_id for binding in self._node.host.bound]
            await reset_by_smi(self._engine, cards, self._tools, bus_ids, is_all=True)
        except Refusal as refusal:
            self._node.amend(partial(after_fabric_reset, False))
            return [str(refusal)]
        return []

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
                        await self.start_all()
                else:
                    await self.start_all()
        finally:
            self._is_finishing = False

    @property
    def _is_kept_stopped(self) -> bool:
        return self._daemons.stopped.lasts_for_detach and self._node.definitions.is_driver_detached
