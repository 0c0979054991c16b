"""Drops readings, and rises of running totals, that are more than the card can do."""

import time
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Any

from hostengine.core.field_table import Field, Missing, Value
from hostengine.driver.ceilings import CEILINGS
from hostengine.driver.device import Device
from hostengine.driver.integrated import is_integrated

_NEEDING_SLOT = ("slot", "pcie")  # For a GPU with no PCIe slot, NVML makes up a link of one lane.
# How many of a field's unit make one of its ceiling's.
_SCALES = {"mJ": 1e3, "ns": 1e9, "KB/s": 1e-3, "MB/s": 1e-6}
# The units of running totals, and how long the driver may take to bring one up to date.
_LAGS_S = {"mJ": 1, "bytes": 2, "ns": 5}

Convert = Callable[[Value, float], Value]  # Takes what a field's source gave, and when its read began.


class Total:
    """A running total with its impossible steps left out, so that no rate computed from it shows them."""

    def __init__(self, raw: int, lag_s: float, read_at: float) -> None:
        self._raw = raw
        self._served = raw
        self._lag_s = lag_s
        self._unused_s = lag_s  # Time that the rises so far do not account for.
        self._read_at = read_at
        self._rose_at = read_at

    def follow(self, raw: int, most_per_s: float, started: float, now: float) -> Value:
        """NVML gave `raw` at some time between `started` and `now`."""
        available_s = min(self._unused_s, self._lag_s) + now - self._read_at
        most = most_per_s * available_s
        previous = self._raw
        self._raw = raw
        self._read_at = started
        self._unused_s = 0
        rise = raw - previous
        if 0 <= rise <= most:
            self._unused_s = available_s - rise / most_per_s
            served = self._served + rise
        else:
            # An impossible step is believed in two cases: the counter has started again from zero, or it is back
            # near the last good value after a glitch.
            has_restarted = rise < 0 and raw <= most
            is_back = previous != self._served and 0 <= raw - self._served <= most_per_s * (now - self._rose_at)
            if not (has_restarted or is_back):
                return Missing.OUT_OF_RANGE
            served = raw
        if served != self._served:
            self._served = served
            self._rose_at = started
        return served


class Bounds:
    """All readers of a GPU share one, so that they serve the same totals."""

    def __init__(self, device: Device) -> None:
        self.converters: dict[int, Convert] = {}  # By field, until a ceiling changes.
        self._device = device
        self._ceilings: dict[str, float] = {}
        self._asked: set[str] = set()  # Also the ceilings that could not be read.
        self._totals: dict[int, Total] = {}
        self._is_integrated: bool | None = None

    def add_converter(self, field: Field) -> Convert:
        """What `Field.convert` does, and then the check against the field's ceiling."""
        self.converters[field.id] = self._converter(field)
        return self.converters[field.id]

    def refresh_ceilings(self) -> None:
        """Ceilings change with the GPU's modes, and one that could not be read is tried again."""
        before = dict(self._ceilings), self._is_integrated
        for name in self._asked:
            self._read_ceiling(name)
        if not self._asked.isdisjoint(_NEEDING_SLOT):
            self._lacks_slot()
        if (self._ceilings, self._is_integrated) != before:
            self.converters.clear()

    def _converter(self, field: Field) -> Convert:
        if field.ceiling in _NEEDING_SLOT and self._lacks_slot():
            return lambda raw, started: Missing.NOT_SUPPORTED
        if not field.is_numeric:
            return lambda raw, started: raw
        most = self._find_most(field) if field.ceiling else inf
        if field.unit in _LAGS_S and most < inf:
            return self._total_converter(field, most)
        return _number_converter(field, min(field.high, most))

    def _total_converter(self, field: Field, most_per_s: float) -> Convert:
        to_number = _number_converter(field, field.high)

        def convert(raw: Value, started: float) -> Value:
            value = to_number(raw, started)
            if isinstance(value, str):
                return value
            if total := self._totals.get(field.id):
                return total.follow(int(value), most_per_s, started, time.monotonic())
            self._totals[field.id] = Total(int(value), _LAGS_S[field.unit], started)
            return value

        return convert

    def _find_most(self, field: Field) -> float:
        if field.ceiling not in self._asked:
            self._asked.add(field.ceiling)
            self._read_ceiling(field.ceiling)
        return self._ceilings.get(field.ceiling, inf) * _SCALES.get(field.unit, 1)

    def _read_ceiling(self, name: str) -> None:
        found = self._device.ask(CEILINGS[name], self._device.handle)
        if not isinstance(found, Missing) and 0 < found < inf:
            self._ceilings[name] = found

    def _lacks_slot(self) -> bool:
        if self._is_integrated is None:
            found = self._device.ask(is_integrated, self._device.handle)
            self._is_integrated = None if isinstance(found, Missing) else found
        return bool(self._is_integrated)


def _number_converter(field: Field, high: float) -> Convert:
    return _scaler(field.multiplier, field.divisor, field.low, high, int if field.type == "int" else float)


@lru_cache(maxsize=256)  # Many fields, and all GPUs of one model, have the same.
def _scaler(multiplier: int, divisor: int, low: int, high: float, to_type: Callable[[float], float]) -> Convert:
    def convert(raw: Any, started: float) -> Value:
        if type(raw) is Missing:
            return raw
        value = raw * multiplier if divisor == 1 else raw / divisor
        return to_type(value) if low <= value <= high else Missing.OUT_OF_RANGE  # NaN fails this too.

    return convert
