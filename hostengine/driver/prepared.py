"""Stand-ins for the pynvml wrappers that run every second. They find their function and make their buffers once.

Each gives what its wrapper gives. A function that has none here is called through its wrapper.
"""

from collections.abc import Callable
from ctypes import Structure, byref, c_uint
from typing import Any

import pynvml

from hostengine.driver.direct import find_function

Call = Callable[[Any], Any]  # Takes the handle.


class _Utilization(Structure):
    _fields_ = pynvml.c_nvmlUtilization_t._fields_  # pynvml's class runs Python code for each attribute.


def _number(name: str, *inputs: int) -> Call:
    function = find_function(name)
    number = c_uint()
    arguments = (*inputs, byref(number))

    def call(handle: Any) -> int:
        if status := function(handle, *arguments):
            raise pynvml.NVMLError(status)
        return number.value

    return call


def _two_numbers(name: str) -> Call:
    function = find_function(name)
    first = c_uint()
    second = c_uint()
    outputs = (byref(first), byref(second))

    def call(handle: Any) -> list[int]:
        if status := function(handle, *outputs):
            raise pynvml.NVMLError(status)
        return [first.value, second.value]

    return call


def _utilization(name: str) -> Call:
    function = find_function(name)
    rates = _Utilization()
    output = byref(rates)

    def call(handle: Any) -> _Utilization:
        if status := function(handle, output):
            raise pynvml.NVMLError(status)
        return rates

    return call


STAND_INS: dict[str, Callable[..., Call]] = {
    "nvmlDeviceGetClockInfo": _number,
    "nvmlDeviceGetCurrPcieLinkGeneration": _number,
    "nvmlDeviceGetCurrPcieLinkWidth": _number,
    "nvmlDeviceGetDecoderUtilization": _two_numbers,
    "nvmlDeviceGetEncoderUtilization": _two_numbers,
    "nvmlDeviceGetMigMode": _two_numbers,
    "nvmlDeviceGetNvLinkState": _number,
    "nvmlDeviceGetPcieReplayCounter": _number,
    "nvmlDeviceGetPerformanceState": _number,
    "nvmlDeviceGetPowerUsage": _number,
    "nvmlDeviceGetTemperature": _number,
    "nvmlDeviceGetUtilizationRates": _utilization,
}


def prepare(name: str, *inputs: int) -> Call:
    """A call of pynvml's function `name`, with these arguments after the handle. It belongs to one thread."""
    if name in STAND_INS:
        return STAND_INS[name](name, *inputs)
    wrapper = getattr(pynvml, name)
    if name.startswith("nvmlSystem"):  # These take no handle.
        return lambda handle: wrapper(*inputs)
    return lambda handle: wrapper(handle, *inputs)
