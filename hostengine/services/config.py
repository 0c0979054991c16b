"""The GPUs' settings."""

from typing import Annotated, Literal, cast

from pydantic import Field

from dcgmi_py import types
from hostengine.core import limits
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.service import Service

Clocks = Annotated[list[Annotated[int, Field(ge=0, le=limits.CLOCK_MHZ)]], Field(min_length=2, max_length=2)]


class NewSettings(Input):
    """Application clocks are [memory, SM] and locked clocks [lowest, highest]. [0, 0] restores the default."""

    persistence_mode: bool | None = None
    ecc_mode: bool | None = None
    power_limit_w: float | None = None
    application_clocks_mhz: Clocks | None = None
    compute_mode: Literal["default", "prohibited", "exclusive_process"] | None = None
    locked_clocks_mhz: Clocks | None = None


class ConfigService(Service):
    async def get_config(self, caller: Caller, gpu: str) -> types.Config:
        return await self._modules.config.view(self._find_gpu(gpu), self._budgets.reader(caller))

    async def get_group_config(self, caller: Caller, group: int) -> list[types.Config]:
        return await self._modules.config.views(group, self._budgets.reader(caller))

    async def list_config_targets(self, caller: Caller) -> list[types.ConfigTarget]:
        return [
            types.ConfigTarget(gpu=gpu.id, uuid=gpu.uuid, target=cast(types.Settings, target.settings))
            for gpu, target in self._modules.config.targets.items()
        ]

    async def set_config(self, caller: Caller, group: int, new: NewSettings) -> list[types.Config]:
        given = new.model_dump(exclude_none=True)
        settings = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
        return await self._modules.config.set(group, settings)

    async def enforce_config(self, caller: Caller, group: int) -> list[types.Config]:
        return await self._modules.config.enforce(group)

    async def forget_config(self, caller: Caller, group: int) -> None:
        await self._modules.config.forget(group)
