"""What differs between releases of the driver."""

import re
from collections.abc import Callable
from typing import Any

import pynvml

from hostengine.core.field_table import Missing

# Two runs of field ids, as today's nvml.h has them. Driver 570 has only the first. From 575 the second stands before
# it, and from 580.82 after it.
_POWER_SMOOTHING = range(251, 269)
_SLOWDOWN_AND_BALANCING = range(269, 274)


def driver_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", pynvml.nvmlSystemGetDriverVersion())))


def field_id(current: int) -> int | Missing:
    """The id that this driver has for a field, given its id in today's nvml.h."""
    if current not in _POWER_SMOOTHING and current not in _SLOWDOWN_AND_BALANCING:
        return current
    version = driver_version()
    if version >= (580, 82):
        return current
    if version >= (575,):
        if current in _POWER_SMOOTHING:
            return current + len(_SLOWDOWN_AND_BALANCING)
        return current - len(_POWER_SMOOTHING)
    return current if version >= (570,) and current in _POWER_SMOOTHING else Missing.NOT_SUPPORTED


def newer_or_older(newer: Callable[[Any], Any], older: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return newer(handle)
    except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NotSupported, pynvml.NVMLError_ArgumentVersionMismatch):
        return older(handle)
