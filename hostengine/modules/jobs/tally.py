"""Adds up one GPU's samples, once for all the jobs that have reached the same point on it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hostengine.core.fields import Missing
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.modules.jobs.figures import COUNTERS
from hostengine.modules.jobs.stored import CounterStats, Gap, GaugeStats, GpuStats, ProcessStats

MAX_GAPS = 32
PROCESS_LIMIT = 64

Samples = list[tuple[int, float, Any]]  # Each field, with the time and the value of its newest sample.


class LastSample(NamedTuple):
    time: float
    number: float


class NewGap(NamedTuple):
    start: float | None  # None stands for when each job last saw the GPU.
    end: float
    reason: str


@dataclass
class Pending:
    """What the jobs' own statistics do not have yet. Times are monotonic."""

    seen_until: float | None = None
    gauges: dict[int, GaugeStats] = field(default_factory=dict)
    counters: dict[int, CounterStats] = field(default_factory=dict)
    missing: dict[int, str] = field(default_factory=dict)
    processes: dict[int, ProcessStats] = field(default_factory=dict)
    has_seen_processes: bool = False
    gaps: list[NewGap] = field(default_factory=list)
    health: dict[str, str] | None = None


class Tally:
    def __init__(self, gap_s: float, since: float) -> None:
        """It takes no sample from before `since`, which would count what happened before the job."""
        self.pending = Pending()
        self.interruption: str | None = None  # Why the GPU is not being seen.
        self.since = since
        self._gap_s = gap_s
        self._seen_at = since
        self._last: dict[int, LastSample] = {}

    @property
    def position(self) -> Hashable:
        """Two tallies of a GPU that agree in this will add up the same from now on."""
        return self._gap_s, self._seen_at, self.interruption, frozenset(self._last.items())

    def first_seen_at(self, at: float) -> None:
        self._seen_at = at

    def interrupt(self, reason: str, now: float) -> None:
        """What the counters do from here until the GPU is seen again may not be a job's doing."""
        if self.interruption == reason:
            return
        if self.interruption:
            self._see(now, self.interruption)
        self.interruption = reason
        self._last.clear()

    def gap_reason(self, now: float) -> str | None:
        return self.interruption or ("no_samples" if now - self._seen_at > self._gap_s else None)

    def take(self, samples: Samples, health: dict[str, str] | None) -> None:
        newest = 0.0
        for field_id, at, value in samples:
            last = self._last.get(field_id)
            if isinstance(value, Missing):
                self.pending.missing[field_id] = value
            elif at >= self.since and (last is None or at > last.time):
                self._take_sample(field_id, at, value)
                newest = max(newest, at)
        if newest:
            self._see(newest, self.gap_reason(newest))
            self.interruption = None
            self._seen_at = newest
        self.pending.health = _worst(self.pending.health, health)

    def add_to(self, stats: GpuStats, clock_offset: float, own_pid: int | None) -> None:
        """A process's record always has room for that process."""
        new = self.pending
        for field_id, gauge in new.gauges.items():
            stats.gauges[field_id] = _joined(stats.gauges.get(field_id), gauge)
        for field_id, counter in new.counters.items():
            stats.counters[field_id] = _sum(stats.counters.get(field_id), counter)
        for pid, process in new.processes.items():
            if pid in stats.processes or len(stats.processes) < PROCESS_LIMIT or pid == own_pid:
                stats.processes[pid] = _joined_process(stats.processes.get(pid), process, clock_offset)
            else:
                stats.has_more_processes = True
        for start, end, reason in new.gaps:
            add_gap(stats, stats.seen_until if start is None else start + clock_offset, end + clock_offset, reason)
        if new.seen_until is not None:
            stats.seen_until = new.seen_until + clock_offset
        stats.missing.update(new.missing)
        stats.has_seen_processes |= new.has_seen_processes
        stats.health = _worst(stats.health, new.health)

    def _see(self, at: float, gap_reason: str | None) -> None:
        if gap_reason:
            self.pending.gaps.append(NewGap(self.pending.seen_until, at, gap_reason))
        self.pending.seen_until = at

    def _take_sample(self, field_id: int, at: float, value: Any) -> None:
        new = self.pending
        last = self._last.get(field_id)
        seconds = at - last.time if last else 0
        weight_s = seconds if seconds <= self._gap_s else 0  # A gauge's value does not stand for a gap.
        number = value if isinstance(value, int | float) else 0
        self._last[field_id] = LastSample(at, number)
        if field_id == PROCESSES.id:
            self._take_processes(value, at, weight_s)
        elif field_id not in COUNTERS:
            new.gauges[field_id] = _joined(new.gauges.get(field_id), _gauge(number, weight_s))
        elif last:
            rise = number - last.number if number >= last.number else number  # A counter that falls was reset.
            new.counters[field_id] = _sum(new.counters.get(field_id), CounterStats(rise, seconds))

    def _take_processes(self, found: tuple[NvmlProcess, ...], at: float, weight_s: float) -> None:
        new = self.pending
        new.has_seen_processes = True
        for pid, memory, sm_percent, memory_percent, *_ in found:
            sm = None if sm_percent is None else _gauge(sm_percent, weight_s)
            memory_use = None if memory_percent is None else _gauge(memory_percent, weight_s)
            seen = ProcessStats(at, at, memory, sm, memory_use)
            new.processes[pid] = _joined_process(new.processes.get(pid), seen, clock_offset=0)


def add_gap(stats: GpuStats, start: float, end: float, reason: str) -> None:
    if end > start:
        stats.gap_s += end - start
        stats.gaps = [*stats.gaps, Gap(start, end, reason)][:MAX_GAPS]


def _gauge(value: float, seconds: float) -> GaugeStats:
    return GaugeStats(value, value, value * seconds, seconds)


def _joined(old: GaugeStats | None, new: GaugeStats) -> GaugeStats:
    if old is None:
        return new
    return GaugeStats(min(old.low, new.low), max(old.high, new.high), old.area + new.area, old.seconds + new.seconds)


def _sum(old: CounterStats | None, new: CounterStats) -> CounterStats:
    return CounterStats(old.total + new.total, old.seconds + new.seconds) if old else new


def _joined_process(old: ProcessStats | None, new: ProcessStats, clock_offset: float) -> ProcessStats:
    old = old or ProcessStats(new.first_seen + clock_offset, 0)
    sizes = [size for size in (old.max_memory_bytes, new.max_memory_bytes) if size is not None]
    return ProcessStats(
        old.first_seen,
        new.last_seen + clock_offset,
        max(sizes, default=None),
        _joined(old.sm_percent, new.sm_percent) if new.sm_percent else old.sm_percent,
        _joined(old.memory_percent, new.memory_percent) if new.memory_percent else old.memory_percent,
    )


def _worst(earlier: dict[str, str] | None, later: dict[str, str] | None) -> dict[str, str] | None:
    if later is None:
        return earlier
    earlier = earlier or {}
    return earlier | later | {system: worst for system, worst in earlier.items() if worst == "failure"}
