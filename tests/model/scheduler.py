"""A scripted scheduler. It shows the model each thing that the engine asks of it."""

import asyncio
import time

from hostengine.schedulers.scheduler import Cluster, DrainedBy, NodeState, Scheduler, SchedulerError
from tests.model.model.repairs import ENGINE, NOBODY, OTHER, Told

SLOW_S = 0.6


class ScriptedScheduler(Scheduler):
    name = "scripted"
    node_name = "n1"

    def __init__(self, rig, repairs, evicts):
        self._rig, self._repairs, self._evicts = rig, repairs, evicts
        self.drained_by, self.reason = NOBODY, ""
        self.work = []
        self.is_breaker_open = self.wants_reboot = False
        self.trouble = None  # slow, down, or forgetful, where a change is made and its answer is lost.
        self.changes = 0  # By others than the engine.

    async def state(self):
        return await self._serve(self._state, is_change=False)

    async def cluster(self):
        return await self._serve(self._cluster, is_change=False)

    async def drain(self, reason):
        self._rig.check(self._repairs.on_drain)
        await self._serve(lambda: self._drain(reason))

    async def resume(self):
        if self.drained_by == ENGINE == self._repairs.told.drained_by:
            self._rig.check(self._repairs.on_resume, self._rig.failures)
        await self._serve(self._resume)

    async def evict(self):
        self._rig.check(self._repairs.on_evict, self._evicts, time.monotonic())
        await self._serve(self.work.clear)
        return []

    async def reboot(self, reason):
        self._rig.check(self._repairs.on_reboot, time.monotonic())
        await self._serve(lambda: setattr(self, "wants_reboot", True))

    async def cancel_reboot(self):
        await self._serve(lambda: setattr(self, "wants_reboot", False))

    def _state(self):
        self._repairs.told = Told(time.monotonic(), self.drained_by, bool(self.work))
        return NodeState(DrainedBy(self.drained_by), self.reason, list(self.work))

    def _cluster(self):
        """Of four nodes, so that one which has gone before opens the breaker."""
        self._repairs.counted(has_room=not self.is_breaker_open and self._repairs.told.drained_by != NOBODY)
        return Cluster(4, ["n0"] * self.is_breaker_open + ["n1"] * (self.drained_by == ENGINE))

    def _drain(self, reason):
        if self.drained_by != OTHER:
            self.drained_by, self.reason = ENGINE, reason

    def _resume(self):
        if self.drained_by == ENGINE:
            self.drained_by, self.reason = NOBODY, ""

    async def _serve(self, act, is_change=True):
        if self.trouble == "slow":
            await asyncio.sleep(SLOW_S)
        if self.trouble == "down":
            raise SchedulerError("it is down")
        answer = act() if self._rig.survives() else None
        if not self._rig.survives():
            await asyncio.Future()
        if is_change and self.trouble == "forgetful":
            raise SchedulerError("it did not answer in time")
        return answer
