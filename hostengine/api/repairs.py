"""Routes for repairs."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.repairs import Cancellation

router = Router("/v1", tag="repairs")


@router.get("/repairs")
async def list_repairs(services: Services, caller: Caller) -> list[types.Repair]:
    """Oldest first."""
    return await services.repairs.list_repairs(caller)


@router.get("/repairs/{repair}")
async def get_repair(services: Services, caller: Caller, repair: int) -> types.Repair:
    return await services.repairs.get_repair(caller, repair)


@router.post("/repairs/{repair}/approve", needs_token=True)
async def approve_repair(services: Services, caller: Caller, repair: int) -> types.Repair:
    """Lets it pass what it waits for. One that has ended and keeps the node out is followed by a new one."""
    return await services.repairs.approve_repair(caller, repair)


@router.post("/repairs/{repair}/cancel", needs_token=True)
async def cancel_repair(
    services: Services, caller: Caller, repair: int, body: Cancellation | None = None
) -> types.Repair:
    """The node stays out, unless `resume` is true. That also works on a repair that has ended."""
    return await services.repairs.cancel_repair(caller, repair, body or Cancellation())
