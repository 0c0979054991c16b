"""Which of a GPU's fields are read when, and which need not be read again."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from math import ceil, inf

from hostengine.core.field_table import Field, Kind, Missing, Value, row_of
from hostengine.core.messages import HEARTBEAT_S, Readings
from hostengine.core.records import LAYOUT, GpuSlice, Layout
from hostengine.driver.bounds import Bounds
from hostengine.driver.device import Device, GpuLost
from hostengine.driver.reader import SECOND_READING_S, Reader

ASK_AGAIN_S = 60  # What a GPU supports changes with its modes.
SLOW_S = 3600

RoundKey = tuple[float, GpuSlice | None]  # An interval, and the MIG instance or else the whole GPU.


class Round:
    """The fields of a GPU, or of one of its MIG instances, that share an interval."""

    def __init__(self, reader: Reader, interval: float, instance: GpuSlice | None) -> None:
        self.reader = reader
        self.interval = interval
        self.instance = instance
        self.due = 0.0


class Rounds:
    """One thread at a time may use it, but any may set `intervals` and then `is_outdated`."""

    def __init__(self, device: Device, bounds: Bounds, intervals: Mapping[int, float], delay_s: float) -> None:
        self.intervals = intervals
        self.is_outdated = True  # The readers no longer fit the orders or the GPU.
        self.due = inf  # When the next round is.
        self.ask_again_at = ceil(time.monotonic() + ASK_AGAIN_S) + delay_s  # In time for a heartbeat.
        self.can_wait = False  # Every interval is long enough for the readings to wait for the heartbeat.
        self.has_whole_seconds = False  # Every interval is a whole number of seconds.
        self.constants: dict[int, Value] = {}  # Static and slow values.
        self._device = device
        self._bounds = bounds
        self._delay_s = delay_s
        self._layout = Layout()
        self._rounds: dict[RoundKey, Round] = {}
        self._refusals: dict[int, Value] = {}  # The fields that are refused. They are in no round.
        self._refused_reader = Reader(device, bounds=bounds)
        self._slow_again_at = time.monotonic() + SLOW_S
        self._failing: set[int] = set()

    def read(self, with_slow: bool = True) -> Readings:
        """Does all that is due."""
        is_asking_again = time.monotonic() >= self.ask_again_at
        if is_asking_again:
            self._ask_again()
        if self.is_outdated:
            self._rebuild(with_slow)
        elif not is_asking_again:
            return self.read_due({})
        # The engine drops the known values of a field that it stops ordering, so they are sent again.
        known = self.constants | self._refusals
        return self.read_due({field_id: value for field_id, value in known.items() if field_id in self.intervals})

    def read_due(self, values: dict[int, Value]) -> Readings:
        """Adds the values of the rounds that are due, and does nothing else."""
        start = time.monotonic()
        first_due = min(start, self.due)
        instances: dict[str, dict[int, Value]] = {}
        is_warm = True
        due = inf
        for each in self._rounds.values():
            if each.due <= start:
                if each.instance:
                    with suppress(GpuLost):  # The instance may be gone. If the GPU is, its own readers say so.
                        instances.setdefault(each.instance.key, {}).update(each.reader.read())
                else:
                    values |= self._read_own(each.reader)
                self._schedule(each, start)
            if each.due < due:
                due = each.due
            if not (each.reader.has_read_all or each.instance):
                is_warm = False
        self.due = due
        if self._failing and self._is_every_field_failing():
            raise GpuLost("every NVML call on it fails")
        if LAYOUT.id in values:
            self._follow_layout(values[LAYOUT.id])
        return Readings(self._device.bus_id, start, time.monotonic() - first_due, values, is_warm, instances)

    def settle(self, values: Mapping[int, Value]) -> set[int]:
        """Remembers the values that need not be read again, and returns their fields."""
        settled = set()
        for field_id, value in values.items():
            has_failed = value is Missing.FAILED or value is Missing.TIMED_OUT
            if has_failed and row_of(field_id).kind is not Kind.SLOW:
                self._failing.add(field_id)
                continue
            self._failing.discard(field_id)
            if has_failed or value is Missing.NOT_SUPPORTED or value is Missing.NO_PERMISSION:
                self._refusals[field_id] = value
                settled.add(field_id)
            elif row_of(field_id).is_lasting and value is not Missing.OUT_OF_RANGE:
                self.constants[field_id] = value
                settled.add(field_id)
        return settled

    def _ask_again(self) -> None:
        """Looks at what seldom changes. The rounds are rebuilt only if something has."""
        now = time.monotonic()
        self.ask_again_at = ceil(now + ASK_AGAIN_S) + self._delay_s
        self._bounds.refresh_ceilings()
        if now >= self._slow_again_at:
            self._slow_again_at = now + SLOW_S
            self.constants = {f: value for f, value in self.constants.items() if row_of(f).kind is not Kind.SLOW}
            self.is_outdated = True
        if any(each.reader.has_other_links() for each in self._rounds.values()):
            self.is_outdated = True
        refused = [row_of(field_id) for field_id in self._refusals if field_id in self.intervals]
        if refused != self._refused_reader.fields:
            self._refused_reader.select(refused)
        answers = self._refused_reader.read()
        self._refusals = {f: reason for f, reason in self._refusals.items() if answers.get(f) is reason}
        if len(self._refusals) < len(refused):
            self.is_outdated = True

    def _rebuild(self, with_slow: bool) -> None:
        self.is_outdated = False
        known = self.constants | self._refusals
        wanted: dict[RoundKey, list[Field]] = defaultdict(list)
        for field_id, interval in self.intervals.items():
            field = row_of(field_id)
            if field.kind is Kind.SLOW and not with_slow:
                self.is_outdated = True
            elif field_id not in known and field.kind is not Kind.EVENT:
                wanted[interval, None].append(field)
            if field.is_per_instance:
                for instance in self._layout.slices:
                    wanted[interval, instance].append(field)
        for key in self._rounds.keys() - wanted.keys():
            self._rounds.pop(key).reader.select([])
        self._refused_reader.select([])
        self.due = time.monotonic()
        for key, fields in wanted.items():
            if key not in self._rounds:
                self._rounds[key] = Round(Reader(self._device, instance=key[1], bounds=self._bounds), *key)
            self._rounds[key].reader.select(fields)
            self._rounds[key].due = self.due
        self.can_wait = all(interval >= HEARTBEAT_S for interval, _ in wanted)
        self.has_whole_seconds = all(interval % 1 == 0 for interval, _ in wanted)

    def _read_own(self, reader: Reader) -> dict[int, Value]:
        values = reader.read()
        is_routine = not self._failing and not reader.has_lasting and Missing not in map(type, values.values())
        if not is_routine and (settled := self.settle(values)):
            reader.select([field for field in reader.fields if field.id not in settled])
        return values

    def _schedule(self, done: Round, start: float) -> None:
        # Intervals share one grid, so their reads fall together, and a late pass is never made up for.
        done.due = (start // done.interval + 1) * done.interval
        if not self.has_whole_seconds:
            done.due += self._delay_s % (done.interval / 2)
        if done.reader.is_warming:
            done.due = min(done.due, time.monotonic() + SECOND_READING_S)

    def _is_every_field_failing(self) -> bool:
        readers = (each.reader for each in self._rounds.values() if not each.instance)
        return all(field.id in self._failing for reader in readers for field in reader.fields)

    def _follow_layout(self, layout: object) -> None:
        if isinstance(layout, Layout) and layout != self._layout:
            self._layout = layout
            self._refusals = {}
            self.is_outdated = True
