"""Routes for groups of entities."""

from dcgmi_py import types
from hostengine.api.routing import Router, split_list
from hostengine.services import Caller, Services
from hostengine.services.groups import Members, NewGroup

router = Router("/v1/groups", tag="groups")


@router.get("")
async def list_groups(services: Services, caller: Caller) -> list[types.Group]:
    """Group 0 is built in, and holds every attached GPU."""
    return await services.groups.list_groups(caller)


@router.post("", status_code=201, needs_token=True)
async def create_group(services: Services, caller: Caller, body: NewGroup) -> types.Group:
    return await services.groups.create_group(caller, body)


@router.get("/{group}")
async def get_group(services: Services, caller: Caller, group: int) -> types.Group:
    return await services.groups.get_group(caller, group)


@router.delete("/{group}", status_code=204, needs_token=True)
async def delete_group(services: Services, caller: Caller, group: int) -> None:
    """Deletes its watches and its policy too. Its jobs stay."""
    await services.groups.delete_group(caller, group)


@router.post("/{group}/entities", needs_token=True)
async def add_to_group(services: Services, caller: Caller, group: int, body: Members) -> types.Group:
    return await services.groups.add_to_group(caller, group, body)


@router.delete("/{group}/entities", needs_token=True)
async def remove_from_group(services: Services, caller: Caller, group: int, entities: list[str]) -> types.Group:
    return await services.groups.remove_from_group(caller, group, Members.of(entities=split_list(entities)))
