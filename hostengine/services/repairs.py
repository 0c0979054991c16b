"""Repairs: what they do, and a person's word on them."""

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.modules import repair as module
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.service import Service


class Cancellation(Input):
    resume: bool = False  # Also return the node to the scheduler, untested.


class RepairService(Service):
    async def list_repairs(self, caller: Caller) -> list[types.Repair]:
        """What is told has been stored, unless the disk refuses it."""
        repairs = module.views(self._node.definitions)
        if repairs:
            await self._engine.stored()
        return repairs

    async def get_repair(self, caller: Caller, repair: int) -> types.Repair:
        found = module.find(self._node.definitions, repair)
        await self._engine.stored()
        return found

    async def approve_repair(self, caller: Caller, repair: int) -> types.Repair:
        going_on = self._repairs_with(repair).approve(repair)
        return module.find(self._node.definitions, going_on)

    async def cancel_repair(self, caller: Caller, repair: int, cancellation: Cancellation) -> types.Repair:
        await self._repairs_with(repair).cancel(repair, cancellation.resume)
        return module.find(self._node.definitions, repair)

    def _repairs_with(self, repair: int) -> module.Repairs:
        module.find(self._node.definitions, repair)  # Refuses an unknown one.
        if not self._modules.repairs:
            raise Refusal(Code.NOT_CONFIGURED, "the engine runs without --scheduler: resume the node in the scheduler")
        return self._modules.repairs
