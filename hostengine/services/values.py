"""Values with their times, many at once. A field that we lack, or an entity that is away, fails only itself."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import closing
from math import inf
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity, State
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import FIELDS, XID, Kind, Missing, Value, field_ids, find_field, named
from hostengine.core.names import find_entity, require_attached
from hostengine.core.plan import LiveWatch, source_of
from hostengine.engine.loop import FIRST_READING_S
from hostengine.services.callers import Caller
from hostengine.services.samples import ONE_READING_S
from hostengine.services.service import Service
from hostengine.services.streams import Stream

NAME = named("NAME")
UUID = named("UUID")
BUS_ID = named("PCI_BUSID")


class Timed(NamedTuple):
    time: float  # In Unix seconds.
    value: Value


class Sampling(NamedTuple):
    interval_s: float
    watches: list[tuple[float, float]]  # The interval and the age of each. What the engine samples for itself has none.
    latest: Value


Latest = dict[int, Timed | None]  # By field. None if nothing samples it.
TimedPages = AsyncGenerator[list[Timed], None]


class ValueService(Service):
    """In place of an entity, None stands for the node: any entity that has the field answers for it."""

    async def get_latest(self, caller: Caller, entity: str | None, fields: Sequence[int], is_live: bool) -> Latest:
        """Live values need no watch."""
        if entity is not None:
            return await self._latest_of(caller, find_entity(self._node.registry, entity), fields, is_live)
        latest: Latest = {}
        for field in field_ids(fields):
            latest |= await self._latest_of(caller, self._entity_with(field), [field], is_live)
        return latest

    async def get_sampling(self, caller: Caller, entity: str | None, field: int) -> Sampling:
        node = self._node
        found = self._sampled_entity(entity, field)
        source = source_of(found, field) or found
        watches = [
            (watch.interval_s, watch.max_age_s)
            for watch in node.definitions.watches.values()
            if field in watch.fields and any(source_of(each, field) == source for each in node.covered_by(watch))
        ]
        latest, _ = node.shown(found, field, time.monotonic())
        return Sampling(node.intervals(source).get(field, 0), watches, latest)

    async def list_values(self, caller: Caller, entity: str | None, field: int, since: float) -> TimedPages:
        """The history in pages, oldest first. During a drill it has the injected value."""
        return self._history(self._sampled_entity(entity, field), field, since)

    def _entity_with(self, field: int) -> Entity:
        """Prefers one that has a value now, and then one that answers."""
        node = self._node
        now = time.monotonic()
        kind = find_field(field).kinds[0]
        known = [each for each in node.known if each.entity.kind == kind]
        if not known:
            raise Refusal(Code.DETACHED if kind == GPU else Code.NOT_SUPPORTED, f"this node has no {kind}")
        ranked = (
            (isinstance(node.shown(each.entity, field, now)[0], Missing), each.state is not State.OK, position)
            for position, each in enumerate(known)
        )
        return known[min(ranked)[-1]].entity

    def _sampled_entity(self, name: str | None, field: int) -> Entity:
        entity = self._entity_with(field) if name is None else find_entity(self._node.registry, name)
        require_attached([self._node.describe(entity)])
        source = source_of(entity, find_field(field).id)
        if not source:
            raise Refusal(Code.NOT_SUPPORTED, f"a {entity.kind} has no field {field}")
        if field not in self._node.cache.of(source) and field not in self._node.injected(entity, time.monotonic()):
            raise Refusal(Code.UNKNOWN_WATCH, f"nothing samples field {field}")
        return entity

    async def _latest_of(self, caller: Caller, entity: Entity, names: Sequence[int], is_live: bool) -> Latest:
        fields = field_ids(names)
        state = self._node.describe(entity).state
        if state is State.DETACHED:
            known = self._last_known(entity) if is_live else {}
            return {field: Timed(time.time(), known.get(field) or Missing.NO_SAMPLE) for field in fields}
        if not is_live or state is not State.OK:
            return self._shown(entity, fields, {}, is_live)
        readable = tuple(field for field in fields if source_of(entity, field) and field != XID.id)
        if entity.kind == GPU:
            return self._shown(entity, fields, await self._read_gpu(caller, entity, readable), is_live)

        def has_read() -> bool:
            return self._node.has_read([entity], readable, time.monotonic())

        if has_read():
            return self._shown(entity, fields, {}, is_live)
        watch = LiveWatch(readable, ONE_READING_S, entities=(entity,))
        with closing(Stream(self._engine, self._budgets.quotas, caller.share, watch, lambda: [entity])):
            await self._engine.until(has_read, FIRST_READING_S)
            return self._shown(entity, fields, {}, is_live)

    def _last_known(self, entity: Entity) -> dict[int, str | None]:
        """What tells a detached GPU from the others. The bus id is in NVML's form."""
        gpu = self._node.registry.gpus.get(entity)
        if not gpu:
            return {}
        name = gpu.identity.name if gpu.identity else None
        return {NAME: name, UUID: gpu.uuid, BUS_ID: gpu.binding.bus_id.upper().zfill(16)}

    async def _read_gpu(self, caller: Caller, entity: Entity, fields: Sequence[int]) -> dict[int, Value]:
        try:
            return await self._budgets.reader(caller)(self._node.registry.gpus[entity], fields)
        except Refusal as refusal:
            if refusal.code not in (Code.NO_ANSWER, Code.DETACHED):
                raise
        return {field: Missing.TIMED_OUT for field in fields if not FIELDS[field].is_lasting}

    def _shown(self, entity: Entity, fields: Sequence[int], fresh: dict[int, Value], is_live: bool) -> Latest:
        now = time.monotonic()
        offset = self._engine.clock.offset
        latest: Latest = {}
        for field in fields:
            value, is_injected = self._node.shown(entity, field, now)
            source = source_of(entity, field)
            if is_injected or not source:
                latest[field] = Timed(now + offset, value)
            elif field in fresh:
                latest[field] = Timed(now + offset, fresh[field])
            elif field in self._node.cache.of(source):
                # An XID from before the engine's start has no time, and must not look new at each request.
                read_at = self._read_at(source, field, now) + offset
                latest[field] = Timed(self._engine.about.started if read_at == -inf else read_at, value)
            else:
                latest[field] = Timed(now + offset, value) if is_live else None
        return latest

    def _read_at(self, source: Entity, field: int, now: float) -> float:
        """A static value is read once, and counts as read again in each interval."""
        read_at = self._node.sampled_at(source, field)
        interval_s = self._node.intervals(source).get(field)
        if FIELDS[field].kind is Kind.STATIC and interval_s:
            return max(read_at, now // interval_s * interval_s)
        return read_at

    async def _history(self, entity: Entity, field: int, since: float) -> TimedPages:
        node = self._node
        offset = self._engine.clock.offset
        now = time.monotonic()
        after = since - offset
        latest, is_injected = node.shown(entity, field, now)
        injected_at = node.injected_at[entity.device, field] if is_injected else inf
        if FIELDS[field].kind is Kind.STATIC:
            read_at = self._read_at(source_of(entity, field) or entity, field, now)
            if is_injected:
                read_at = max(read_at, injected_at)
            if read_at > after and not isinstance(latest, Missing):
                yield [Timed(read_at + offset, latest)]
            return
        while page := node.samples(entity, field, now, after):
            end, _ = page[-1]
            if after < injected_at <= end:
                page = sorted({**dict(page), injected_at: latest}.items())
            yield [Timed(at + offset, latest if at >= injected_at else value) for at, value in page]
            after = end
            if after >= now:
                break
            await asyncio.sleep(0)
        if is_injected and after < injected_at:
            yield [Timed(injected_at + offset, latest)]
