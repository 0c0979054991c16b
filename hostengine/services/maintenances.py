"""Maintenances. The client runs the command, and no request names it."""

from typing import Annotated

from pydantic import Field

from dcgmi_py import types
from dcgmi_py.defaults import LEASE_WAIT_S
from dcgmi_py.maintenance.processes import HIGHEST_MARK, LOWEST_MARK
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.node import LeaseWait
from hostengine.services.service import Service


class NewMaintenance(Input):
    """`mark` is a random number, and the client's soft RLIMIT_LOCKS. The engine knows its processes by that."""

    mark: Annotated[int, Field(ge=LOWEST_MARK, le=HIGHEST_MARK)]
    drain: bool = False
    services: bool = False
    wait_s: LeaseWait = LEASE_WAIT_S


class MaintenanceResult(Input):
    """0 says that the command and the client's checks have all gone well."""

    exit_code: Annotated[int, Field(ge=0, le=255)]


class MaintenanceService(Service):
    async def begin_maintenance(self, caller: Caller, new: NewMaintenance) -> types.Maintenance:
        return await self._modules.maintenances.begin(new.mark, new.drain, new.services, new.wait_s)

    async def get_maintenance(self, caller: Caller, maintenance: int) -> types.Maintenance:
        return self._modules.maintenances.view(maintenance)

    async def release_maintenance(self, caller: Caller, maintenance: int) -> types.Maintenance:
        self._modules.maintenances.release(maintenance)
        return self._modules.maintenances.view(maintenance)

    async def finish_maintenance(
        self, caller: Caller, maintenance: int, result: MaintenanceResult
    ) -> types.Maintenance:
        self._modules.maintenances.finish(maintenance, result.exit_code)
        return self._modules.maintenances.view(maintenance)
