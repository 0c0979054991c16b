"""Turns stored rows into definitions and events, and back."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from dcgmi_py.types import Event
from hostengine.core.definitions import BOOT, BUILT_IN_GROUPS, CORE_TABLES, GROUPS, Definitions
from hostengine.core.documents import AnyTable, Document, Row, Table, UnreadableRow

Tables = Mapping[AnyTable, Mapping[Any, Any]]


def _check_event(seq: int, event: Event) -> None:
    if event["seq"] != seq:
        raise ValueError("it has another event's number")


EVENTS = Table[int, Event]("event", check=_check_event)
LAST_IDS = Table[str, int]("last_id")  # By kind.
OWN_TABLES: Sequence[AnyTable] = (EVENTS, LAST_IDS, *CORE_TABLES.values())


class Contents(NamedTuple):
    definitions: Definitions
    events: Sequence[Event]

    @property
    def last_seq(self) -> int:
        """An event that cannot be read still has its number."""
        unreadable = [int(each.row.key) for each in self.definitions.unreadable if _is_event(each.row)]
        newest = self.events[-1]["seq"] if self.events else 0
        return max([newest, *unreadable])


class Decoded(NamedTuple):
    contents: Contents
    newly_unreadable: list[UnreadableRow]
    is_outdated: bool  # The rows are not those that would be written for these contents.


def tables_of(definitions: Definitions) -> Tables:
    """The core's and the modules'."""
    tables: dict[AnyTable, Mapping[Any, Any]] = {LAST_IDS: definitions.issued_ids}
    for attribute, table in CORE_TABLES.items():
        value = getattr(definitions, attribute)
        if isinstance(table, Document):
            tables[table] = {} if value == table.default else {None: value}
        else:
            tables[table] = value
    return {**tables, **definitions.tables}


def changed_rows(old: Tables, new: Tables) -> Iterator[Row]:
    for table, rows in new.items():
        old_rows = old.get(table, {})
        if rows is old_rows:
            continue
        for key, value in rows.items():
            is_same = key in old_rows and (value is old_rows[key] or value == old_rows[key])
            if not is_same:
                yield encode(table, key, value)


def deleted_rows(old: Tables, new: Tables) -> Iterator[tuple[str, str]]:
    """The kind and the key of each."""
    for table, rows in old.items():
        for key in rows.keys() - new.get(table, {}).keys():
            yield table.kind, json.dumps(key)


def encode(table: AnyTable, key: Any, value: Any) -> Row:
    _, value_adapter = _adapters(table)
    # pydantic's own JSON has null for an infinite number, which would not validate.
    body = json.dumps(value_adapter.dump_python(value, mode="json"), separators=(",", ":"))
    return Row(table.kind, json.dumps(key), table.version, body)


def decode(rows: Iterable[Row], kept: Iterable[UnreadableRow], tables: Iterable[AnyTable]) -> Decoded:
    """`kept` has the rows that an earlier start could not read."""
    decoder = _Decoder(tables)
    candidates: list[Row | UnreadableRow] = [*rows, *kept]
    # The other rows are checked against the groups and the boot.
    candidates.sort(key=lambda each: _row_of(each).kind not in (GROUPS.kind, BOOT.kind))
    failures = []
    for candidate in candidates:
        try:
            decoder.add(candidate)
        except Exception as error:  # A module's check or upgrade may raise anything on a value that it did not expect.
            failures.append((candidate, _reason(error)))

    newly_unreadable = [UnreadableRow(each, decoder.boot_id, why) for each, why in failures if isinstance(each, Row)]
    still_unreadable = [each._replace(reason=why) for each, why in failures if isinstance(each, UnreadableRow)]
    contents = decoder.contents(tuple(sorted(newly_unreadable + still_unreadable)))
    return Decoded(contents, newly_unreadable, decoder.is_outdated or bool(newly_unreadable))


class _Decoder:
    def __init__(self, tables: Iterable[AnyTable]) -> None:
        self._by_kind = {table.kind: table for table in tables}
        self._rows: dict[AnyTable, dict[Any, Any]] = {table: {} for table in self._by_kind.values()}
        self._last_ids: dict[str, int] = {}
        self.is_outdated = False

    @property
    def boot_id(self) -> str:
        return str(self._rows[BOOT].get(None, BOOT.default).id)

    def add(self, candidate: Row | UnreadableRow) -> None:
        row = _row_of(candidate)
        if row.kind not in self._by_kind:
            raise ValueError("this release does not know its kind")
        table = self._by_kind[row.kind]
        if table.has_ids:
            self._reserve_id(row)
        key, value = _parse(table, row)
        if "\\ud" in row.body:  # JSON can spell half a character, which no answer could carry.
            json.dumps(json.loads(row.body), ensure_ascii=False).encode()
        group = table.group_of(key, value) if table.group_of else None
        if group not in (None, *BUILT_IN_GROUPS) and group not in self._rows[GROUPS]:
            raise ValueError(f"its group {group} is missing or unreadable")

        was_kept = isinstance(candidate, UnreadableRow)
        is_replaced = key in self._rows[table]  # The kept rows come last, so one that was stored since then counts.
        if was_kept or is_replaced or row.version != table.version or row.key != json.dumps(key):
            self.is_outdated = True
        if isinstance(candidate, UnreadableRow) and table.ends_with_boot and candidate.boot_id != self.boot_id:
            return
        self._rows[table].setdefault(key, value)

    def contents(self, unreadable: tuple[UnreadableRow, ...]) -> Contents:
        rows = dict(self._rows)
        events = [event for _, event in sorted(rows.pop(EVENTS).items())]
        last_ids = rows.pop(LAST_IDS)
        attributes: dict[str, Any] = {}
        for attribute, table in CORE_TABLES.items():
            found = rows.pop(table)
            attributes[attribute] = found.get(None, table.default) if isinstance(table, Document) else found
        tables = {table: found for table, found in rows.items() if found}
        definitions = replace(Definitions(**attributes), tables=tables, unreadable=unreadable)
        return Contents(definitions.with_issued_ids(last_ids).with_issued_ids(self._last_ids), events)

    def _reserve_id(self, row: Row) -> None:
        """Before the row is validated, so that the id of an unreadable one is not given again."""
        with suppress(ValueError):
            number = int(row.key.strip('"'))  # Format 1 has ids as strings.
            self._last_ids[row.kind] = max(number, self._last_ids.get(row.kind, 0))


def _parse(table: AnyTable, row: Row) -> tuple[Any, Any]:
    if not 1 <= row.version <= table.version:
        raise ValueError(f"it has version {row.version}, and this release reads up to {table.version}")
    key = json.loads(row.key)
    value = json.loads(row.body)
    for upgrade in table.upgrades[row.version - 1 :]:
        key, value = upgrade(key, value)
    key_adapter, value_adapter = _adapters(table)
    key = key_adapter.validate_python(key)
    value = value_adapter.validate_python(value)
    if table.check:
        table.check(key, value)
    return key, value


@cache
def _adapters(table: AnyTable) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    key_type, value_type = table.types
    return TypeAdapter(key_type), TypeAdapter(value_type)


def _reason(error: Exception) -> str:
    """Without the row's values, which may be secret, as a webhook's URL is."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return f"{place}: {first['msg']}" if place else first["msg"]
    if isinstance(error, ValueError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _row_of(candidate: Row | UnreadableRow) -> Row:
    return candidate if isinstance(candidate, Row) else candidate.row


def _is_event(row: Row) -> bool:
    return row.kind == EVENTS.kind and row.key.isdecimal()
