"""One thread for each GPU, so that a call which never returns costs that GPU alone."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from hostengine.core.fields import FIELDS, XID, Field, Kind, Missing, Value
from hostengine.core.messages import Identified, Lost, Message, Readings
from hostengine.driver.device import Device, GpuLost
from hostengine.driver.reader import Reader
from hostengine.driver.xids import listen_for_xids

SECOND_READING_S = 0.15  # A rate has no value before it, however long its interval is.
ASK_AGAIN_S = 60  # What a GPU supports changes with its modes, such as MIG.

Turn = Callable[[str], AbstractContextManager[object]]


class Sampler(threading.Thread):
    def __init__(
        self, bus_id: str, intervals: Mapping[int, float], send: Callable[[Message], None], turn: Turn
    ) -> None:
        super().__init__(name=bus_id, daemon=True)
        self.device = Device(bus_id)
        self._send, self._turn = send, turn
        self._intervals = intervals
        self._reordered = threading.Event()
        self._readers: dict[float, Reader] = {}  # By interval, as are the times that they are due.
        self._due: dict[float, float] = {}
        self._constants: dict[int, Value] = {}  # Static values.
        self._refusals: dict[int, Value] = {}  # What the GPU will not tell.
        self._ask_again_at = time.monotonic() + ASK_AGAIN_S
        self._failing: set[int] = set()

    def order(self, intervals: Mapping[int, float]) -> None:
        if intervals != self._intervals:
            self._intervals = intervals
            self._reordered.set()

    def run(self) -> None:
        try:
            with self._turn(self.device.bus_id):
                self._send(Identified(self.device.bus_id, self.device.open()))
                if reason := listen_for_xids(self.device, self._send):
                    self._constants[XID.id] = reason
                self._sample(self._start_over())
            while True:
                self._reordered.wait(min(self._due.values(), default=self._ask_again_at) - time.monotonic())
                if time.monotonic() >= self._ask_again_at:
                    self._refusals, self._ask_again_at = {}, time.monotonic() + ASK_AGAIN_S
                    self._reordered.set()
                with self._turn(self.device.bus_id):
                    self._sample(self._start_over() if self._reordered.is_set() else {})
        except GpuLost as error:
            self._send(Lost(self.device.bus_id, str(error)))

    def _start_over(self) -> dict[int, Value]:
        """Follow new orders. All is sent afresh, because the engine drops the values of what it stops ordering."""
        self._reordered.clear()
        intervals, known = self._intervals, self._constants | self._refusals
        wanted: dict[float, list[Field]] = defaultdict(list)
        for field_id, interval in intervals.items():
            if field_id not in known and FIELDS[field_id].kind is not Kind.EVENT:
                wanted[interval].append(FIELDS[field_id])
        for interval in self._readers.keys() - wanted.keys():
            self._readers.pop(interval).select([])
        for interval, fields in wanted.items():
            self._readers.setdefault(interval, Reader(self.device)).select(fields)
        self._due = dict.fromkeys(self._readers, time.monotonic())
        return {field_id: value for field_id, value in known.items() if field_id in intervals}

    def _sample(self, values: dict[int, Value]) -> None:
        start = time.monotonic()
        first_due = min(self._due.values(), default=start)
        for interval, reader in self._readers.items():
            if self._due[interval] <= start:
                values |= self._read(reader)
                # Intervals share one grid, so their reads fall together, and a late pass is never made up for.
                self._due[interval] = (start // interval + 1) * interval
                if reader.is_warming:
                    self._due[interval] = min(self._due[interval], time.monotonic() + SECOND_READING_S)
        if self._failing and all(f.id in self._failing for reader in self._readers.values() for f in reader.fields):
            raise GpuLost("every NVML call on it fails")
        is_warm = all(reader.has_read_all for reader in self._readers.values())
        self._send(Readings(self.device.bus_id, start, time.monotonic() - first_due, values, is_warm))

    def _read(self, reader: Reader) -> dict[int, Value]:
        values = reader.read()
        settled = set()
        for field_id, value in values.items():
            if value is Missing.FAILED or value is Missing.TIMED_OUT:
                self._failing.add(field_id)
                continue
            self._failing.discard(field_id)
            if value is Missing.NOT_SUPPORTED or value is Missing.NO_PERMISSION:
                self._refusals[field_id] = value
                settled.add(field_id)
            elif FIELDS[field_id].kind is Kind.STATIC and value is not Missing.OUT_OF_RANGE:
                self._constants[field_id] = value
                settled.add(field_id)
        if settled:
            reader.select([field for field in reader.fields if field.id not in settled])
        return values
