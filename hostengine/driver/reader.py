"""Reads a set of fields with as few NVML calls as their sources allow."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import pynvml

from hostengine.core.fields import Field, Kind, Missing, Value
from hostengine.driver import derived
from hostengine.driver.batch import read_batch
from hostengine.driver.device import Device
from hostengine.driver.gpm import GpmWindow

_CALL = re.compile(r"(?P<call>\w+\([\w ]*\))(?:\.(?P<attribute>\w+)|\[(?P<item>\d)\])?")

Pick = Callable[[Any], Any]


class Reader:
    def __init__(self, device: Device) -> None:
        self.fields: list[Field] = []
        self.is_warming = False  # The last read was the first for some field that needs two.
        self.has_read_all = False
        self._device = device
        self._calls: list[tuple[Callable[[], Any], list[tuple[Field, Pick]]]] = []
        self._batch: dict[Field, int] = {}
        self._gpm: dict[Field, int] = {}
        self._window = GpmWindow(device)
        self._totals: dict[int, tuple[float, float]] = {}  # The time and total of each rate's last reading.

    def select(self, fields: list[Field]) -> None:
        self.fields = fields
        self._batch = {f: getattr(pynvml, f.source) for f in fields if f.source.startswith("NVML_FI_")}
        self._gpm = {f: getattr(pynvml, f.source) for f in fields if f.source.startswith("NVML_GPM_")}
        calls: dict[str, list[tuple[Field, Pick]]] = defaultdict(list)
        for field in fields:
            if match := _CALL.fullmatch(field.source):
                calls[match["call"]].append((field, _picker(match["attribute"], match["item"])))
        self._calls = [(self._bind(call), picks) for call, picks in calls.items()]
        self._totals = {field.id: self._totals[field.id] for field in fields if field.id in self._totals}
        if not self._gpm:
            self._window.close()

    def read(self) -> dict[int, Value]:
        values = {}
        for field, raw in self._raw_values():
            value = self._rate(field, raw) if field.kind is Kind.RATE and not isinstance(raw, str) else raw
            if value is not None:
                values[field.id] = field.convert(value)
        self.is_warming = len(values) < len(self.fields)
        self.has_read_all |= not self.is_warming
        return values

    def _raw_values(self) -> Iterator[tuple[Field, Value]]:
        for call, picks in self._calls:
            answer = self._device.ask(call)
            for field, pick in picks:
                yield field, answer if isinstance(answer, Missing) else pick(answer)
        if self._batch:
            answers = self._device.ask(read_batch, self._device.handle, list(self._batch.values()))
            yield from _paired(self._batch, answers)
        if self._gpm and (answers := self._window.read(list(self._gpm.values()))):
            yield from _paired(self._gpm, answers)

    def _rate(self, field: Field, total: float) -> float | None:
        now, last = time.monotonic(), self._totals.get(field.id)
        self._totals[field.id] = (now, total)
        return (total - last[1]) / (now - last[0]) if last else None

    def _bind(self, call: str) -> Callable[[], Any]:
        name, _, constants = call[:-1].partition("(")
        function = getattr(pynvml if name.startswith("nvml") else derived, name)
        handle = [] if name.startswith("nvmlSystem") else [self._device.handle]
        return partial(function, *handle, *(getattr(pynvml, constant) for constant in constants.split()))


def _picker(attribute: str | None, item: str | None) -> Pick:
    if attribute:
        return attrgetter(attribute)
    return itemgetter(int(item)) if item else lambda answer: answer


def _paired(fields: dict[Field, int], answers: list[Value] | Missing) -> Iterator[tuple[Field, Value]]:
    return zip(fields, [answers] * len(fields) if isinstance(answers, Missing) else answers, strict=True)
