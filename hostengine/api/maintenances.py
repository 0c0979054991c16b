"""Routes for maintenances."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.maintenances import MaintenanceResult, NewMaintenance

router = Router("/v1/maintenances", tag="maintenance")


@router.post("", status_code=202, needs_token=True)
async def begin_maintenance(services: Services, caller: Caller, body: NewMaintenance) -> types.Maintenance:
    """Refused while another is under way. The client runs its command once the `phase` is `ready`."""
    return await services.maintenances.begin_maintenance(caller, body)


@router.get("/{maintenance}", needs_token=True)
async def get_maintenance(services: Services, caller: Caller, maintenance: int) -> types.Maintenance:
    return await services.maintenances.get_maintenance(caller, maintenance)


@router.post("/{maintenance}/release", status_code=202, needs_token=True)
async def release_maintenance(services: Services, caller: Caller, maintenance: int) -> types.Maintenance:
    """The command is over, or will not run. The engine starts the services and attaches."""
    return await services.maintenances.release_maintenance(caller, maintenance)


@router.post("/{maintenance}/finish", status_code=202, needs_token=True)
async def finish_maintenance(
    services: Services, caller: Caller, maintenance: int, body: MaintenanceResult
) -> types.Maintenance:
    """After a drain. The node returns to work if the code is 0, every step has succeeded and health has no failure."""
    return await services.maintenances.finish_maintenance(caller, maintenance, body)
