"""Holds the charges that are not yet stored, and does all work on the file off the loop, one piece at a time."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import TypeVar

from dcgmi_py import types
from hostengine.modules.ledger.accounts import Account, Entry, Usage, gap
from hostengine.modules.ledger.file import Batch, LedgerFile
from hostengine.modules.ledger.meter import Mark
from hostengine.modules.ledger.report import Question
from hostengine.modules.ledger.schema import QUARTER_S
from hostengine.store import StoreError

log = logging.getLogger(__name__)

MAX_UNSAVED = 10_000
QUARTERS_A_GAP = 96  # What could not be stored becomes one entry for each day.
TIDY_S = 3600
TIDY_ENTRIES = 20_000  # This many new ones are tidied without waiting for the hour.
WAIT_S = 10  # Behind a disk that does not answer.

T = TypeVar("T")


class Book:
    def __init__(self, file: LedgerFile, run: str) -> None:
        self.file = file
        self.error: str | None = None  # Of the latest load or save.
        self.is_loaded = False
        self._ids = (f"{run}/{number}" for number in count())
        self._entries: dict[tuple[float, Account], Entry] = {}  # By the quarter of an hour in which they end.
        self._marks: dict[str, Mark] = {}  # By UUID. They are exactly as far as the entries.
        self._sealed: Batch | None = None  # Its write was begun, and is not known to have succeeded.
        self._lock = asyncio.Lock()
        self._tidy_at = 0.0
        self._untidied = 0

    def add(self, entries: Mapping[Account, Entry], marks: Mapping[str, Mark]) -> None:
        self._marks = dict(marks)
        for account, entry in entries.items():
            self._add(entry.last // QUARTER_S, account, entry)
        if len(self._entries) > MAX_UNSAVED:
            self._turn_into_gap()

    async def load(self) -> dict[str, Mark]:
        """Nothing may be charged until this has succeeded."""
        try:
            marks = await self._in_turn(lambda: self.file.marks)
        except StoreError as error:
            self._note(str(error))
            return {}
        self.is_loaded = True
        self._note(None)
        return marks

    async def save(self) -> None:
        async with self._lock:
            try:
                await self._save_sealed()
                self._sealed = self._unsealed(next(self._ids))
                self._entries = {}
                await self._save_sealed()
            except StoreError as error:
                self._note(str(error))
            else:
                self._note(None)

    async def tidy_if_due(self) -> None:
        if time.monotonic() < self._tidy_at and self._untidied < TIDY_ENTRIES:
            return
        self._tidy_at = time.monotonic() + TIDY_S
        self._untidied = 0
        try:
            await self._in_turn(lambda: partial(self.file.tidy, time.time()))
        except StoreError as error:
            self._note(str(error))

    async def report(self, question: Question) -> list[types.Usage]:
        def prepare() -> Callable[[], list[types.Usage]]:
            unsaved = [batch for batch in (self._sealed, self._unsealed("")) if batch]
            return partial(self.file.report, question, unsaved)

        return await self._in_turn(prepare)

    async def _in_turn(self, prepare: Callable[[], Callable[[], T]]) -> T:
        """The work is prepared once no write is under way."""
        try:
            async with asyncio.timeout(WAIT_S), self._lock:
                return await asyncio.to_thread(prepare())
        except TimeoutError:
            raise StoreError(f"{self.file.path} has not answered in {WAIT_S} s") from None

    async def _save_sealed(self) -> None:
        if self._sealed:
            await asyncio.to_thread(self.file.save, self._sealed)
            self._untidied += len(self._sealed.entries)
            self._sealed = None

    def _unsealed(self, name: str) -> Batch:
        entries = [(account, _copied(entry)) for (_, account), entry in self._entries.items()]
        return Batch(name, entries, self._marks)

    def _add(self, quarter: float, account: Account, entry: Entry) -> None:
        if earlier := self._entries.get((quarter, account)):
            earlier.add(entry)
        else:
            self._entries[quarter, account] = _copied(entry)

    def _turn_into_gap(self) -> None:
        """The disk has refused for so long that memory must be freed. Time and energy stay, and the names go."""
        entries = self._entries
        self._entries = {}
        for (quarter, _), entry in entries.items():
            self._add(quarter // QUARTERS_A_GAP * QUARTERS_A_GAP, gap("not_stored"), entry)

    def _note(self, error: str | None) -> None:
        if error != self.error:
            log.warning("%s", f"the ledger is not being stored: {error}" if error else "the ledger is stored again")
        self.error = error


def _copied(entry: Entry) -> Entry:
    usage = Usage()
    usage.add(entry.usage)
    return Entry(entry.first, entry.last, usage)
