"""The ledger's SQLite file. Everything here blocks, and so runs off the loop."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from dcgmi_py import types
from hostengine.modules.ledger import copies, merging, schema
from hostengine.modules.ledger.accounts import Account, Entry
from hostengine.modules.ledger.meter import Mark, lost_between
from hostengine.modules.ledger.report import Question, report
from hostengine.store import StoreError

T = TypeVar("T")


class Batch(NamedTuple):
    """It is stored whole or not at all, and only once, however often that is tried."""

    id: str
    entries: Sequence[tuple[Account, Entry]]
    marks: Mapping[str, Mark]  # By UUID.


class Damaged(sqlite3.DatabaseError):
    """As SQLite's own error, for damage that a check has found."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class LedgerFile:
    """Each method raises StoreError. It is opened for each use, so a file that was deleted is made again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.copy = path.with_name(f"{path.name}.gz")
        self.damage: list[str] = []  # For the journal to take.
        self._stored_marks: Mapping[str, Mark] = {}
        self._has_gone_back = False  # To the copy, and the time since is not yet stored as a gap.

    def marks(self) -> dict[str, Mark]:
        if os.path.exists(self.path) or os.path.exists(self.copy):
            self._stored_marks = self._use(_marks)
        return dict(self._stored_marks)

    def save(self, batch: Batch) -> None:
        self._use(lambda connection: _save(connection, batch))
        self._stored_marks = {**self._stored_marks, **batch.marks}

    def tidy(self, now: float) -> None:
        self._use(lambda connection: merging.tidy(connection, now))
        self._use(self._copy_if_due)

    def report(self, question: Question, unsaved: Sequence[Batch]) -> list[types.Usage]:
        """It writes nothing, so it also works on a full disk."""

        def read(connection: sqlite3.Connection) -> list[types.Usage]:
            connection.execute(schema.CREATE_UNSAVED)
            for batch in unsaved:
                if not _is_stored(connection, batch):
                    _add(connection, "unsaved", batch)
            return report(connection, question)

        return self._use(read)

    def _copy_if_due(self, connection: sqlite3.Connection) -> None:
        if copies.is_due(self.copy):
            connection.execute("BEGIN")  # Nothing writes between the check and the end of the copy.
            [verdict] = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise Damaged(" ".join(verdict.split()))
            copies.write(self.path, self.copy)

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self.copy.exists() and not (self.path.exists() and self.path.stat().st_size):
                self._recover("the ledger is missing or empty")
            try:
                return self._run(work)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                self._recover(f"the ledger is damaged ({error}), and is kept as {_set_aside(self.path)}")
                return self._run(work)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use {self.path}: {error}") from None

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if not self.path.exists():
            self.path.touch(0o600)
        with closing(sqlite3.connect(self.path)) as connection:
            connection.execute("PRAGMA temp_store = MEMORY")
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if version > schema.VERSION:
                raise StoreError(f"{self.path} has format {version}, of a newer release: move it and its copy away")
            if not version:
                connection.executescript(schema.CREATE)
            if self._has_gone_back:
                _store_gaps(connection, self._stored_marks)
                self._has_gone_back = False
            return work(connection)

    def _recover(self, trouble: str) -> None:
        outcome = "It has no copy, and starts afresh"
        if self.copy.exists():
            try:
                copies.restore(self.copy, self.path)
            except copies.UNREADABLE:
                outcome = f"Its copy is damaged, and is kept as {_set_aside(self.copy)}: it starts afresh"
            else:
                self._has_gone_back = True
                outcome = "It goes on from its daily copy, and the time since then is a gap"
        self.damage.append(f"{trouble}. {outcome}")


def _set_aside(path: Path) -> Path:
    number = 1
    while (aside := path.with_suffix(f".damaged-{number}{path.suffix}")).exists():
        number += 1
    return path.rename(aside)


def _marks(connection: sqlite3.Connection) -> dict[str, Mark]:
    rows = connection.execute("SELECT uuid, CAST(mark AS BLOB) FROM marks").fetchall()
    try:
        return {uuid: Mark(*json.loads(mark)) for uuid, mark in rows}
    except (ValueError, TypeError):
        raise Damaged("a card's mark cannot be read") from None


def _store_gaps(connection: sqlite3.Connection, marks: Mapping[str, Mark]) -> None:
    """From the copy's marks to those that the damaged file had."""
    entries = []
    for uuid, before in _marks(connection).items():
        if after := marks.get(uuid):
            seconds, usages, _ = lost_between(before, after)
            entries += [(account, Entry(after.unix - seconds, after.unix, each)) for account, each in usages.items()]
    if entries:
        _save(connection, Batch(f"gaps/{time.time()}", entries, marks))


def _is_stored(connection: sqlite3.Connection, batch: Batch) -> bool:
    return bool(connection.execute("SELECT 1 FROM last_batch WHERE id = ?", (batch.id,)).fetchall())


def _add(connection: sqlite3.Connection, table: str, batch: Batch) -> None:
    insert = f"INSERT INTO {table} {schema.VALUES} {schema.ADD_ON_CONFLICT}"
    connection.executemany(insert, schema.rows_of(batch.entries))


def _save(connection: sqlite3.Connection, batch: Batch) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _is_stored(connection, batch):
            return
        _add(connection, "usage", batch)
        marks = [(uuid, json.dumps(mark)) for uuid, mark in batch.marks.items()]
        connection.executemany("INSERT OR REPLACE INTO marks VALUES (?, ?)", marks)
        connection.execute("DELETE FROM last_batch")
        connection.execute("INSERT INTO last_batch VALUES (?)", (batch.id,))
