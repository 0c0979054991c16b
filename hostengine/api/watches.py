"""Routes for fields, field groups and watches."""

from typing import Annotated

import pydantic
from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import CHANGE, Body, Interval, SomeNames, TheEngine
from hostengine.core import changes, limits
from hostengine.core.definitions import Definitions, FieldGroup, Watch
from hostengine.core.fields import PUBLIC_FIELDS, Field, find_field
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch

router = APIRouter(tags=["watches"])


class NewFieldGroup(Body):
    name: str
    fields: SomeNames


class NewWatch(Body):
    """Takes either `fields` or `field_group`."""

    group: int
    fields: SomeNames | None = None
    field_group: int | None = None
    interval_s: Interval
    max_age_s: Annotated[float, pydantic.Field(ge=0, le=limits.MAX_AGE_S)]


@router.get("/fields")
async def list_fields() -> list[types.Field]:
    return [_field_view(field) for field in PUBLIC_FIELDS]


@router.get("/fields/{field}")
async def get_field(field: str) -> types.Field:
    """A field goes by its id or any of its names."""
    return _field_view(find_field(field))


@router.get("/field-groups")
async def list_field_groups(engine: TheEngine) -> list[types.FieldGroup]:
    return [_field_group_view(group) for group in engine.node.definitions.field_groups.values()]


@router.post("/field-groups", status_code=201, **CHANGE)
async def create_field_group(engine: TheEngine, body: NewFieldGroup) -> types.FieldGroup:
    stored = await engine.change(lambda node: changes.create_field_group(node, body.name, body.fields))
    return _field_group_view(stored.field_group(stored.last_field_group))


@router.get("/field-groups/{field_group}")
async def get_field_group(engine: TheEngine, field_group: int) -> types.FieldGroup:
    return _field_group_view(engine.node.definitions.field_group(field_group))


@router.delete("/field-groups/{field_group}", status_code=204, **CHANGE)
async def delete_field_group(engine: TheEngine, field_group: int) -> None:
    """Watches that were made from it keep their fields."""
    await engine.change(lambda node: changes.delete_field_group(node, field_group))


@router.get("/watches")
async def list_watches(engine: TheEngine) -> list[types.Watch]:
    return [_watch_view(watch) for watch in engine.node.definitions.watches.values()]


@router.post("/watches", status_code=201, **CHANGE)
async def create_watch(engine: TheEngine, body: NewWatch) -> types.Watch:
    """Answers once the fields have been read for the first time."""

    def create(node: Node) -> Definitions:
        fields = changes.chosen_fields(node, body.fields, body.field_group)
        return changes.create_watch(node, body.group, fields, body.interval_s, body.max_age_s)

    stored = await engine.change(create)
    watch = stored.watch(stored.last_watch)
    await engine.first_reading(LiveWatch(watch.fields, watch.interval_s, watch.group))
    return _watch_view(watch)


@router.get("/watches/{watch}")
async def get_watch(engine: TheEngine, watch: int) -> types.Watch:
    return _watch_view(engine.node.definitions.watch(watch))


@router.delete("/watches/{watch}", status_code=204, **CHANGE)
async def delete_watch(engine: TheEngine, watch: int) -> None:
    await engine.change(lambda node: changes.delete_watch(node, watch))


def _field_view(field: Field) -> types.Field:
    return types.Field(
        id=field.id,
        name=field.name,
        older_names=list(field.older_names),
        tag=field.tag,
        type=field.type,
        unit=field.unit,
        help=field.help,
    )


def _field_group_view(group: FieldGroup) -> types.FieldGroup:
    return types.FieldGroup(id=group.id, name=group.name, fields=list(group.fields))


def _watch_view(watch: Watch) -> types.Watch:
    return types.Watch(
        id=watch.id,
        group=watch.group,
        fields=list(watch.fields),
        interval_s=watch.interval_s,
        max_age_s=watch.max_age_s,
    )
