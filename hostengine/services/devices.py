"""Who holds the GPUs, and unbinding, binding, resetting and handing over one."""

import time
from functools import partial
from typing import Annotated

from pydantic import Field

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.fields import Missing
from hostengine.modules.devices.stored import Handover
from hostengine.modules.tenants import idle_view
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.names import hide_tenants
from hostengine.services.node import has_hung_up, slot_view
from hostengine.services.rights import may_see_names
from hostengine.services.service import Service


class Operation(Input):
    timeout_s: Annotated[float, Field(ge=1, le=limits.OPERATION_S)] = 120
    force: bool = False  # Go ahead where not every process can be seen. A holder that is seen still refuses.


class ResetOperation(Operation):
    whole_node: bool = False  # All GPUs and switches together, also where this GPU could be reset alone.


class HandoverOperation(Operation):
    wait_s: Annotated[float, Field(ge=0, le=limits.WAIT_S)] = 300  # For the holders, before `timeout_s` begins.


class DeviceService(Service):
    async def get_holders(self, caller: Caller) -> types.Holders:
        holders = self._modules.holders
        census = await holders.census()
        tenants = self._modules.tenants
        await tenants.catch_up()
        now = time.monotonic()
        listed = (tenants.on(gpu.entity, now) for gpu in self._node.inventory.attached)
        occupants = [each for found in listed if not isinstance(found, Missing) for each in found]
        processes = [
            holders.view(each, occupants, may_see_names(caller, each.uid, tenants.settings))
            for each in census.processes
        ]
        idle = [hide_tenants(caller, idle_view(self._node, each, now), tenants.settings) for each in tenants.idle(now)]
        return types.Holders(processes=processes, modules=census.modules, blind_spot=census.blind_spot, idle=idle)

    async def list_gpu_holders(self, caller: Caller, gpu: str) -> types.Holders:
        found = self._find_gpu(gpu)
        holders = await self.get_holders(caller)
        holders["processes"] = [holder for holder in holders["processes"] if found.id in holder["gpus"]]
        return holders

    async def unbind(self, caller: Caller, gpu: str, operation: Operation) -> types.Slot:
        return await self._perform("unbind", gpu, operation)

    async def bind(self, caller: Caller, gpu: str, operation: Operation) -> types.Slot:
        return await self._perform("bind", gpu, operation)

    async def reset(self, caller: Caller, gpu: str, operation: ResetOperation) -> types.Slot:
        bus_id = self._modules.operations.slot_of(gpu)
        await self._modules.resets.reset([bus_id], operation.timeout_s, operation.whole_node, operation.force)
        await self._engine.stored()
        return slot_view(self._node, bus_id)

    async def hand_over(self, caller: Caller, gpu: str, operation: HandoverOperation) -> types.Slot:
        return await self._move(caller, gpu, operation, to_guest=True)

    async def take_back(self, caller: Caller, gpu: str, operation: HandoverOperation) -> types.Slot:
        return await self._move(caller, gpu, operation, to_guest=False)

    async def _move(self, caller: Caller, gpu: str, operation: HandoverOperation, to_guest: bool) -> types.Slot:
        operations = self._modules.operations
        bus_id = operations.slot_of(gpu)
        wanted = Handover(bus_id, to_guest, operation.wait_s, operation.timeout_s, operation.force)
        await operations.handovers.perform(wanted, partial(has_hung_up, caller))
        await self._engine.stored()
        return slot_view(self._node, bus_id)

    async def _perform(self, verb: str, gpu: str, operation: Operation) -> types.Slot:
        bus_id = self._modules.operations.slot_of(gpu)
        await self._modules.operations.perform(verb, bus_id, operation.timeout_s, operation.force)
        await self._engine.stored()
        return slot_view(self._node, bus_id)
