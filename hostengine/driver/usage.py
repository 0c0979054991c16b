"""The processes on a GPU. They are polled, since NVML's accounting needs root and changes the GPU's settings."""

import struct
import time
from ctypes import byref, c_uint
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.core.records import NvmlProcess
from hostengine.driver.device import attempt
from hostengine.driver.direct import find_function
from hostengine.driver.memory import FrameBuffer
from hostengine.driver.mig import NO_INSTANCE
from hostengine.driver.versions import driver_version, newer_or_older

WINDOW_S = 2
FIRST_ROOM = 8  # Processes.
MAX_TRIES = 3  # More may start between a call that asks for more room and the next.

_ENTRY = struct.Struct("=I4xQI4x")  # An nvmlProcessInfo_t: its pid, bytes of memory and GPU instance.
_UNKNOWN_BYTES = 2**64 - 1

Listed = tuple[int, int, int]


class Listing:
    """One of NVML's lists of processes.

    Each call holds the driver's lock for milliseconds. pynvml makes two, the first to learn the size. This keeps a
    buffer that was large enough the last time, and so needs one.
    """

    def __init__(self, name: str) -> None:
        self._function = find_function(name)
        self._entries = (pynvml.c_nvmlProcessInfo_v2_t * FIRST_ROOM)()

    def read(self, handle: Any) -> list[Listed]:
        for _ in range(MAX_TRIES):
            count = c_uint(len(self._entries))
            status = self._function(handle, byref(count), self._entries)
            if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
            self._entries = (pynvml.c_nvmlProcessInfo_v2_t * (2 * max(count.value, len(self._entries))))()
        if status:
            raise pynvml.NVMLError(status)
        return list(_ENTRY.iter_unpack(memoryview(self._entries)[: count.value])) if count.value else []


class Processes:
    def __init__(self) -> None:
        self._listings = {
            (kind, version): Listing(f"nvmlDeviceGet{kind}RunningProcesses_v{version}")
            for kind in ("Compute", "Graphics")
            for version in (2, 3)
        }
        self._memory = FrameBuffer()
        self._driver: tuple[int, ...] = ()

    def read(self, handle: Any) -> tuple[NvmlProcess, ...]:
        running = self._running("Compute", handle)
        graphics = attempt(self._running, "Graphics", handle)
        if isinstance(graphics, Missing):
            graphics = []
        if not running and not graphics:
            return ()
        computing = {pid for pid, _, _ in running}
        loads = attempt(_loads, handle)
        memory = attempt(self._memory.read, handle)
        most_bytes = _UNKNOWN_BYTES - 1 if isinstance(memory, Missing) else memory.total
        found = {}
        for pid, used, instance in running + graphics:
            # A process that has no load on record is idle.
            sm_percent, memory_percent = (None, None) if isinstance(loads, Missing) else loads.get(pid, (0, 0))
            found[pid] = NvmlProcess(
                pid,
                used if used <= most_bytes else None,
                sm_percent,
                memory_percent,
                None if instance == NO_INSTANCE else instance,
                is_graphics_only=pid not in computing,
            )
        return tuple(found.values())

    def _running(self, kind: str, handle: Any) -> list[Listed]:
        self._driver = self._driver or driver_version()
        older = self._listings[kind, 2].read
        if (535,) <= self._driver < (535, 104):  # In these drivers, _v3 has longer entries than in any other.
            return older(handle)
        listed: list[Listed] = newer_or_older(self._listings[kind, 3].read, older, handle)
        return listed


def _loads(handle: Any) -> dict[int, tuple[int, int] | tuple[None, None]]:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - WINDOW_S) * 1e6))
    except pynvml.NVMLError_NotFound:
        return {}
    loads: dict[int, tuple[int, int] | tuple[None, None]] = {}
    for sample in sorted(samples, key=lambda sample: sample.timeStamp):  # The newest of each process stays.
        is_valid = max(sample.smUtil, sample.memUtil) <= 100
        loads[sample.pid] = (sample.smUtil, sample.memUtil) if is_valid else (None, None)
    return loads
