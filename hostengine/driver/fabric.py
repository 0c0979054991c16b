"""Sources in the field table that place a GPU in a multi-node NVLink system."""

from ctypes import byref
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver.device import attempt

# DCGM's states. The lower ones are NVML's own.
DONE = 3
FAILED = 4
UNKNOWN = 5
NVML_ERROR = -8
_DCGM_STATUS = {
    pynvml.NVML_SUCCESS: 0,
    pynvml.NVML_ERROR_INVALID_ARGUMENT: -1,
    pynvml.NVML_ERROR_NOT_SUPPORTED: -6,
    pynvml.NVML_ERROR_TIMEOUT: -11,
    pynvml.NVML_ERROR_NOT_FOUND: -14,
    pynvml.NVML_ERROR_NO_PERMISSION: -17,
    pynvml.NVML_ERROR_GPU_IS_LOST: -18,
    pynvml.NVML_ERROR_RESET_REQUIRED: -19,
}
_VERSIONS = (
    (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v3_t),
    (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t),
    (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t),  # All that driver 535 has.
)


def registration(handle: Any) -> list[Value] | Missing:
    """The state, the status, the cluster, the clique, and the mask and summary of the fabric's health."""
    for call, version in _VERSIONS:
        info = version()
        outcome = attempt(call, handle, byref(info))
        if outcome is not Missing.NOT_SUPPORTED:
            break
    if isinstance(outcome, Missing):
        return outcome
    state = info.state & 0xFF  # One byte in nvml.h. pynvml reads its padding too.
    if state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        reason = Missing.FAILED if state else Missing.NOT_SUPPORTED
        return [state if state < DONE else UNKNOWN, *[reason] * 5]
    digits = bytes(info.clusterUuid).hex()
    cluster = "-".join(digits[start:end] for start, end in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
    health = [getattr(info, name, Missing.NOT_SUPPORTED) for name in ("healthMask", "healthSummary")]
    return [FAILED if info.status else DONE, _DCGM_STATUS.get(info.status, NVML_ERROR), cluster, info.cliqueId, *health]


def platform(handle: Any) -> list[Value]:
    """The InfiniBand GUID, the chassis, and the slot, tray, host, peer type and module."""
    info = pynvml.c_nvmlPlatformInfo_v2_t()
    pynvml.nvmlDeviceGetPlatformInfo(handle, byref(info))
    raw = bytes(info)[type(info).ibGuid.offset :]  # pynvml would take each of these for text.
    guid = raw[:8]
    serial = raw[16:32].partition(b"\0")[0].strip(b"\xff")
    slot, tray, *rest = raw[32:37]
    places = (Missing.NOT_SUPPORTED if number == 0xFF else number for number in (slot, tray))
    chassis = serial.decode(errors="replace") or Missing.NOT_SUPPORTED
    return [f"0x{int.from_bytes(guid, 'little'):016x}", chassis, *places, *rest]
