"""Keeps the database in step with the core, without ever making the loop wait for the disk."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import TypeVar

from hostengine.core.definitions import Definitions
from hostengine.core.documents import UnreadableRow
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.engine.journal import Journal
from hostengine.engine.poll_thread import PollThread
from hostengine.store import StoreError
from hostengine.store.database import Database
from hostengine.store.folder import CHECK_S

log = logging.getLogger(__name__)

RETRY_S = 5
NAMED_ROWS = 5  # In an event. The log has all.
STALL_S = 10  # After this, a disk that has not answered is reported, and a change that waits behind it is refused.

Change = Callable[[Node], Definitions]
T = TypeVar("T")


def restore(database: Database) -> tuple[Definitions, Journal]:
    definitions, events = database.load()
    journal = Journal(events, database.issued_seq)
    _record_repairs(database, journal)
    for loss in definitions.lost_state:
        log.warning("%s", loss)
    for each in definitions.unreadable:
        log.warning("a stored row cannot be read, and is kept but not used: %s", each)
    if database.newly_unreadable:
        journal.record(_unreadable_notice(database.newly_unreadable))
    return definitions, journal


class StateWriter:
    def __init__(self, database: Database, node: Node, journal: Journal, changed: Callable[[], None]) -> None:
        self.database = database
        self.error: str | None = None  # Of the latest write.
        self.tried_seq = 0  # Events up to this one are stored, unless the disk refused them.
        self._node = node
        self._journal = journal
        self._changed = changed
        self._lock = asyncio.Lock()
        self._is_dirty = False
        self._woken = asyncio.Event()
        self._writes_begun = 0
        self._writes_ended = 0
        self._retry_at = 0.0
        self._waits_since = inf  # For the disk.
        self._watch: PollThread | None = None

    @property
    def trouble(self) -> str | None:
        """What is wrong with the disk. One that hangs gives no error."""
        now = time.monotonic()
        watch_silent_s = self._watch.silent_s if self._watch else 0
        if max(now - self._waits_since, watch_silent_s) > STALL_S and not self._node.is_catching_up(now):
            return f"the disk of {self.database.path} does not answer"
        return self.error

    @property
    def safe_seq(self) -> int:
        """Events up to this one may be shown: no later engine will use their numbers."""
        return self.database.issued_seq

    def notify(self) -> None:
        """Have new events and amendments stored soon."""
        if self._has_unstored():
            self._mark_dirty()

    def when_stored(self) -> Callable[[], bool]:
        """A condition that holds once the amendments and events so far are on disk, or the disk has refused them."""
        self.notify()
        awaited = self._writes_begun
        if self._node.amendments or self._journal.revised:
            awaited += 1
        seq = self._journal.last_seq
        return lambda: self._writes_ended >= awaited and self.tried_seq >= seq

    async def commit(self, change: Change) -> Definitions:
        """Store a client's change, and only then let it take effect."""
        # A write cannot be called back, so the change must take effect even if its caller has gone.
        return await asyncio.shield(self._commit(change))

    async def run(self) -> None:
        self._watch = PollThread("state", CHECK_S, self._needs_look, self._woken.set)
        try:
            while True:
                await self._woken.wait()
                await self._write_if_due()
        finally:
            self._watch.stop()

    async def _write_if_due(self) -> None:
        async with self._lock:
            self._woken.clear()
            if not await self._is_write_due():
                return
            self._is_dirty = False
            with suppress(StoreError):
                await self._save(self._node.definitions)
        self._changed()

    async def _commit(self, change: Change) -> Definitions:
        try:
            await asyncio.wait_for(self._lock.acquire(), STALL_S)
        except TimeoutError:
            raise Refusal(Code.STORAGE, f"nothing was changed: {self.database.path} is not taking writes") from None
        try:
            definitions = change(self._node)
            # Even a change that changes nothing may rest on something that is only in memory so far.
            if definitions is not self._node.definitions or self._node.amendments or self.error:
                await self._save(definitions)
                self._node.adopt(definitions)
        except StoreError as error:
            self._mark_dirty()  # The copy may have the refused change, so it is written again.
            raise Refusal(Code.STORAGE, f"nothing was changed: {error}") from None
        finally:
            self._lock.release()
            self._changed()
        return definitions

    def _mark_dirty(self) -> None:
        self._is_dirty = True
        self._woken.set()

    def _needs_look(self) -> bool:
        """This runs on the watching thread."""
        return bool(self.error or self.database.set_aside) or self.database.was_touched

    def _has_unstored(self) -> bool:
        return bool(self._node.amendments or self._journal.revised or self._journal.last_seq > self.tried_seq)

    async def _is_write_due(self) -> bool:
        if self._is_dirty:
            return True
        if self.error:
            return time.monotonic() >= self._retry_at
        try:
            return await self._on_thread(self.database.needs_repair)
        except RuntimeError:  # A thread cannot start. The write will report that.
            return True

    async def _save(self, definitions: Definitions) -> None:
        """After a failure the amendments are still in the node's definitions, and so in the next write."""
        self._node.amendments.clear()
        self._writes_begun += 1
        seq = self._journal.last_seq
        if self._journal.revised:
            self.database.rewind(min(self._journal.revised))
            self._journal.revised.clear()
        error = None
        try:
            await self._on_thread(partial(self.database.save, definitions.persistent(), self._journal.snapshot()))
        except (StoreError, RuntimeError) as failure:  # The last is a thread that cannot start.
            error = str(failure)
        if error != self.error:
            message = f"{error}: changes are refused" if error else "the database takes writes again"
            log.warning("%s", message)
        self.error = error
        self.tried_seq = seq
        self._writes_ended += 1
        _record_repairs(self.database, self._journal)
        if error:
            self._retry_at = time.monotonic() + RETRY_S
            raise StoreError(error)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        self._waits_since = time.monotonic()
        try:
            return await asyncio.to_thread(work)
        finally:
            self._waits_since = inf


def _record_repairs(database: Database, journal: Journal) -> None:
    if database.repairs:
        journal.record(Notice("store_damaged", "; ".join(database.repairs)))
        database.repairs.clear()


def _unreadable_notice(rows: list[UnreadableRow]) -> Notice:
    named = "; ".join(map(str, rows[:NAMED_ROWS]))
    if len(rows) > NAMED_ROWS:
        named += f"; and {len(rows) - NAMED_ROWS} more"
    message = f"stored rows cannot be read, and are kept but not used: {named}"
    return Notice("store_unreadable", message, data={"rows": len(rows)})
