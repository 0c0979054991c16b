"""Routes for holders, and for unbinding, binding, resetting and handing over a GPU."""

from dcgmi_py import types
from hostengine.api.responses import Response
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.devices import HandoverOperation, Operation, ResetOperation

router = Router("/v1", tag="devices")


@router.get("/holders")
async def get_holders(services: Services, caller: Caller) -> types.Holders:
    """Who a process is needs the token, or on the Unix socket being its user."""
    return await services.devices.get_holders(caller)


@router.get("/gpus/{gpu}/holders")
async def list_gpu_holders(services: Services, caller: Caller, gpu: str, response: Response) -> list[types.Holder]:
    """The header `hostengine-blind-spot` says if some may be missing."""
    holders = await services.devices.list_gpu_holders(caller, gpu)
    if holders["blind_spot"]:
        response.headers["hostengine-blind-spot"] = holders["blind_spot"]
    return holders["processes"]


@router.post("/gpus/{gpu}/unbind", needs_token=True)
async def unbind(services: Services, caller: Caller, gpu: str, body: Operation | None = None) -> types.Slot:
    """Refused while anything holds the GPU."""
    return await services.devices.unbind(caller, gpu, body or Operation())


@router.post("/gpus/{gpu}/bind", needs_token=True)
async def bind(services: Services, caller: Caller, gpu: str, body: Operation | None = None) -> types.Slot:
    """Answers once the GPU reports. A card that has no id goes by its bus id."""
    return await services.devices.bind(caller, gpu, body or Operation())


@router.post("/gpus/{gpu}/reset", needs_token=True)
async def reset(services: Services, caller: Caller, gpu: str, body: ResetOperation | None = None) -> types.Slot:
    """Resets the GPU, and all others if the hardware needs that. Daemons, groups and settings are put back."""
    return await services.devices.reset(caller, gpu, body or ResetOperation())


@router.post("/gpus/{gpu}/hand-over", needs_token=True)
async def hand_over(services: Services, caller: Caller, gpu: str, body: HandoverOperation | None = None) -> types.Slot:
    """Waits for the GPU's holders, and binds it to vfio-pci with its IOMMU group. Hanging up ends the wait."""
    return await services.devices.hand_over(caller, gpu, body or HandoverOperation())


@router.post("/gpus/{gpu}/take-back", needs_token=True)
async def take_back(services: Services, caller: Caller, gpu: str, body: HandoverOperation | None = None) -> types.Slot:
    """Waits until no virtual machine has the GPU, and answers once it reports, with its settings and groups."""
    return await services.devices.take_back(caller, gpu, body or HandoverOperation())
