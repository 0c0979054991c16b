"""Charges each card's time as it passes."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dcgmi_py import types
from hostengine.core.entity import Entity, State
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import NvmlProcess
from hostengine.core.tenant import Occupant
from hostengine.engine import Engine
from hostengine.modules.ledger import readings
from hostengine.modules.ledger.accounts import KEYS, Account, Entry, Usage
from hostengine.modules.ledger.book import Book
from hostengine.modules.ledger.counters import Counters
from hostengine.modules.ledger.file import LedgerFile
from hostengine.modules.ledger.meter import GAP_S, INTERVAL_S, Mark, Reading, charge
from hostengine.modules.ledger.report import Question
from hostengine.store import StoreError

SAVE_S = 60
STEADY_S = 2.5 * INTERVAL_S  # So every third look reads a card whose tenants stay.
SETTLE_S = 0.6  # After the samples' grid, so that they have come in and their processes have been looked up.
SCHEDULERS_KEYS = ("job", "pod", "namespace")  # The GPUs' series have these names anyway.


class Peers(NamedTuple):
    on: Callable[[Entity, float], Sequence[Occupant] | Missing]
    occupants: Callable[[Entity, Sequence[NvmlProcess]], Sequence[Occupant]]
    state_of: Callable[[Entity], object]
    diagnostic_on: Callable[[Gpu], str | None]
    are_names_on_metrics: Callable[[], bool]


class LastReading(NamedTuple):
    reading: Reading
    facts: object  # What it rests on, but for the figures.
    read_at: float


class Ledger(Module):
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._node = engine.node
        self._peers = peers
        self._run = secrets.token_hex(8)
        self._book = Book(LedgerFile(engine.state_writer.database.path.with_name("ledger.db")), self._run)
        self._counters = Counters()
        self._entries: dict[Account, Entry] = {}  # Not yet in the book and the counters.
        self._marks: dict[str, Mark] = {}  # By UUID.
        self._last: dict[str, LastReading] = {}
        self._waiting: dict[str, tuple[Mark, float | str]] = {}  # The latest look that is not charged, and its counter.
        self._next_look = 0.0
        self._looked_at = 0.0
        self._clock_offset = 0.0
        self._save_at = 0.0
        self._shown: Sequence[str] = ()
        self._is_saving = False

    @property
    def error(self) -> str | None:
        return self._book.error

    def totals(self) -> Mapping[str, Mapping[str, Usage]]:
        """Since the engine started, for the metrics port."""
        self._post()
        return self._counters.totals

    async def report(self, question: Question) -> list[types.Usage]:
        self._catch_up()
        try:
            return await self._book.report(question)
        except StoreError as error:
            raise Refusal(Code.STORAGE, str(error)) from None

    async def save(self) -> None:
        if self._book.is_loaded:
            self._catch_up()
            await self._book.save()

    def required_watches(self) -> Iterator[LiveWatch]:
        return readings.watches(self._node)

    def evaluate(self, now: float) -> None:
        if now >= self._next_look and self._book.is_loaded:
            self._next_look = (now // INTERVAL_S + 1) * INTERVAL_S + SETTLE_S
            self._look(now)
        if now >= self._save_at and not self._engine.is_stopping:
            self._save_at = now + SAVE_S
            self._post()  # Also while a write hangs, since the book's memory is bounded.
            if not self._is_saving:
                self._is_saving = True
                self._engine.spawn(self._keep_file(), self.part)

    async def _keep_file(self) -> None:
        book = self._book
        try:
            if book.is_loaded:
                await self.save()
                await book.tidy_if_due()
            else:
                self._marks = await book.load()
                if book.is_loaded:  # A card has a gap after a kill only if its mark is stored.
                    self._save_at = time.monotonic() + 2 * INTERVAL_S
        finally:
            self._is_saving = False
        while book.file.damage:
            self._node.notices.append(Notice("store_damaged", book.file.damage.pop(0)))

    def _look(self, now: float) -> None:
        node = self._node
        if node.clock_offset != self._clock_offset:  # An entry's times are all of one clock.
            self._clock_offset = node.clock_offset
            self._catch_up()
        moment = Mark(self._run, node.boot_id, now, now + node.clock_offset)
        gpus = {gpu.uuid: gpu for gpu in node.inventory.attached}
        for uuid in {*gpus, *map(node.occupant, node.host.cards)}:
            if uuid:
                self._look_at(uuid, gpus.get(uuid), moment)
        self._looked_at = now

    def _look_at(self, uuid: str, gpu: Gpu | None, moment: Mark) -> None:
        """Splitting is most of the ledger's cost, so it waits a little for as long as the tenants stay the same."""
        now = moment.monotonic
        facts = gpu and (readings.facts(self._node, gpu, now), self._peers.state_of(gpu.entity))
        last = self._last.get(uuid)
        if gpu and last and last.facts == facts and now - last.read_at < STEADY_S:
            self._waiting[uuid] = (moment, self._node.latest(gpu.entity, readings.ENERGY, now))
            return
        if not last or last.facts != facts or now - last.read_at > GAP_S:
            self._charge_waiting(uuid)
        self._waiting.pop(uuid, None)
        reading = self._read(gpu, now)
        self._last[uuid] = LastReading(reading, facts, now)
        self._charge(uuid, moment, reading)

    def _charge_waiting(self, uuid: str) -> None:
        if uuid in self._waiting:
            moment, counter_mj = self._waiting.pop(uuid)
            self._charge(uuid, moment, self._last[uuid].reading._replace(counter_mj=counter_mj))

    def _charge(self, uuid: str, moment: Mark, reading: Reading) -> None:
        seconds, usages, self._marks[uuid] = charge(self._marks.get(uuid), moment, reading)
        for account, usage in usages.items():
            entry = Entry(moment.unix - seconds, moment.unix, usage)
            if earlier := self._entries.get(account):
                earlier.add(entry)
            else:
                self._entries[account] = entry

    def _catch_up(self) -> None:
        for uuid in list(self._waiting):
            self._charge_waiting(uuid)
        self._post()

    def _read(self, gpu: Gpu | None, now: float) -> Reading:
        if not gpu or gpu.state is not State.OK:
            return readings.unseen(gpu)
        occupants = self._peers.on(gpu.entity, now)
        if isinstance(occupants, Missing):
            occupants = self._peers.occupants(gpu.entity, ()) or occupants  # An allocation holds the card anyway.
        return readings.read(self._node, gpu, occupants, bool(self._peers.diagnostic_on(gpu)), now)

    def _post(self) -> None:
        """Five reports' keys are too much work for each charge, so that waits until something needs them."""
        shown = KEYS if self._peers.are_names_on_metrics() else SCHEDULERS_KEYS
        if self._entries or shown != self._shown:
            self._shown = shown
            self._counters.add(self._entries, shown, self._looked_at)
            self._book.add(self._entries, self._marks)
            self._entries = {}
