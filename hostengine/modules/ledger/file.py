"""The ledger's SQLite file. Everything here blocks, and so runs off the loop."""

import json
import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from dcgmi_py import types
from hostengine.modules.ledger import merging, schema
from hostengine.modules.ledger.accounts import Account, Entry
from hostengine.modules.ledger.meter import Mark
from hostengine.modules.ledger.report import Question, report
from hostengine.store import StoreError

T = TypeVar("T")


class Batch(NamedTuple):
    """It is stored whole or not at all, and only once, however often that is tried."""

    id: str
    entries: Sequence[tuple[Account, Entry]]
    marks: Mapping[str, Mark]  # By UUID.


class LedgerFile:
    """Each method raises StoreError. It is opened for each use, so a file that was deleted is made again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: list[str] = []  # For the journal to take.

    def marks(self) -> dict[str, Mark]:
        if not os.path.exists(self.path):
            return {}
        rows = self._use(lambda connection: connection.execute("SELECT uuid, mark FROM marks").fetchall())
        return {uuid: Mark(*json.loads(mark)) for uuid, mark in rows}

    def save(self, batch: Batch) -> None:
        self._use(lambda connection: _save(connection, batch))

    def tidy(self, now: float) -> None:
        self._use(lambda connection: merging.tidy(connection, now))

    def report(self, question: Question, unsaved: Sequence[Batch]) -> list[types.Usage]:
        """It writes nothing, so it also works on a full disk."""

        def read(connection: sqlite3.Connection) -> list[types.Usage]:
            connection.execute(schema.CREATE_UNSAVED)
            for batch in unsaved:
                if not _is_stored(connection, batch):
                    _add(connection, "unsaved", batch)
            return report(connection, question)

        return self._use(read)

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            try:
                return self._run(work)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                self._set_aside(error)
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
                raise StoreError(f"{self.path} has format {version}, of a newer release: move it away to start afresh")
            if not version:
                connection.executescript(schema.CREATE)
            return work(connection)

    def _set_aside(self, error: Exception) -> None:
        number = 1
        while (aside := self.path.with_suffix(f".damaged-{number}.db")).exists():
            number += 1
        self.path.rename(aside)
        self.damage.append(f"the ledger is damaged ({error}), and starts afresh: what it held is in {aside}")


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
