"""Fields, field groups and watches."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import pydantic

from dcgmi_py import types
from hostengine.core import changes, field_watches, limits
from hostengine.core.definitions import Definitions, FieldGroup, Owned, Watch
from hostengine.core.fields import FIELDS, Field, all_fields, field_ids, find_field
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.engine.loop import FIRST_READING_S
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input, Interval, Names, SomeNames, require_valid
from hostengine.services.ownership import is_own, lifetime_view, require_own
from hostengine.services.service import Service

DCGM_FIELD_IDS = range(1, 1534)  # As of 4.6.


MaxAge = Annotated[float, pydantic.Field(ge=0, le=limits.MAX_AGE_S)]


class NewFieldGroup(Input):
    name: str
    fields: SomeNames


class NewWatch(Input):
    """Takes either `fields` or `field_group`."""

    group: int
    fields: SomeNames | None = None
    field_group: int | None = None
    interval_s: Interval
    max_age_s: MaxAge


class FieldWatch(Input):
    fields: Names
    interval_s: Interval
    max_age_s: MaxAge


class WatchService(Service):
    async def list_fields(self, caller: Caller) -> list[types.Field]:
        return [_field_view(field) for field in all_fields()]

    async def get_field(self, caller: Caller, field: int | str) -> types.Field:
        return _field_view(find_field(field))

    async def list_field_groups(self, caller: Caller) -> list[types.FieldGroup]:
        return [_field_group_view(group) for group in self._node.definitions.field_groups.values()]

    async def get_field_group(self, caller: Caller, field_group: int) -> types.FieldGroup:
        return _field_group_view(self._node.definitions.field_group(field_group))

    async def create_field_group(self, caller: Caller, new: NewFieldGroup) -> types.FieldGroup:
        def create(node: Node, owned: Owned) -> Definitions:
            return changes.create_field_group(node, new.name, new.fields, owned)

        stored = await self._budgets.ownership.create(caller, "keep_field_group", create)
        return _field_group_view(stored.field_group(stored.last_field_group))

    async def create_dcgm_field_group(self, caller: Caller, name: str, ids: Sequence[int]) -> types.FieldGroup:
        """DCGM's fields that this engine lacks keep their places, since its clients read values by position."""
        require_valid("ids", ids, SomeNames)
        known = {field.id for field in all_fields()}
        lacking = {each for each in ids if each in DCGM_FIELD_IDS and each not in known}
        others = [each for each in ids if each not in lacking]
        as_given = tuple(dict.fromkeys(ids)) if lacking else ()

        def create(node: Node, owned: Owned) -> Definitions:
            return changes.create_field_group(node, name, others, owned, as_given)

        stored = await self._budgets.ownership.create(caller, "keep_field_group", create)
        return _field_group_view(stored.field_group(stored.last_field_group))

    async def delete_field_group(self, caller: Caller, field_group: int) -> None:
        if not caller.is_admin:
            require_own(caller, self._node.definitions.field_group(field_group), f"field group {field_group}")
        await self._engine.change(lambda node: changes.delete_field_group(node, field_group))

    async def list_watches(self, caller: Caller) -> list[types.Watch]:
        return [_watch_view(watch) for watch in self._node.definitions.watches.values()]

    async def get_watch(self, caller: Caller, watch: int) -> types.Watch:
        return _watch_view(self._node.definitions.watch(watch))

    async def create_watch(self, caller: Caller, new: NewWatch) -> types.Watch:
        """Returns once the fields have been read for the first time."""

        def create(node: Node, owned: Owned) -> Definitions:
            fields = changes.chosen_fields(node, new.fields, new.field_group)
            return changes.create_watch(node, new.group, fields, new.interval_s, new.max_age_s, owned)

        stored = await self._budgets.ownership.create(caller, "keep_watch", create)
        watch = stored.watch(stored.last_watch)
        await self._engine.first_reading(LiveWatch(watch.fields, watch.interval_s, watch.group))
        return _watch_view(watch)

    async def delete_watch(self, caller: Caller, watch: int) -> None:
        if not caller.is_admin:
            require_own(caller, self._node.definitions.watch(watch), f"watch {watch}")
        await self._engine.change(lambda node: changes.delete_watch(node, watch))

    async def watch_fields(self, caller: Caller, target: int | str, new: FieldWatch) -> None:
        """On a group, by its id, or on an entity, by its name. Returns once they have been read for the first time.

        DCGM's clients ask for a day of history out of habit, so one that is too large is shortened and not refused.
        """
        fields = field_ids(new.fields)
        affordable_age = partial(self._budgets.quotas.affordable_age, caller.share)

        def change(node: Node, owned: Owned) -> Definitions:
            return field_watches.watch(node, target, fields, new.interval_s, new.max_age_s, owned, affordable_age)

        await self._budgets.ownership.create(caller, "keep_watch", change)
        await self._wait_for_readings(caller)

    async def unwatch_fields(self, caller: Caller, target: int | str, fields: Sequence[int]) -> None:
        """Ends only what the caller has asked of `watch_fields`."""

        def change(node: Node, owned: Owned) -> Definitions:
            return field_watches.unwatch(node, target, set(fields), owned)

        await self._budgets.ownership.create(caller, "keep_watch", change)

    async def get_first_readings(self, caller: Caller) -> None:
        """Waits, briefly, until all that the caller watches has been tried, as on a GPU that has just attached."""
        await self._wait_for_readings(caller)

    async def _wait_for_readings(self, caller: Caller) -> None:
        node = self._node
        own = [each.id for each in node.definitions.watches.values() if each.is_by_field and is_own(caller, each)]

        def has_read(watch: Watch | None) -> bool:
            if not watch:
                return True
            return node.has_read(node.covered_by(watch), FIELDS.keys() & watch.fields, time.monotonic())

        def has_read_all() -> bool:
            while own and has_read(node.definitions.watches.get(own[-1])):
                own.pop()
            return not own

        await self._engine.until(has_read_all, FIRST_READING_S)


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
    fields = list(group.as_given or group.fields)
    return types.FieldGroup(id=group.id, name=group.name, fields=fields, **lifetime_view(group))


def _watch_view(watch: Watch) -> types.Watch:
    on_one = types.OnOneEntity(member=watch.member) if watch.member else types.OnOneEntity()
    return types.Watch(
        id=watch.id,
        group=watch.group,
        fields=list(watch.fields),
        interval_s=watch.interval_s,
        max_age_s=watch.max_age_s,
        **lifetime_view(watch),
        **on_one,
    )
