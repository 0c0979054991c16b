"""Topology, NVLinks and the choice of GPUs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

from pydantic import Field

from dcgmi_py import types
from hostengine.collectors.ports import gpudirect
from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS
from hostengine.core.inventory import Gpu
from hostengine.core.selection import Wish
from hostengine.modules import topology
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.service import Service

SYSFS_WAIT_S = 2
_SYSFS_THREAD = ThreadPoolExecutor(1, "topology")  # Its own, so that a read which blocks holds up nothing else.

SelectionSize = Annotated[int, Field(ge=1, le=limits.LIST_LENGTH)]
Criterion = Literal["topology", "load"]
Capability = Annotated[str, Field(pattern=r"^[0-9]{1,2}(\.[0-9]{1,2})?$")]
Mebibytes = Annotated[int, Field(ge=0, le=2**30)]
Texts = Annotated[list[str], Field(max_length=limits.LIST_LENGTH)]


class NewSelection(Input):
    count: SelectionSize
    by: Criterion = "topology"
    group: int = ALL_GPUS


class Wanted(Input):
    """Give `count`, or exactly the `entities`. `outside` has the UUIDs that the caller may not use."""

    count: SelectionSize | None = None
    by: Criterion = "topology"
    group: int = ALL_GPUS
    entities: Texts = Field(default=[])
    capability: Capability | None = None
    min_free_mib: Mebibytes = 0
    idle: bool = False
    outside: Texts = Field(default=[])

    def wish(self) -> Wish:
        return Wish(
            size=self.count,
            by=self.by,
            group=self.group,
            entities=tuple(self.entities),
            capability=self.capability,
            min_free_mib=self.min_free_mib,
            idle=self.idle,
            outside=tuple(self.outside),
        )


class Selectors(Wanted):
    reserved: Texts = Field(default=[])


class TopologyService(Service):
    async def get_topology(self, caller: Caller, gpu: str) -> types.Topology:
        card = self._find_gpu(gpu)
        found = await topology.of_gpu(self._node, card, self._budgets.reader(caller))
        networks = await self._networks([card]) if card.is_attached else None
        if networks:
            found["adapters"] = networks[card].adapters
            found["gpudirect_rdma"] = networks[card].gpudirect_rdma
        return found

    async def get_group_topology(self, caller: Caller, group: int) -> types.GroupTopology:
        found = await topology.of_group(self._node, group, self._budgets.reader(caller))
        networks = await self._networks([gpu for gpu in self._node.inventory.attached if gpu.id in found["gpus"]])
        if networks is not None:
            found["nearest_adapters"] = [
                types.NearestAdapters(gpu=gpu.id, adapters=gpudirect.nearest(adapters), gpudirect_rdma=verdict)
                for gpu, (adapters, verdict) in networks.items()
            ]
        return found

    async def list_topologies(self, caller: Caller, group: int) -> list[types.Topology]:
        return await topology.of_members(self._node, group, self._budgets.reader(caller))

    async def get_peer_access(self, caller: Caller) -> dict[int, dict[int, int]]:
        return await topology.peer_access(self._node, self._budgets.reader(caller))

    async def list_nvlink_counts(self, caller: Caller) -> list[types.NvLinkCount]:
        read = self._budgets.reader(caller)
        return [await topology.count_nvlinks(gpu, read) for gpu in list(self._node.inventory.attached)]

    async def get_nvlinks(self, caller: Caller, gpu: str) -> types.NvLinks:
        return await topology.nvlinks(self._node, self._find_gpu(gpu), self._budgets.reader(caller))

    async def select(self, caller: Caller, new: NewSelection) -> types.Selection:
        return await self.get_selection(caller, Selectors(count=new.count, by=new.by, group=new.group))

    async def get_selection(self, caller: Caller, selectors: Selectors, any_health: bool = False) -> types.Selection:
        wish = selectors.wish()
        await self._modules.settings.wait()
        gpus = topology.candidates(self._node, wish)
        await self._modules.reservations.drop_ended()
        fitness = topology.Fitness((), lambda *_: []) if any_health else self._modules.fitness
        survey = await topology.Survey.take(self._node, fitness, self._budgets.reader(caller), gpus)
        claims = self._modules.reservations.claims()
        claims = claims._replace(reserved={*claims.reserved, *selectors.reserved})
        chosen = await survey.pick(wish, claims, survey.judge(wish, claims))
        return types.Selection(gpus=[gpu.id for gpu in chosen])

    async def _networks(self, gpus: list[Gpu]) -> dict[Gpu, gpudirect.Network] | None:
        """None if sysfs does not answer."""
        cards = [gpudirect.Card(gpu.binding.bus_id, gpu.identity.name if gpu.identity else None) for gpu in gpus]
        active = gpudirect.active_adapters(self._node, time.monotonic())
        read = _SYSFS_THREAD.submit(gpudirect.networks_of, self._engine.root, cards, active)
        try:
            networks = await asyncio.wait_for(asyncio.wrap_future(read), SYSFS_WAIT_S)
        except OSError:  # A timeout is one too.
            return None
        return dict(zip(gpus, networks, strict=True))
