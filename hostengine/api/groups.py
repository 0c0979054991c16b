"""Routes for groups of GPUs."""

from typing import Annotated

from fastapi import APIRouter, Query

from dcgmi_py import types
from hostengine.api.inputs import CHANGE, Body, Names, SomeNames, TheEngine, split_list
from hostengine.core import changes
from hostengine.core.definitions import ALL_GPUS
from hostengine.core.node import Node

router = APIRouter(prefix="/groups", tags=["groups"])


class NewGroup(Body):
    name: str
    entities: Names = []  # noqa: RUF012  # pydantic copies defaults.


class Members(Body):
    entities: SomeNames


@router.get("")
async def list_groups(engine: TheEngine) -> list[types.Group]:
    """Group 0 is built in, and holds every attached GPU."""
    return [_view(engine.node, group) for group in (ALL_GPUS, *engine.node.definitions.groups)]


@router.post("", status_code=201, **CHANGE)
async def create_group(engine: TheEngine, body: NewGroup) -> types.Group:
    stored = await engine.change(lambda node: changes.create_group(node, body.name, body.entities))
    return _view(engine.node, stored.last_group)


@router.get("/{group}")
async def get_group(engine: TheEngine, group: int) -> types.Group:
    return _view(engine.node, group)


@router.delete("/{group}", status_code=204, **CHANGE)
async def delete_group(engine: TheEngine, group: int) -> None:
    """Deletes its watches and its policy too. Its jobs stay."""
    await engine.change(lambda node: changes.delete_group(node, group))


@router.post("/{group}/entities", **CHANGE)
async def add_to_group(engine: TheEngine, group: int, body: Members) -> types.Group:
    await engine.change(lambda node: changes.add_members(node, group, body.entities))
    return _view(engine.node, group)


@router.delete("/{group}/entities", **CHANGE)
async def remove_from_group(engine: TheEngine, group: int, entities: Annotated[list[str], Query()]) -> types.Group:
    await engine.change(lambda node: changes.remove_members(node, group, split_list(entities)))
    return _view(engine.node, group)


def _view(node: Node, group: int) -> types.Group:
    names = {gpu.uuid: gpu.label for gpu in node.inventory.gpus.values()}
    return types.Group(
        id=group,
        name=node.definitions.group(group).name,
        entities=[entity.label for entity in node.entities(group)],
        pending=[names.get(uuid, uuid) for uuid in node.pending(group)],
    )
