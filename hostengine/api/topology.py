"""Routes for topology, NVLinks and the choice of GPUs."""

from typing import Annotated

from dcgmi_py import types
from hostengine.api.routing import Query, Router, split_list
from hostengine.core.definitions import ALL_GPUS
from hostengine.services import Caller, Services
from hostengine.services.topology import Capability, Criterion, Mebibytes, NewSelection, SelectionSize, Selectors

router = Router("/v1", tag="topology")


@router.get("/gpus/{gpu}/topology")
async def get_topology(services: Services, caller: Caller, gpu: str) -> types.Topology:
    """A detached GPU has no peers, and only a GPU that answers is one."""
    return await services.topology.get_topology(caller, gpu)


@router.get("/groups/{group}/topology")
async def get_group_topology(services: Services, caller: Caller, group: int) -> types.GroupTopology:
    return await services.topology.get_group_topology(caller, group)


@router.get("/gpus/{gpu}/nvlinks")
async def get_nvlinks(services: Services, caller: Caller, gpu: str) -> types.NvLinks:
    return await services.topology.get_nvlinks(caller, gpu)


@router.get("/nvlinks")
async def list_nvlink_counts(services: Services, caller: Caller) -> list[types.NvLinkCount]:
    """For each attached GPU. Under MIG, links may be down by design, so they are not counted."""
    return await services.topology.list_nvlink_counts(caller)


@router.post("/selections", needs_token=True)
async def select(services: Services, caller: Caller, body: NewSelection) -> types.Selection:
    """Chooses among a group's whole GPUs that are healthy, can take work and are not reserved. It reserves nothing."""
    return await services.topology.select(caller, body)


@router.get("/selections")
async def get_selection(
    services: Services,
    caller: Caller,
    count: SelectionSize | None = None,
    by: Criterion = "topology",
    group: int = ALL_GPUS,
    entities: Annotated[list[str] | None, Query("Exactly these, in place of a count")] = None,
    capability: Annotated[Capability | None, Query("The lowest")] = None,
    reserved: Annotated[list[str] | None, Query("UUIDs to leave out")] = None,
    min_free_mib: Annotated[Mebibytes, Query("On each GPU")] = 0,
    idle: Annotated[bool, Query("Leave out the GPUs that are busy")] = False,
    outside: Annotated[list[str] | None, Query("UUIDs that the caller has not been given")] = None,
) -> types.Selection:
    """As the POST, with more selectors and no need of the token."""
    selectors = Selectors.of(
        count=count,
        by=by,
        group=group,
        entities=split_list(entities),
        capability=capability,
        reserved=split_list(reserved),
        min_free_mib=min_free_mib,
        idle=idle,
        outside=split_list(outside),
    )
    return await services.topology.get_selection(caller, selectors)
