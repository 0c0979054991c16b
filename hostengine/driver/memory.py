"""Sources in the field table that concern a GPU's memory."""

import re
from ctypes import Structure, byref
from typing import Any, NamedTuple

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver import host
from hostengine.driver.direct import call_directly, find_function
from hostengine.driver.integrated import is_integrated


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: Value
    used: Value
    reserved: Value = Missing.NOT_SUPPORTED

    @property
    def used_ratio(self) -> Value:
        if isinstance(self.used, str):
            return self.used
        usable = self.total - (0 if isinstance(self.reserved, str) else self.reserved)
        return self.used / usable if usable > 0 else Missing.OUT_OF_RANGE


class _MemoryInfo(Structure):
    _fields_ = pynvml.c_nvmlMemory_v2_t._fields_  # pynvml's class runs Python code for each attribute.


class FrameBuffer:
    def __init__(self) -> None:
        self._function = find_function("nvmlDeviceGetMemoryInfo_v2")
        self._info = _MemoryInfo()
        self._output = byref(self._info)

    def read(self, handle: Any) -> Memory | Missing:
        try:
            memory = self._own(handle)
        except pynvml.NVMLError_NotSupported:
            return _of_host() if is_integrated(handle) else Missing.NOT_SUPPORTED
        return _of_host() if not memory.total and is_integrated(handle) else memory

    def _own(self, handle: Any) -> Memory:
        info = self._info
        info.version = pynvml.nvmlMemory_v2
        status = self._function(handle, self._output)
        if not status:
            return _within(info.total, info.free, info.used, info.reserved)
        if status not in (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED):
            raise pynvml.NVMLError(status)
        older = pynvml.nvmlDeviceGetMemoryInfo(handle)  # All that driver 470 has.
        return _within(older.total, older.free, older.used)


def bar1(handle: Any) -> Memory:
    found = pynvml.nvmlDeviceGetBAR1MemoryInfo(handle)
    return _within(found.bar1Total, found.bar1Free, found.bar1Used)


def unrepairable(handle: Any) -> Value:
    """nvml.h's struct is the flag alone. pynvml's starts with a version, which the flag then overwrites."""
    status = pynvml.c_nvmlUnrepairableMemory_v1_t()
    call_directly("nvmlDeviceGetUnrepairableMemoryFlag_v1", handle, byref(status))
    return int(status.unrepairableMemory if status.version == pynvml.nvmlUnrepairableMemory_v1 else status.version)


def _within(total: int, *parts: int) -> Memory:
    if max(parts) <= total:
        return Memory(total, *parts)
    return Memory(total, *[part if part <= total else Missing.OUT_OF_RANGE for part in parts])


def _of_host() -> Memory | Missing:
    kib = dict(re.findall(r"^(MemTotal|MemAvailable): +([0-9]+) kB", host.text("proc/meminfo") or "", re.MULTILINE))
    if len(kib) < 2:
        return Missing.FAILED
    total = 1024 * int(kib["MemTotal"])
    free = 1024 * int(kib["MemAvailable"])  # Not MemFree: the kernel frees its page cache for the GPU too.
    return Memory(total, free, total - free)
