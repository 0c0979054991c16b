"""Routes for holders, and for unbinding, binding, resetting and handing over a GPU."""

from fastapi import APIRouter, Response

from dcgmi_py import types
from hostengine.api.inputs import NEEDS_TOKEN, TheCaller, TheServices
from hostengine.services.devices import HandoverOperation, Operation, ResetOperation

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


@router.post("/gpus/{gpu}/hand-over", **NEEDS_TOKEN)
async def hand_over(
    services: TheServices, caller: TheCaller, gpu: str, body: HandoverOperation | None = None
) -> types.Slot:
    """Waits for the GPU's holders, and binds it to vfio-pci with its IOMMU group. Hanging up ends the wait."""
    return await services.devices.hand_over(caller, gpu, body or HandoverOperation())


@router.post("/gpus/{gpu}/take-back", **NEEDS_TOKEN)
async def take_back(
    services: TheServices, caller: TheCaller, gpu: str, body: HandoverOperation | None = None
) -> types.Slot:
    """Waits until no virtual machine has the GPU, and answers once it reports, with its settings and groups."""
    return await services.devices.take_back(caller, gpu, body or HandoverOperation())
