"""Repairs: what they do, and a person's word on them."""

from typing import TYPE_CHECKING

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.modules import repair as module
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.rights import is_allowed
from hostengine.services.service import Service

if TYPE_CHECKING:
    from hostengine.modules.repair.repairs import Repairs


class Cancellation(Input):
    resume: bool = False  # Also return the node to the scheduler, untested.


class RepairService(Service):
    async def list_repairs(self, caller: Caller) -> list[types.Repair]:
        """What is told has been stored, unless the disk refuses it."""
        repairs = module.views(self._node.definitions, _sees_work(caller))
        if repairs:
            await self._engine.stored()
        return repairs

    async def get_repair(self, caller: Caller, repair: int) -> types.Repair:
        found = self._find(caller, repair)
        await self._engine.stored()
        return found

    async def approve_repair(self, caller: Caller, repair: int) -> types.Repair:
        going_on = self._repairs_with(repair).approve(repair)
        return self._find(caller, going_on)

    async def cancel_repair(self, caller: Caller, repair: int, cancellation: Cancellation) -> types.Repair:
        await self._repairs_with(repair).cancel(repair, cancellation.resume)
        return self._find(caller, repair)

    def _find(self, caller: Caller, repair: int) -> types.Repair:
        return module.find(self._node.definitions, repair, _sees_work(caller))

    def _repairs_with(self, repair: int) -> "Repairs":
        module.find(self._node.definitions, repair, with_details=False)  # Refuses an unknown one.
        if not self._modules.repairs:
            raise Refusal(Code.NOT_CONFIGURED, "the engine runs without --scheduler: resume the node in the scheduler")
        return self._modules.repairs


def _sees_work(caller: Caller) -> bool:
    return is_allowed(caller, "see_all_processes")
