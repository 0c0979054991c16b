"""Routes for holders, and for unbinding, binding and resetting a GPU."""

from fastapi import APIRouter, Response

from dcgmi_py import types
from hostengine.api.inputs import NEEDS_TOKEN, TheCaller, TheServices
from hostengine.services.devices import Operation, ResetOperation

router = APIRouter(prefix="/v1", tags=["devices"])


@router.get("/holders")
async def get_holders(services: TheServices, caller: TheCaller) -> types.Holders:
    """Who a process is needs the token, or on the Unix socket being its user."""
    return await services.devices.get_holders(caller)


@router.get("/gpus/{gpu}/holders")
async def list_gpu_holders(
    services: TheServices, caller: TheCaller, gpu: str, response: Response
) -> list[types.Holder]:
    """The header `hostengine-blind-spot` says if some may be missing."""
    holders = await services.devices.list_gpu_holders(caller, gpu)
    if holders["blind_spot"]:
        response.headers["hostengine-blind-spot"] = holders["blind_spot"]
    return holders["processes"]


@router.post("/gpus/{gpu}/unbind", **NEEDS_TOKEN)
async def unbind(services: TheServices, caller: TheCaller, gpu: str, body: Operation | None = None) -> types.Slot:
    """Refused while anything holds the GPU."""
    return await services.devices.unbind(caller, gpu, body or Operation())


@router.post("/gpus/{gpu}/bind", **NEEDS_TOKEN)
async def bind(services: TheServices, caller: TheCaller, gpu: str, body: Operation | None = None) -> types.Slot:
    """Answers once the GPU reports. A card that has no id goes by its bus id."""
    return await services.devices.bind(caller, gpu, body or Operation())


@router.post("/gpus/{gpu}/reset", **NEEDS_TOKEN)
async def reset(services: TheServices, caller: TheCaller, gpu: str, body: ResetOperation | None = None) -> types.Slot:
    """Resets the GPU, and all others if the hardware needs that. Daemons, groups and settings are put back."""
    return await services.devices.reset(caller, gpu, body or ResetOperation())
