"""Everything that survives a restart, as one value that is replaced and never changed.

The core's own parts are attributes. Those of the modules are in tables that each declares: see `documents.py`.
These classes are stored, so a new attribute needs a default, and any other change an upgrade in its table.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hostengine.core.boot import Boot
from hostengine.core.documents import AnyTable, Document, Table, UnreadableRow
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import FIELDS
from hostengine.core.limits import MAX_AGE_S, MAX_INTERVAL_S, MIN_INTERVAL_S
from hostengine.core.remembered import Remembered

ALL_GPUS = 0
ALL_SWITCHES = 1
BUILT_IN_GROUPS = {ALL_GPUS: "DCGM_ALL_SUPPORTED_GPUS", ALL_SWITCHES: "DCGM_ALL_SUPPORTED_NVSWITCHES"}
MAX_REMOVED = 256  # Each new MIG instance has a new name, so this list could grow without end.

K = TypeVar("K")
V = TypeVar("V")


def without(mapping: Mapping[K, V], *keys: K) -> dict[K, V]:
    gone = set(keys)
    return {key: value for key, value in mapping.items() if key not in gone}


@dataclass(frozen=True, kw_only=True)
class Owned:
    """Whose a thing is, and how long it lasts. The defaults are those of an admin's. See `services/ownership.py`."""

    owner: int | None = None
    expires: float | None = None
    connection: int | None = None


@dataclass(frozen=True)
class Group(Owned):
    id: int
    name: str
    members: tuple[str, ...] = ()  # As `Description.member` has them. For a GPU that is its UUID.
    removed: tuple[str, ...] = ()  # The members that a detach took out, until they are added or acknowledged.

    def without(self, gone: Container[str | None]) -> "Group":
        left = [member for member in self.members if member in gone]
        members = tuple(member for member in self.members if member not in gone)
        removed = tuple(dict.fromkeys([*self.removed, *left]))
        return replace(self, members=members, removed=removed[-MAX_REMOVED:])

    def with_members(self, added: Iterable[str]) -> "Group":
        members = tuple(dict.fromkeys([*self.members, *added]))
        return replace(self, members=members, removed=tuple(each for each in self.removed if each not in members))


@dataclass(frozen=True)
class FieldGroup(Owned):
    id: int
    name: str
    fields: tuple[int, ...]
    as_given: tuple[int, ...] = ()  # Only where a client of DCGM has also named fields that this engine lacks.


@dataclass(frozen=True)
class Watch(Owned):
    id: int
    group: int
    fields: tuple[int, ...]
    interval_s: float
    max_age_s: float
    member: str | None = None  # It is on this one entity, and not on its group.
    is_by_field: bool = False  # Its owner adds and removes fields: see field_watches.py.


def _check_id(key: int, item: Group | FieldGroup | Watch) -> None:
    if key != item.id or key < 1:
        raise ValueError(f"its id is {item.id}")
    if item.connection is not None:
        raise ValueError("it belongs to a connection")


def _check_field_group(key: int, group: FieldGroup) -> None:
    _check_id(key, group)
    for field_id in group.fields:
        if field_id not in FIELDS:
            raise ValueError(f"there is no field {field_id}")


def _check_watch(key: int, watch: Watch) -> None:
    _check_id(key, watch)
    if not MIN_INTERVAL_S <= watch.interval_s <= MAX_INTERVAL_S:
        raise ValueError(f"its interval of {watch.interval_s:g} s is not from {MIN_INTERVAL_S} to {MAX_INTERVAL_S} s")
    if not 0 <= watch.max_age_s <= MAX_AGE_S:
        raise ValueError(f"its maximum age of {watch.max_age_s:g} s is not from 0 to {MAX_AGE_S} s")


GROUPS = Table[int, Group](
    "group", check=_check_id, expires=lambda group: group.expires, has_ids=True, format_1_key="groups"
)
FIELD_GROUPS = Table[int, FieldGroup](
    "field_group",
    check=_check_field_group,
    expires=lambda group: group.expires,
    has_ids=True,
    format_1_key="field_groups",
)
WATCHES = Table[int, Watch](
    "watch",
    check=_check_watch,
    group_of=lambda _, watch: watch.group,
    expires=lambda watch: watch.expires,
    has_ids=True,
    format_1_key="watches",
)
BOOT = Document[Boot]("boot", Boot())

# By the attribute of `Definitions` that has their rows.
CORE_TABLES: Mapping[str, AnyTable] = {
    "groups": GROUPS,
    "field_groups": FIELD_GROUPS,
    "watches": WATCHES,
    "slots": Table[str, str | None]("slot", format_1_key="slots"),
    "remembered": Table[str, Remembered]("remembered"),
    "boot": BOOT,
    "detached_in_boot": Document[str | None]("latch", None, format_1_key="detached_in_boot"),
    "kernel_log_read": Document[tuple[str, int] | None]("kernel_log_read", None, format_1_key="kernel_log_read"),
    "lost_state": Document[tuple[str, ...]]("lost_state", ()),
}


@dataclass(frozen=True)
class Definitions:
    groups: Mapping[int, Group] = field(default_factory=dict)
    field_groups: Mapping[int, FieldGroup] = field(default_factory=dict)
    watches: Mapping[int, Watch] = field(default_factory=dict)
    slots: Mapping[str, str | None] = field(default_factory=dict)  # Bus id, and the UUID last seen there.
    remembered: Mapping[str, Remembered] = field(default_factory=dict)  # By path.
    boot: Boot = field(default_factory=Boot)
    detached_in_boot: str | None = None  # The latch of `set --detach-driver`: the id of the boot it holds for.
    kernel_log_read: tuple[str, int] | None = None  # The boot, and the number of the last record counted in it.
    lost_state: tuple[str, ...] = ()  # What damage has cost, newest first, until that is acknowledged.
    # Ids are never used twice, and start where DCGM's user ids do.
    last_group: int = 1
    last_field_group: int = 3
    last_watch: int = 0
    last_ids: Mapping[str, int] = field(default_factory=dict)  # Of the modules' tables, by kind.
    tables: Mapping[AnyTable, Mapping[Any, Any]] = field(default_factory=dict)  # The modules' that have any rows.
    unreadable: tuple[UnreadableRow, ...] = ()

    # The modules' tables. A change that changes nothing returns the same object.

    def rows(self, table: Table[K, V]) -> Mapping[K, V]:
        return self.tables.get(table, {})

    def with_rows(self, table: Table[K, V], rows: Mapping[K, V]) -> "Definitions":
        """These replace all rows of the table."""
        if rows == self.rows(table):
            return self
        if not rows:
            return replace(self, tables=without(self.tables, table))
        new = replace(self, tables={**self.tables, table: dict(rows)})
        if table.has_ids:
            return new.with_issued_ids({table.kind: max(new.tables[table])})
        return new

    def with_row(self, table: Table[K, V], key: K, value: V) -> "Definitions":
        return self.with_rows(table, {**self.rows(table), key: value})

    def without_rows(self, table: Table[K, V], *keys: K) -> "Definitions":
        return self.with_rows(table, without(self.rows(table), *keys))

    def value(self, document: Document[V]) -> V:
        return self.rows(document).get(None, document.default)

    def with_value(self, document: Document[V], value: V) -> "Definitions":
        return self.with_rows(document, {} if value == document.default else {None: value})

    def without_unreadable(self, table: Table[K, V], key: K) -> "Definitions":
        """For a client that sets or deletes the very item that could not be read, and so has no more use for it."""
        kept = tuple(each for each in self.unreadable if not each.has_key(table, key))
        return self if kept == self.unreadable else replace(self, unreadable=kept)

    def kinds_on(self, group_id: int) -> set[str]:
        """The kinds of the modules' rows that are declared on this group."""
        return {
            table.kind
            for table, rows in self.tables.items()
            if table.group_of and any(table.group_of(key, value) == group_id for key, value in rows.items())
        }

    def _without_rows_where(self, is_gone: Callable[[AnyTable, Any, Any], object]) -> "Definitions":
        new = self
        for table, rows in self.tables.items():
            new = new.with_rows(table, {key: value for key, value in rows.items() if not is_gone(table, key, value)})
        return new

    # Ids.

    def next_id(self, table: Table[int, V]) -> int:
        return self.issued_ids.get(table.kind, 0) + 1

    @property
    def issued_ids(self) -> Mapping[str, int]:
        """The last id of each kind."""
        own = {GROUPS.kind: self.last_group, FIELD_GROUPS.kind: self.last_field_group, WATCHES.kind: self.last_watch}
        return {**own, **self.last_ids}

    def with_issued_ids(self, ids: Mapping[str, int]) -> "Definitions":
        """No id up to these is given from now on."""
        last = dict(self.issued_ids)
        for kind, number in ids.items():
            if number > last.get(kind, 0):
                last[kind] = number
        return replace(
            self,
            last_group=last.pop(GROUPS.kind),
            last_field_group=last.pop(FIELD_GROUPS.kind),
            last_watch=last.pop(WATCHES.kind),
            last_ids=last,
        )

    # The core's own.

    @property
    def is_driver_detached(self) -> bool:
        return self.detached_in_boot is not None

    @property
    def members(self) -> set[str]:
        return {uuid for group in self.groups.values() for uuid in group.members}

    def has_group(self, group_id: int) -> bool:
        return group_id in BUILT_IN_GROUPS or group_id in self.groups

    def group(self, group_id: int) -> Group:
        if group_id in BUILT_IN_GROUPS:
            return Group(group_id, BUILT_IN_GROUPS[group_id])
        if group_id not in self.groups:
            raise Refusal(Code.UNKNOWN_GROUP, f"there is no group {group_id}: `dcgmi_py group -l` lists them")
        return self.groups[group_id]

    def field_group(self, group_id: int) -> FieldGroup:
        if group_id not in self.field_groups:
            message = f"there is no field group {group_id}: `dcgmi_py fieldgroup -l` lists them"
            raise Refusal(Code.UNKNOWN_FIELD_GROUP, message)
        return self.field_groups[group_id]

    def watch(self, watch_id: int) -> Watch:
        if watch_id not in self.watches:
            raise Refusal(Code.UNKNOWN_WATCH, f"there is no watch {watch_id}")
        return self.watches[watch_id]

    def with_latch(self, boot_id: str | None) -> "Definitions":
        return self if boot_id == self.detached_in_boot else replace(self, detached_in_boot=boot_id)

    def with_slots(self, slots: Mapping[str, str | None]) -> "Definitions":
        return replace(self, slots={**self.slots, **slots})

    def with_boot(self, **changes: Any) -> "Definitions":
        return replace(self, boot=replace(self.boot, **changes))

    def with_new_boot(self, boot_id: str) -> "Definitions":
        new = self._without_rows_where(lambda table, *_: table.ends_with_boot)
        return replace(new, boot=Boot(boot_id))

    def without_slot(self, bus_id: str) -> "Definitions":
        new = self._without_rows_where(lambda table, *row: table.slot_of and table.slot_of(*row) == bus_id)
        return replace(new, slots=without(self.slots, bus_id))

    def without_group(self, group_id: int) -> "Definitions":
        """What was declared on the group goes with it. Its jobs stay."""
        new = self._without_rows_where(lambda table, *row: table.group_of and table.group_of(*row) == group_id)
        return replace(
            new,
            groups=without(self.groups, group_id),
            watches={watch.id: watch for watch in self.watches.values() if watch.group != group_id},
        )

    def without_connection(self, connection: int) -> "Definitions":
        return self._without_owned(lambda thing: thing.connection == connection)

    def persistent(self) -> "Definitions":
        """What is stored. It has the last ids too, so that not even those of a connection's things are used again."""
        return self._without_owned(lambda thing: thing.connection is not None)

    def _without_owned(self, is_gone: Callable[[Owned], bool]) -> "Definitions":
        new = self
        if field_groups := [key for key, group in self.field_groups.items() if is_gone(group)]:
            new = replace(new, field_groups=without(self.field_groups, *field_groups))
        if watches := [key for key, watch in self.watches.items() if is_gone(watch)]:
            new = replace(new, watches=without(self.watches, *watches))
        for group in filter(is_gone, self.groups.values()):
            new = new.without_group(group.id)
        return new

    def without_members(self, uuids: Container[str | None]) -> "Definitions":
        return replace(self, groups={group.id: group.without(uuids) for group in self.groups.values()})
