"""Reads a set of fields with as few NVML calls as their sources allow."""

import re
import time
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter, itemgetter
from typing import Any

import pynvml

from hostengine.core.field_table import Field, Kind, Missing, Value, row_of
from hostengine.core.records import GpuSlice
from hostengine.driver.batch_reader import BatchReader
from hostengine.driver.bounds import Bounds
from hostengine.driver.device import Device
from hostengine.driver.gpm import GpmWindow
from hostengine.driver.mig import handle_of
from hostengine.driver.prepared import Call, prepare

SECOND_READING_S = 0.15  # A rate needs two readings. The second comes this soon, however long the interval is.

_CALL = re.compile(r"(?P<call>[\w.]+\([\w ]*\))(?:\.(?P<attribute>\w+)|\[(?P<item>\d)\])?")

Pick = Callable[[Any], Any]


class Reader:
    """All that can be worked out before a read is worked out once, since a read comes every second."""

    def __init__(self, device: Device, instance: GpuSlice | None = None, bounds: Bounds | None = None) -> None:
        self.fields: list[Field] = []
        self.is_warming = False  # The last read was the first for some field that needs two.
        self.has_read_all = False
        self.has_lasting = False  # Some field is static or slow.
        self._device = device
        self._instance = instance
        self._bounds = bounds or Bounds(device)
        self._calls: list[Call] = []
        self._picks: list[tuple[int, int, Pick | None]] = []  # A field, its call's position, and its part of that.
        self._batch = BatchReader(device)
        self._profiled: list[int] = []
        self._metrics: list[int] = []  # NVML's ids of those fields.
        self._window = GpmWindow(device, instance.nvml_id if instance else None)
        self._totals: dict[int, tuple[float, float] | None] = {}  # The time and total of each rate's last reading.

    def select(self, fields: list[Field]) -> None:
        self.fields = fields
        self.has_lasting = any(field.is_lasting for field in fields)
        self._batch.select(fields)
        self._profiled = [field.id for field in fields if field.is_profiling]
        self._metrics = [getattr(pynvml, field.source) for field in fields if field.is_profiling]
        positions: dict[str, int] = {}
        self._picks = []
        for field in sorted(fields, key=lambda field: field.kind is Kind.RATE):  # Last, since they are timed after.
            if match := _CALL.fullmatch(field.source):
                position = positions.setdefault(match["call"], len(positions))
                self._picks.append((field.id, position, _picker(match["attribute"], match["item"])))
        self._calls = list(map(_bind, positions))
        self._totals = {field.id: self._totals.get(field.id) for field in fields if field.kind is Kind.RATE}
        if not self._metrics:
            self._window.close()

    def read(self) -> dict[int, Value]:
        started = time.monotonic()
        values = self._unconverted_values()
        if self._metrics:
            self._add_metrics(values)
        converters = self._bounds.converters
        for field_id, raw in values.items():
            convert = converters.get(field_id) or self._bounds.add_converter(row_of(field_id))
            values[field_id] = convert(raw, started)
        self.is_warming = len(values) < len(self.fields)
        if not self.is_warming:
            self.has_read_all = True
        return values

    def has_other_links(self) -> bool:
        return self._batch.has_other_links()

    def _unconverted_values(self) -> dict[int, Value]:
        device = self._device
        handle = device.ask(handle_of, device.handle, self._instance) if self._instance else device.handle
        answers = [handle] * len(self._calls) if type(handle) is Missing else device.ask_each(self._calls, handle)
        values: dict[int, Value] = {}
        for field_id, position, pick in self._picks:
            answer = answers[position]
            values[field_id] = answer if pick is None or type(answer) is Missing else pick(answer)
        self._work_out_rates(values)  # Before the batch, which may wait for the driver's lock.
        batched = self._batch.read(handle)
        self._work_out_rates(batched)
        return values | batched

    def _add_metrics(self, values: dict[int, Value]) -> None:
        measured = self._window.read(self._metrics)
        if isinstance(measured, Missing):
            values.update(dict.fromkeys(self._profiled, measured))
        elif measured:
            values.update(zip(self._profiled, measured, strict=True))

    def _work_out_rates(self, values: dict[int, Value]) -> None:
        """Puts each rate in the place of its total, which was just read. After the first reading there is none."""
        now = time.monotonic()
        for field_id, last in self._totals.items():
            total = values.get(field_id)
            if total is None or isinstance(total, str):
                continue
            self._totals[field_id] = (now, total)
            if last:
                last_time, last_total = last
                values[field_id] = (total - last_total) / (now - last_time)
            else:
                del values[field_id]


def _bind(call: str) -> Call:
    """For a source of the field table, such as `nvlink.Traffic(3)`."""
    path, _, words = call[:-1].partition("(")
    module, _, name = path.rpartition(".")
    arguments = [int(word) if word.isdigit() else getattr(pynvml, word) for word in words.split()]
    if name.startswith("nvml"):
        return prepare(name, *arguments)
    source = getattr(import_module(f"hostengine.driver.{module or 'derived'}"), name)
    if isinstance(source, type):  # It keeps something from one read to the next.
        read: Call = source(*arguments).read
        return read
    return lambda handle: source(handle, *arguments)


def _picker(attribute: str | None, item: str | None) -> Pick | None:
    if attribute:
        return attrgetter(attribute)
    return itemgetter(int(item)) if item else None
