"""Routes for configuration."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.config import NewSettings

router = Router("/v1", tag="config")


@router.get("/gpus/{gpu}/config")
async def get_config(services: Services, caller: Caller, gpu: str) -> types.Config:
    return await services.config.get_config(caller, gpu)


@router.get("/config-targets")
async def list_config_targets(services: Services, caller: Caller) -> list[types.ConfigTarget]:
    """Of each GPU that has one. The driver is not asked, so a hung GPU's is there too."""
    return await services.config.list_config_targets(caller)


@router.get("/groups/{group}/config")
async def get_group_config(services: Services, caller: Caller, group: int) -> list[types.Config]:
    return await services.config.get_group_config(caller, group)


@router.put("/groups/{group}/config", needs_token=True)
async def set_config(services: Services, caller: Caller, group: int, body: NewSettings) -> list[types.Config]:
    """Makes the settings on every GPU of the group or on none, and adds them to each one's target."""
    return await services.config.set_config(caller, group, body)


@router.post("/groups/{group}/config/enforcement", needs_token=True)
async def enforce_config(services: Services, caller: Caller, group: int) -> list[types.Config]:
    """Makes the targets' settings again. The answer leaves out the GPUs that have no target."""
    return await services.config.enforce_config(caller, group)


@router.delete("/groups/{group}/config", status_code=204, needs_token=True)
async def forget_config(services: Services, caller: Caller, group: int) -> None:
    """Forgets the targets, and leaves the GPUs as they are."""
    await services.config.forget_config(caller, group)
