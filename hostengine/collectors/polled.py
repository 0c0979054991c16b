"""A collector for what can be read from files."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from hostengine.core.entity import Entity
from hostengine.core.fields import Field, Missing, Value, fields_of_kind
from hostengine.core.registry import Found
from hostengine.engine import Engine
from hostengine.engine.collector import Collector
from hostengine.engine.reader_thread import ReaderThread

SLOWEST_S = 5  # Entities that come and go are seen within this time, whatever is watched.

Intervals = Mapping[Entity, Mapping[int, float]]

T = TypeVar("T")


class Scan(NamedTuple):
    found: list[Found]
    time: float
    values: Mapping[Entity, Mapping[int, Value]]


class ScheduledCollector(Collector, Generic[T]):
    """Scans on a thread of its own, as often as its entities' fields are wanted."""

    def __init__(self, engine: Engine, root: Path) -> None:
        self.root = root  # The host's sys/ and proc/ are here.
        self._engine = engine
        self._thread = ReaderThread(engine.node, self.part, self._finish_scan)
        self._intervals: Intervals = {}  # As of the latest scan.
        self._due_at = -inf
        self._plans_seen = 0

    @abstractmethod
    def scan(self, intervals: Intervals) -> T:
        """This runs on that thread, and may block."""

    @abstractmethod
    def on_scan(self, scan: T) -> None:
        """Give the node what was found. This runs on the loop."""

    @property
    def is_reading(self) -> bool:
        return self._thread.is_reading

    @property
    def due_at(self) -> float:
        return self._due_at

    def poll(self, is_forced: bool) -> None:
        self._thread.report_stall()
        if is_forced or time.monotonic() >= self._due_at or self.part in self._engine.node.parts.failures:
            self._start_scan()

    def step(self) -> None:
        plans = self._engine.node.planner.plans
        if plans != self._plans_seen:
            self._plans_seen = plans
            if self._planned() != self._intervals:
                self._start_scan()

    def stop(self) -> None:
        """The thread holds nothing, and ends with the process."""

    def _planned(self) -> Intervals:
        node = self._engine.node
        return {found.entity: node.intervals(found.entity) for found in node.registry.found.get(self.name, ())}

    def _start_scan(self) -> None:
        self._intervals = self._planned()
        planned = (interval_s for fields in self._intervals.values() for interval_s in fields.values())
        interval_s = min([SLOWEST_S, *planned])
        next_at = (time.monotonic() // interval_s + 1) * interval_s
        # One that has stalled stays due, so that a poll reports it.
        self._due_at = min(self._due_at, next_at) if self.is_reading else next_at
        self._thread.start(partial(self.scan, self._intervals))

    def _finish_scan(self, scan: T) -> None:
        node = self._engine.node
        found = node.registry.found
        definitions = node.definitions
        self.on_scan(scan)
        if node.registry.found is found and node.definitions is definitions:
            self._engine.wake_waiters()  # New values alone can wait for the next round.
        else:
            self._engine.step()


class PolledCollector(ScheduledCollector[Scan]):
    """A subclass has a `name`, `find` and `read`. Those two run on the collector's own thread, and may block."""

    @abstractmethod
    def find(self) -> Iterable[Found]:
        """All that is there now."""

    @abstractmethod
    def read(self, entity: Entity, field: Field) -> Value:
        """An OSError or a ValueError becomes the reason why there is no value."""

    def scan(self, intervals: Intervals) -> Scan:
        found = list(self.find())
        wanted = {}
        for entity in (each.entity for each in found):
            fields = fields_of_kind(entity.kind)
            if entity in intervals:  # A new one has no plan yet, and must not be judged without values.
                fields = [field for field in fields if field.id in intervals[entity] or field.keeps_best]
            wanted[entity] = fields
        values = self.read_all(wanted)
        return Scan(found, time.monotonic(), values)

    def read_all(self, wanted: Mapping[Entity, list[Field]]) -> dict[Entity, dict[int, Value]]:
        """One after the other. A collector whose devices may block singly can do better."""
        return {entity: self.read_fields(entity, fields) for entity, fields in wanted.items()}

    def read_fields(self, entity: Entity, fields: list[Field]) -> dict[int, Value]:
        return {field.id: self._read_value(entity, field) for field in fields}

    def _read_value(self, entity: Entity, field: Field) -> Value:
        try:
            return field.convert(self.read(entity, field))
        except FileNotFoundError:
            return Missing.NOT_SUPPORTED
        except PermissionError:
            return Missing.NO_PERMISSION
        except (OSError, ValueError):
            return Missing.FAILED

    def on_scan(self, scan: Scan) -> None:
        self._engine.node.on_scan(self.name, scan.found, scan.time, scan.values)
