"""The database and its last good copy. Every method can block, so the engine calls them off its loop.

The copy is written first, so it has whatever a client was told is stored. While `state.db` is sound, that one counts.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dcgmi_py.types import Event
from hostengine.core.definitions import Definitions, without
from hostengine.core.documents import AnyTable, UnreadableRow
from hostengine.store import StoreError, issued
from hostengine.store.file import Damaged, DatabaseFile
from hostengine.store.folder import Folder, sync_folder
from hostengine.store.issued import LastNumbers
from hostengine.store.rows import EVENTS, OWN_TABLES, Contents, tables_of

COPY_S = 300  # How far the copy may be behind in what is not urgent, such as the figures of running jobs.
NAMED_LOSSES = 2  # The newest, and the one before it if that was not acknowledged.
EVERYTHING = "all groups, watches, policies, jobs, diagnostics, events, remembered slots and faults"


class Database:
    def __init__(self, path: Path, tables: Sequence[AnyTable] = (), folder: Folder | None = None) -> None:
        """`path` is the state folder, or a folder in it. `tables` are those of the modules."""
        all_tables = (*OWN_TABLES, *tables)
        if len({table.kind for table in all_tables}) < len(all_tables):
            raise ValueError("two tables have the same kind")
        self.path = path / "state.db"
        self.repairs: list[str] = []  # For the engine to take.
        self.newly_unreadable: list[UnreadableRow] = []  # Those that `load` was the first to find.
        self._issued = _last_numbers(Contents(Definitions(), []))  # The next engine's numbers are above these.
        self._folder = folder
        self._main = DatabaseFile(self.path, all_tables)
        self._copy = DatabaseFile(path / "state.copy.db", all_tables)
        self._copied_at = time.monotonic()
        self._salvaged: Definitions | None = None
        self.set_aside = self._find_set_aside()

    @property
    def issued_seq(self) -> int:
        """No later engine will give an event this number, or a lower one."""
        return self._issued[EVENTS.kind]

    def load(self) -> Contents:
        """The best that is stored. Its `lost_state` says what that lacks."""
        try:
            recorded = issued.read(self.path.parent)
        except OSError as error:
            raise StoreError(f"cannot read {self.path.parent}: {error}") from None
        found = self._read_best(has_been_used=bool(recorded))
        self.set_aside = self._find_set_aside()

        contents = found or Contents(self._salvaged or Definitions(), [])
        held = _last_numbers(contents)
        self._issued = issued.highest(held, recorded)
        definitions = contents.definitions.with_issued_ids(without(self._issued, EVENTS.kind))
        if found and self._issued != held:
            definitions = _with_loss(definitions, _shortfall(held, self._issued))
        elif not found and (recorded or self.set_aside):
            lost = "the events, and maybe some groups, watches, policies or records," if self._salvaged else EVERYTHING
            definitions = _with_loss(definitions, f"{lost} are lost: the database and its copy were damaged or missing")
        return Contents(definitions, contents.events)

    def needs_repair(self) -> bool:
        if self.set_aside:  # The operator may have deleted them.
            self.set_aside = self._find_set_aside()
        return self.was_touched

    @property
    def was_touched(self) -> bool:
        """Any thread may ask. During a write it may be true for no other reason."""
        return self._main.was_touched or self._copy.was_touched or bool(self._folder and self._folder.was_replaced)

    def save(self, definitions: Definitions, events: Sequence[Event]) -> None:
        """Store what is new. The events' numbers are used up even if this fails, if the issued file can be renamed."""
        contents = Contents(definitions, events)
        touched = [file for file in (self._main, self._copy) if file.was_touched]
        self._mend_folder(was_emptied=len(touched) == 2 and not any(file.path.exists() for file in touched))
        try:
            for file in touched:
                self._reclaim(file)
            if self._is_copy_due(contents):
                self._write(self._copy, contents)
                self._copied_at = time.monotonic()
            self._write(self._main, contents)
        except StoreError:
            if events and events[-1]["kind"] == "engine_stopped":  # No client sees that one, so it is no loss.
                self._use_up(contents.last_seq - 1)
            else:
                self._use_up(contents.last_seq)
            raise
        self._issued = issued.highest(self._issued, _last_numbers(contents))
        with suppress(OSError):  # Both files have these numbers.
            issued.write(self.path.parent, self._issued)

    def rewind(self, seq: int) -> None:
        """Have the next save write the events from this one on again."""
        for file in (self._main, self._copy):
            file.last_seq = min(file.last_seq, seq - 1)

    def _read_best(self, has_been_used: bool) -> Contents | None:
        main = self._read(self._main)
        is_main_missing = not main and not self.repairs
        try:
            copy = self._read(self._copy)
        except StoreError:
            if not main:
                raise
            copy = None
        if is_main_missing and (copy or has_been_used):
            self.repairs.append(f"{self.path} was missing")
        if not main:
            if copy:
                self.repairs.append(f"{self.path} is restored from its last good copy")
                self.newly_unreadable = self._copy.newly_unreadable
            return copy
        self.newly_unreadable = self._main.newly_unreadable
        if copy != main:
            self._copy.forget()
        if copy and copy.last_seq > main.last_seq:  # The last write reached only the copy.
            return Contents(main.definitions, copy.events)
        return main

    def _use_up(self, seq: int) -> None:
        if seq > self.issued_seq:
            numbers = {**self._issued, EVENTS.kind: seq}
            with suppress(OSError):
                issued.write(self.path.parent, numbers)
                sync_folder(self.path.parent)
                self._issued = numbers

    def _mend_folder(self, was_emptied: bool) -> None:
        if self._folder and self._folder.mend(was_emptied):
            self.repairs.append(f"{self._folder.path} was removed, emptied or replaced, and is made again")

    def _reclaim(self, file: DatabaseFile) -> None:
        """While the engine runs its memory counts, and not what something else has made of a file."""
        self._read(file)  # It is set aside if it is damaged.
        file.forget()
        self.repairs.append(f"{file.path} was changed or deleted by something else, and is written from memory")
        self.set_aside = self._find_set_aside()

    def _is_copy_due(self, contents: Contents) -> bool:
        held = self._copy.definitions
        if not held or contents.last_seq > self._copy.last_seq or time.monotonic() > self._copied_at + COPY_S:
            return True
        return _urgent_parts(held) != _urgent_parts(contents.definitions)

    def _read(self, file: DatabaseFile) -> Contents | None:
        try:
            return file.read()
        except Damaged as damage:
            self.repairs.append(str(damage))
            self._salvaged = self._salvaged or damage.salvaged
            return None

    def _write(self, file: DatabaseFile, contents: Contents) -> None:
        try:
            file.write(contents)
        except Damaged as damage:
            self.repairs.append(f"{damage}: a new one is written from memory")
            self.set_aside = self._find_set_aside()
            file.write(contents)

    def _find_set_aside(self) -> list[str]:
        return sorted(str(path) for path in self.path.parent.glob("state.damaged-*.db"))


def _last_numbers(contents: Contents) -> LastNumbers:
    return {**contents.definitions.issued_ids, EVENTS.kind: contents.last_seq}


def _urgent_parts(definitions: Definitions) -> object:
    """What must be in the copy before a change is answered."""
    parts = {}
    for table, rows in tables_of(replace(definitions, kernel_log_read=None)).items():
        if table.urgent_part:
            parts[table] = {key: table.urgent_part(value) for key, value in rows.items()}
        else:
            parts[table] = dict(rows)
    return parts


def _shortfall(held: LastNumbers, given: LastNumbers) -> str:
    if without(held, EVENTS.kind) != without(given, EVENTS.kind):
        return "the newest groups, watches or diagnostics are lost: the database is older than the last engine's"
    events = f"events {held[EVENTS.kind] + 1} to {given[EVENTS.kind]}"
    return f"{events} are lost, with any fault of that time: they were never stored, or a backup was put back"


def _with_loss(definitions: Definitions, loss: str) -> Definitions:
    return replace(definitions, lost_state=(loss, *definitions.lost_state)[:NAMED_LOSSES])
