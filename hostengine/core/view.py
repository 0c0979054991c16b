"""The questions that modules and services ask of the node. Nothing here changes it."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import TypeVar, cast

from hostengine.core.cache import MIN_FRESH_S, Cache
from hostengine.core.definitions import ALL_GPUS, ALL_SWITCHES, Definitions, Watch
from hostengine.core.description import Description
from hostengine.core.entity import GPU, NVSWITCH, Entity, State
from hostengine.core.fields import FIELDS, XID, Kind, Missing, Value, find_field
from hostengine.core.host import Binding, Host
from hostengine.core.inventory import Gpu, Inventory
from hostengine.core.names import find_entities
from hostengine.core.plan import LiveWatch, source_of
from hostengine.core.records import Record
from hostengine.core.registry import Registry
from hostengine.core.supervisor import Supervisor
from hostengine.core.xid_counter import XidCounter
from hostengine.core.xids import OpenFault

DRIVER_VERSION = find_field("DCGM_FI_DRIVER_VERSION").id
BOOT_GRACE_S = 300  # For Fabric Manager to start, train the links and register the GPUs.
DRIVER_GRACE_S = 90  # The same after a load of the driver: the GPU Operator starts the services after the module.
STALL_S = 2  # A longer gap between two inputs means that the engine itself has stood still.

T = TypeVar("T")


class NodeView:
    definitions: Definitions
    boot_id: str
    host: Host
    is_attaching: bool
    supervisor: Supervisor
    inventory: Inventory
    registry: Registry
    cache: Cache
    xids: XidCounter
    open_faults: list[OpenFault]
    injections: dict[Entity, dict[int, tuple[Value, float]]]
    injected_at: dict[tuple[Entity, int], float]
    thresholds: Mapping[str, Mapping[str, float]]
    booted_at: float
    is_fabric_shared = False  # Fabric Manager links only the GPUs of its active partitions.
    is_in_reset = False  # The engine itself has stopped daemons, or has let go of the driver for nvidia-smi.
    clock_offset: float
    paused_fields: set[int]
    _awake_at: float
    _resumed_at: float

    @property
    def is_detach_requested(self) -> bool:
        """No NVML call may be made."""
        return self.definitions.is_driver_detached and not self.is_attaching

    def is_booting(self, now: float) -> bool:
        """The node started so lately that its services may not be up."""
        return now - self.booted_at < BOOT_GRACE_S

    def is_driver_new(self, now: float) -> bool:
        """It was loaded, or attached on request, so lately that its services may not be up."""
        since = self.definitions.boot.driver_new_at
        return since is not None and now - since < DRIVER_GRACE_S

    def is_paused(self, field_id: int) -> bool:
        return field_id in self.paused_fields

    def binding_id(self, binding: Binding) -> str:
        return self.registry.binding_id(binding)

    def faults_on(self, binding: Binding) -> list[OpenFault]:
        binding_id = self.binding_id(binding)
        return [fault for fault in self.open_faults if fault.binding_id == binding_id]

    def occupant(self, bus_id: str) -> str | None:
        """A card that cannot be opened yet may well be the one that its slot held before."""
        gpu = self.inventory.in_slot(bus_id)
        return gpu.uuid if gpu and gpu.is_attached and gpu.uuid else self.definitions.slots.get(bus_id)

    @property
    def bound_uuids(self) -> set[str | None]:
        return {self.occupant(bus_id) for bus_id, driver in self.host.cards.items() if driver == "nvidia"}

    # Who is where.

    @property
    def known(self) -> list[Description]:
        """Also those that are detached."""
        return self.registry.known

    @property
    def present(self) -> list[Entity]:
        return self.registry.present

    @property
    def present_members(self) -> set[str | None]:
        return {known.member for known in self.known if known.is_attached}

    def describe(self, entity: Entity) -> Description:
        return self.registry.describe(entity)

    def gpu_of(self, entity: Entity) -> Gpu | None:
        """NVML's record of the GPU that the entity is, or is part of."""
        return self.registry.gpus.get(entity.root)

    @property
    def sources(self) -> dict[Entity, str | None]:
        """All that can be read, with what groups know it by. A card is read before it has an id, to earn one."""
        cards = [] if self.is_detach_requested else [binding.entity for binding in self.host.bound]
        sources: dict[Entity, str | None] = dict.fromkeys(cards)
        for known in self.known:
            if known.is_attached and not (self.is_detach_requested and known.entity.root.kind == GPU):
                sources[known.entity] = known.member
        return sources

    def find(self, names: Iterable[int | str]) -> list[Entity]:
        return find_entities(self.registry, names)

    def entities(self, group_id: int) -> list[Entity]:
        """The members of a group that are present."""
        if group_id == ALL_GPUS:
            return [entity for entity in self.present if entity.kind == GPU]
        if group_id == ALL_SWITCHES:
            return [entity for entity in self.present if entity.kind == NVSWITCH]
        return self.registry.with_members(self.definitions.group(group_id).members)

    def devices(self, group_id: int) -> list[Entity]:
        """As `entities`, with each MIG instance replaced by its GPU."""
        return list(dict.fromkeys(entity.device for entity in self.entities(group_id)))

    def members(self, group_id: int) -> list[Gpu]:
        """The attached whole GPUs of a group."""
        return [self.registry.gpus[entity] for entity in self.entities(group_id) if entity.kind == GPU]

    def gpus_under(self, group_id: int) -> list[Gpu]:
        """The attached GPUs that are in a group, or have an instance in it."""
        return [self.registry.gpus[entity] for entity in self.devices(group_id) if entity.kind == GPU]

    def pending(self, group_id: int) -> list[str]:
        """The members that a group keeps until an attach shows whether they are still there."""
        present = self.present_members
        return [member for member in self.definitions.group(group_id).members if member not in present]

    def watched_by(self, watch: LiveWatch) -> list[Entity]:
        if watch.entities is not None:
            return [entity.device for entity in watch.entities if self.describe(entity).is_attached]
        if watch.group == ALL_GPUS:
            return [entity for entity in self.present if entity == entity.device]
        return self.devices(watch.group) if self.definitions.has_group(watch.group) else []

    def covered_by(self, watch: Watch) -> list[Entity]:
        if watch.member:
            return self.registry.with_members([watch.member])
        if watch.group == ALL_GPUS:
            return [entity for entity in self.present if entity == entity.device]
        return self.entities(watch.group)

    # What they measure.

    def latest(self, entity: Entity, field_id: int, now: float) -> Value:
        """The newest real value of a field on an entity that is present, or why there is none."""
        series = self.cache.of(entity).get(field_id)
        is_direct = entity in self.registry.sound and field_id not in self.paused_fields and field_id != XID.id
        if is_direct and series and now < series.expires:  # The usual case, which is asked very often.
            return series.value
        return self._latest(entity, field_id, now)

    def latest_of(self, entity: Entity, fields: Iterable[int], now: float) -> dict[int, Value]:
        """As `latest` for each, in half the time."""
        own = self.cache.of(entity) if entity in self.registry.sound else {}
        indirect = {XID.id, *self.paused_fields}
        values = {}
        for field_id in fields:
            series = own.get(field_id)
            is_direct = field_id not in indirect
            if is_direct and series and now < series.expires:
                values[field_id] = series.value
            else:
                values[field_id] = self._latest(entity, field_id, now)
        return values

    def _latest(self, entity: Entity, field_id: int, now: float) -> Value:
        fact = self._fact(entity, field_id)
        if fact is not None:
            return fact
        source = source_of(entity, field_id)
        if not source:
            return Missing.NOT_SUPPORTED
        if self.is_paused(field_id):
            return Missing.PAUSED
        series = self.cache.of(source).get(field_id)
        value = series.latest(now) if series else Missing.NO_SAMPLE
        if field_id == XID.id and series:
            gpu = self.registry.gpus.get(entity.root)
            if not gpu:
                return value
            return self.xids.shown(gpu, self.faults_on(gpu.binding), value)
        state = self.describe(entity).state
        if state is State.OK:
            return value
        if field_id == DRIVER_VERSION and state is not State.DETACHED and self.supervisor.status.version:
            return self.supervisor.status.version  # It is a label, which a sick GPU's series must keep at a restart.
        if FIELDS[field_id].is_lasting and value is not Missing.NO_SAMPLE:
            return value
        return Missing.NO_SAMPLE if state is State.DETACHED else Missing(state)

    def record(self, entity: Entity, record: Record[T], now: float) -> T | Missing:
        return cast(T | Missing, self.latest(entity, record.id, now))

    def best(self, entity: Entity, field_id: int) -> float | None:
        """The highest value that the field has had here, if that is remembered."""
        remembered = self.definitions.remembered.get(entity.path)
        return remembered.best.get(field_id) if remembered else None

    def sampled_at(self, entity: Entity, field_id: int) -> float:
        series = self.cache.of(entity).get(field_id)
        return series.time if series else -inf

    def injected(self, entity: Entity, now: float) -> dict[int, Value]:
        """The values that a drill puts in place of the real ones."""
        if not self.injections:
            return {}
        injections = self.injections.get(entity.device, {})
        return {field: value for field, (value, expires) in injections.items() if now < expires}

    def shown(self, entity: Entity, field_id: int, now: float) -> tuple[Value, bool]:
        """The value that readers see, and whether it is injected."""
        if self.injections:
            injected = self.injected(entity, now)
            if field_id in injected:
                return injected[field_id], True
        return self.latest(entity, field_id, now), False

    def samples(self, entity: Entity, field_id: int, now: float, after: float = -inf) -> list[tuple[float, Value]]:
        """One page of a field's history."""
        source = source_of(entity, field_id)
        series = self.cache.of(source).get(field_id) if source else None
        if not series or not self.describe(entity).is_attached:
            return []
        page = series.after(after, now, limit=2000)
        fact = self._fact(entity, field_id)
        if fact is not None:
            return [] if isinstance(fact, Missing) else [(time, fact) for time, _ in page]
        return page

    def has_read(self, entities: Iterable[Entity], fields: Iterable[int], now: float) -> bool:
        """Every one of these fields has been tried, on each entity that answers."""
        readable = [field for field in fields if FIELDS[field].kind is not Kind.EVENT]
        healthy = (entity for entity in entities if self.describe(entity).state is State.OK)
        awaited = (Missing.NO_SAMPLE, Missing.STALE) if self.is_catching_up(now) else (Missing.NO_SAMPLE,)
        return all(self.latest(entity, field, now) not in awaited for entity in healthy for field in readable)

    def _fact(self, entity: Entity, field_id: int) -> Value | None:
        """A MIG instance's name and UUID come with the layout, and are not read."""
        instance = self.registry.instances.get(entity) if entity.parent else None
        return instance.facts.get(field_id) if instance else None

    def is_catching_up(self, now: float) -> bool:
        """The engine has just stood still, so a stale value says nothing of its GPU."""
        return now < self._resumed_at + MIN_FRESH_S or self._awake_at + STALL_S < now

    def is_ready(self, now: float) -> bool:
        """Fresh samples arrive from at least one GPU."""
        healthy = (self.cache.of(gpu.entity) for gpu in self.inventory.attached if gpu.state is State.OK)
        return any(now < series.expires < inf for fields in healthy for series in fields.values())
