"""The engine's one-time requests: to make a setting, and to read fields afresh."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from hostengine.core.field_table import Kind, Missing, Value, row_of
from hostengine.core.messages import Reply, Request, Setting
from hostengine.driver.bounds import Bounds
from hostengine.driver.device import NVML_ERRORS, Device, code_of, describe, reason_for
from hostengine.driver.reader import SECOND_READING_S, Reader

_COMPUTE_MODES = {
    "default": pynvml.NVML_COMPUTEMODE_DEFAULT,
    "prohibited": pynvml.NVML_COMPUTEMODE_PROHIBITED,
    "exclusive_process": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
}


def _clocks(change: Callable[..., None], reset: Callable[[Any], None]) -> Callable[[Any, Any], None]:
    return lambda handle, pair: change(handle, *pair) if any(pair) else reset(handle)


_SETTERS: dict[str, Callable[[Any, Any], None]] = {
    "power_limit_w": lambda handle, watts: pynvml.nvmlDeviceSetPowerManagementLimit(handle, round(watts * 1000)),
    "application_clocks_mhz": _clocks(pynvml.nvmlDeviceSetApplicationsClocks, pynvml.nvmlDeviceResetApplicationsClocks),
    "locked_clocks_mhz": _clocks(pynvml.nvmlDeviceSetGpuLockedClocks, pynvml.nvmlDeviceResetGpuLockedClocks),
    "compute_mode": lambda handle, mode: pynvml.nvmlDeviceSetComputeMode(handle, _COMPUTE_MODES[mode]),
    "persistence_mode": lambda handle, is_on: pynvml.nvmlDeviceSetPersistenceMode(handle, int(is_on)),
    "ecc_mode": lambda handle, is_on: pynvml.nvmlDeviceSetEccMode(handle, int(is_on)),
}


def carry_out(device: Device, bounds: Bounds, request: Request, constants: Mapping[int, Value]) -> Reply:
    refusal = device.ask(_make, device.handle, request.setting) if request.setting else None
    start = time.monotonic()
    reader = Reader(device, bounds=bounds)
    values = {field_id: constants[field_id] for field_id in request.fields if field_id in constants}
    if request.is_thorough:
        values = {field_id: value for field_id, value in values.items() if row_of(field_id).kind is not Kind.SLOW}
    readable = [row_of(field_id) for field_id in request.fields if row_of(field_id).kind is not Kind.EVENT]
    for wait_s in (0, SECOND_READING_S):  # Rates have a value only in the second pass.
        reader.select([field for field in readable if field.id not in values])
        if reader.fields:
            time.sleep(wait_s)
            values |= reader.read()
    reader.select([])  # This frees its GPM samples.
    return Reply(request.number, device.bus_id, start, values, refusal)


def _make(handle: Any, setting: Setting) -> tuple[Missing, str] | None:
    name, value = setting
    try:
        _SETTERS[name](handle, value)
    except NVML_ERRORS as error:
        if code_of(error) == pynvml.NVML_ERROR_INVALID_ARGUMENT:
            return Missing.OUT_OF_RANGE, "the driver does not take this value"
        return reason_for(code_of(error)), describe(error)
    return None
