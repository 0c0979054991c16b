"""Stands where pynvml keeps libnvidia-ml: it takes ctypes arguments, fills in the outputs and returns a status.

It has the habits that make hotplug hard. Init takes a snapshot of the GPUs and holds them all until the process
ends, the library must match the module, and a sick GPU fails, blocks or crashes its caller.
"""

import ctypes
import fcntl
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pynvml as nvml

from hostengine.sim.answers import GETTERS, GPM_PEAKS, Answer, batch_values
from hostengine.sim.sensors import Sensors
from hostengine.sim.world import CONTROL_NODE, WORLD, World

POLL_S = 0.1
_REFERENCE = type(ctypes.byref(ctypes.c_int()))


class Library:
    """pynvml finds each public method by its name. One that is absent is a symbol that this driver lacks."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._stamp: object = None
        self._cached = World.load(root)
        self._version = self._cached.library  # A process keeps the library that it loaded.
        self._uuids: list[str] = []  # The snapshot, in index order.
        self._objects: list[dict[str, Any]] = []  # Event sets and GPM samples.
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., int]:
        if getter := GETTERS.get(name.removeprefix("nvmlDeviceGet")):
            return partial(self._get, getter)
        raise AttributeError(name)

    def nvmlInitWithFlags(self, flags: int) -> int:
        if not self._version:
            return _fail("LIBRARY_NOT_FOUND")
        start = time.monotonic()
        while (duration := self._world().init_s) is None or time.monotonic() - start < duration:
            time.sleep(POLL_S)
        world = self._world()
        if not world.module:
            return _fail("DRIVER_NOT_LOADED")
        if world.module != self._version:
            return _fail("LIB_RM_VERSION_MISMATCH")
        grabs_leaving = int(self._version.partition(".")[0]) <= 570
        cards = [card for card in world.cards if card.minor is not None and (grabs_leaving or not card.leaving)]
        for node in (CONTROL_NODE, *(card.node for card in cards)):
            fcntl.flock(os.open(self._root / node, os.O_RDONLY), fcntl.LOCK_SH)
        self._uuids = [card.uuid for card in cards]
        return 0 if cards or flags & nvml.NVML_INIT_FLAG_NO_GPUS else _fail("DRIVER_NOT_LOADED")

    def nvmlSystemGetDriverVersion(self, text: Any, size: Any) -> int:
        return _fill([text], self._version)

    def nvmlSystemGetNVMLVersion(self, text: Any, size: Any) -> int:
        return _fill([text], f"13.{self._version}")

    def nvmlSystemGetCudaDriverVersion_v2(self, version: Any) -> int:
        return _fill([version], 13000)

    def nvmlDeviceGetHandleByPciBusId_v2(self, bus_id: Any, handle: Any) -> int:
        for card in self._world().cards:
            if card.uuid in self._uuids and bus_id.value.decode().lower().endswith(card.address):
                _point(handle, self._uuids.index(card.uuid))
                return 0 if self._enter(handle._obj) else _fail("GPU_IS_LOST")
        return _fail("NOT_FOUND")

    def nvmlDeviceGetIndex(self, handle: Any, index: Any) -> int:
        return self._get(lambda sensors: _number(handle), handle, index)

    def nvmlDeviceGetSupportedMemoryClocks(self, handle: Any, count: Any, clocks: Any) -> int:
        sensors = self._enter(handle)
        return _fill_list(count, clocks, [sensors.model.memory_mhz]) if sensors else _fail("GPU_IS_LOST")

    def nvmlDeviceGetSupportedGraphicsClocks(self, handle: Any, memory_mhz: Any, count: Any, clocks: Any) -> int:
        sensors = self._enter(handle)
        return _fill_list(count, clocks, [*range(sensors.model.sm_mhz, 344, -165)]) if sensors else _fail("GPU_IS_LOST")

    def nvmlDeviceGetFieldValues(self, handle: Any, count: Any, entries: Any) -> int:
        if not (sensors := self._enter(handle)):
            return _fail("GPU_IS_LOST")
        values = batch_values(sensors)
        for entry in entries._obj:
            entry.timestamp = time.time_ns() // 1000
            entry.valueType = nvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
            entry.nvmlReturn = 0 if entry.fieldId in values else _fail("NOT_SUPPORTED")
            entry.value.ullVal = values.get(entry.fieldId, 12345)  # A failed entry holds junk.
        return 0

    def nvmlEventSetCreate(self, events: Any) -> int:
        return self._allocate(events, uuids=[], seen=self._world().xids_raised)

    def nvmlDeviceRegisterEvents(self, handle: Any, kinds: Any, events: Any) -> int:
        if not (sensors := self._enter(handle)):
            return _fail("GPU_IS_LOST")
        self._objects[_number(events)]["uuids"].append(sensors.card.uuid)
        return 0

    def nvmlEventSetWait_v2(self, events: Any, event: Any, timeout_ms: Any) -> int:
        state, deadline = self._objects[_number(events)], time.monotonic() + timeout_ms.value / 1000
        while time.monotonic() < deadline:
            for number, uuid, code in self._world().xids:
                if number > state["seen"] and uuid in state["uuids"]:
                    state["seen"] = number
                    return _fill([event], {"eventType": nvml.nvmlEventTypeXidCriticalError, "eventData": code})
            time.sleep(POLL_S)
        return _fail("TIMEOUT")

    def nvmlGpmQueryDeviceSupport(self, handle: Any, support: Any) -> int:
        return self._get(lambda sensors: {"isSupportedDevice": sensors.has("gpm")}, handle, support)

    def nvmlGpmSampleAlloc(self, sample: Any) -> int:
        return self._allocate(sample)

    def nvmlGpmSampleFree(self, sample: Any) -> int:
        self._objects[_number(sample)].clear()
        return 0

    def nvmlGpmSampleGet(self, handle: Any, sample: Any) -> int:
        if not (sensors := self._enter(handle)):
            return _fail("GPU_IS_LOST")
        self._objects[_number(sample)].update(time=sensors.uptime_s, busy=sensors.busy_s)
        return 0 if sensors.has("gpm") else _fail("NOT_SUPPORTED")

    def nvmlGpmMetricsGet(self, reference: Any) -> int:
        request = reference._obj
        older, newer = self._objects[_number(request.sample1)], self._objects[_number(request.sample2)]
        if (seconds := newer["time"] - older["time"]) <= 0.1:
            return _fail("NO_DATA")
        for metric in request.metrics[: request.numMetrics]:
            metric.nvmlReturn = 0 if metric.metricId in GPM_PEAKS else _fail("NOT_SUPPORTED")
            metric.value = GPM_PEAKS.get(metric.metricId, 0) * (newer["busy"] - older["busy"]) / seconds
        return 0

    def _get(self, getter: Callable[..., Answer], handle: Any, *arguments: Any) -> int:
        if not (sensors := self._enter(handle)):
            return _fail("GPU_IS_LOST")
        outputs = [a for a in arguments if isinstance(a, _REFERENCE | ctypes.Array)]
        inputs = [getattr(a, "value", a) for a in arguments if not isinstance(a, _REFERENCE | ctypes.Array)]
        return _fill(outputs, getter(sensors, *inputs))

    def _enter(self, handle: Any) -> Sensors | None:
        """Suffer the card's fault, if it has one. None means that it is lost."""
        while True:
            world = self._world()
            card = next((card for card in world.cards if card.uuid == self._uuids[_number(handle)]), None)
            if not card or card.minor is None or card.fault == "lost":
                return None
            if card.fault == "crash":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.raise_signal(signal.SIGSEGV)
            if card.fault != "hang":
                return Sensors(card, world.loaded_at)
            time.sleep(POLL_S)

    def _allocate(self, handle: Any, **state: Any) -> int:
        with self._lock:
            _point(handle, len(self._objects))
            self._objects.append(state)
        return 0

    def _world(self) -> World:
        with self._lock:
            status = os.stat(f"{self._root}/{WORLD}")
            if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
                self._stamp, self._cached = stamp, World.load(self._root)
            return self._cached


def _fail(name: str) -> int:
    code: int = getattr(nvml, f"NVML_ERROR_{name}")
    return code


def _point(reference: Any, number: int) -> None:
    """A handle is an opaque pointer. Here it is a number, plus one so that it is never null."""
    ctypes.c_void_p.from_buffer(reference._obj).value = number + 1


def _number(handle: Any) -> int:
    return (ctypes.c_void_p.from_buffer(handle).value or 0) - 1


def _fill(outputs: list[Any], answer: Answer) -> int:
    if answer is None:
        return _fail("NOT_SUPPORTED")
    for output, value in zip(outputs, answer if isinstance(answer, tuple) else [answer], strict=True):
        target = getattr(output, "_obj", output)
        if isinstance(value, dict):
            for name, member in value.items():
                setattr(target, name, member)
        else:
            target.value = value.encode() if isinstance(value, str) else value
    return 0


def _fill_list(count: Any, array: Any, values: list[int]) -> int:
    count._obj.value = len(values)
    if array is None:
        return _fail("INSUFFICIENT_SIZE")
    array[:] = values
    return 0
