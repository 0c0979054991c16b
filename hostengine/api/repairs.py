"""Routes for repairs."""

from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import NEEDS_TOKEN, TheCaller, TheServices
from hostengine.services.repairs import Cancellation

router = APIRouter(prefix="/v1", tags=["repairs"])


@router.get("/repairs")
async def list_repairs(services: TheServices, caller: TheCaller) -> list[types.Repair]:
    """Oldest first."""
    return await services.repairs.list_repairs(caller)


@router.get("/repairs/{repair}")
async def get_repair(services: TheServices, caller: TheCaller, repair: int) -> types.Repair:
    return await services.repairs.get_repair(caller, repair)


@router.post("/repairs/{repair}/approve", **NEEDS_TOKEN)
async def approve_repair(services: TheServices, caller: TheCaller, repair: int) -> types.Repair:
    """Lets it pass what it waits for. One that has ended and keeps the node out is followed by a new one."""
    return await services.repairs.approve_repair(caller, repair)


@router.post("/repairs/{repair}/cancel", **NEEDS_TOKEN)
async def cancel_repair(
    services: TheServices, caller: TheCaller, repair: int, body: Cancellation | None = None
) -> types.Repair:
    """The node stays out, unless `resume` is true. That also works on a repair that has ended."""
    return await services.repairs.cancel_repair(caller, repair, body or Cancellation())
