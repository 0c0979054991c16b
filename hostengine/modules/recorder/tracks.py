"""The last minutes of each GPU. They are copied from the cache, so they cost no reading and outlast a detach."""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import inf, isnan, nan

from dcgmi_py import types
from hostengine.core.cache import Series
from hostengine.core.entity import State
from hostengine.core.fields import FIELDS, Missing, find_field, named
from hostengine.core.inventory import Gpu
from hostengine.core.tenant import UNKNOWN, Occupant, Tenant

_OF_DEVICE = (
    "GPU_TEMP",
    "MEMORY_TEMP",
    "POWER_USAGE",
    "GPU_UTIL",
    "MEM_COPY_UTIL",
    "SM_CLOCK",
    "MEM_CLOCK",
    "FB_USED",
    "CLOCK_THROTTLE_REASONS",
    "ECC_SBE_VOL_TOTAL",
    "ECC_DBE_VOL_TOTAL",
    "CORRECTABLE_REMAPPED_ROWS",
    "UNCORRECTABLE_REMAPPED_ROWS",
    "PCIE_REPLAY_COUNTER",
    "PCIE_LINK_WIDTH",
    "NVLINK_BANDWIDTH_TOTAL",
)
_PROFILED = ("PIPE_TENSOR_ACTIVE", "PCIE_TX_BYTES", "PCIE_RX_BYTES")
RECORDED = (*map(named, _OF_DEVICE), *(find_field(f"DCGM_FI_PROF_{name}").id for name in _PROFILED))
MAX_STAYS = 256


class Samples:
    """At most one a second. A gap is one NaN, where it begins."""

    __slots__ = ("read_at", "reasons", "times", "values")

    def __init__(self) -> None:
        self.times = array("d")
        self.values = array("d")
        self.reasons: dict[float, str] = {}  # Of the gaps, by time.
        self.read_at = -inf

    @property
    def is_in_gap(self) -> bool:
        return bool(self.values) and isnan(self.values[-1])

    def add(self, time: float, value: float) -> None:
        times = self.times
        last = times[-1] if times else -inf
        if time - time % 1 <= last and not self.is_in_gap:
            times[-1] = max(time, last)
            self.values[-1] = value
        else:
            times.append(time if time > last else last)
            self.values.append(value)
        self.read_at = time

    def add_gap(self, time: float, reason: str) -> None:
        if self.values and not self.is_in_gap:
            self.times.append(time)
            self.values.append(nan)
            self.reasons[time] = sys.intern(str(reason))

    def since(self, start: float) -> "Samples":
        """A copy."""
        first = bisect_left(self.times, start)
        copy = Samples()
        copy.times, copy.values, copy.read_at = self.times[first:], self.values[first:], self.read_at
        copy.reasons = {time: reason for time, reason in self.reasons.items() if time >= start}
        return copy

    def view(self, field: int, clock_offset: float) -> Iterator[types.RecordedSample]:
        is_whole = FIELDS[field].type == "int"
        for time, value in zip(self.times, self.values, strict=True):
            unix = round(time + clock_offset, 3)
            if isnan(value):
                yield {"time": unix, "value": None, "reason": self.reasons[time]}
            else:
                yield {"time": unix, "value": int(value) if is_whole else value}


@dataclass
class Stay:
    pid: int | None
    tenant: Tenant
    first_seen: float
    last_seen: float


class Track:
    """One card in one slot."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.uuid = gpu.uuid
        self.bus_id = gpu.binding.bus_id
        self.serial: str | None = None
        self.fields: dict[int, Samples] = {}
        self.occupants_from: object = None
        self._present: dict[int | Tenant, Stay] = {}  # By pid, if it has one.
        self._left: list[Stay] = []

    @property
    def stays(self) -> list[Stay]:
        return [*self._left, *self._present.values()]

    def copy_from(self, cached: Mapping[int, Series], state: State, now: float) -> None:
        answers = state is State.OK
        for field in RECORDED:
            series = cached.get(field)
            samples = self.fields.get(field)
            if series and now < series.expires and not isinstance(series.value, str):
                if samples is None:
                    samples = self.fields[field] = Samples()
                if series.time > samples.read_at:
                    samples.add(series.time, series.value)
            elif samples and answers:
                reason = str(series.latest(now) if series else Missing.NO_SAMPLE)
                samples.add_gap(min(now, series.expires) if series else now, reason)
            if samples and not answers:
                samples.add_gap(now, state)
        if answers:
            for stay in self._present.values():
                stay.last_seen = now

    def set_occupants(self, occupants: Iterable[Occupant], now: float) -> None:
        before, self._present = self._present, {}
        for each in occupants:
            pid = each.process.pid if each.process else None
            key = pid or each.tenant
            stay = self._present[key] = before.pop(key, Stay(pid, each.tenant, now, now))
            if each.tenant != UNKNOWN:  # A process that has just ended has no names any more.
                stay.tenant = each.tenant
        self._left = [*self._left, *before.values()][-MAX_STAYS:]

    def add_passing(self, tenants: Iterable[Tenant], now: float) -> None:
        """Those that a fault names, who may have come and gone between two samples."""
        known = {stay.tenant for stay in self.stays}
        self._left = [*self._left, *(Stay(None, each, now, now) for each in tenants if each not in known)][-MAX_STAYS:]

    def drop_before(self, start: float) -> None:
        self.fields = {field: samples.since(start) for field, samples in self.fields.items()}
        self._left = [stay for stay in self._left if stay.last_seen >= start]
