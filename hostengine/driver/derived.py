"""Sources in the field table that take more than one NVML call, or a translation."""

import os
from ctypes import byref, c_int32
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.core.records import ThermalLimits
from hostengine.driver.batch import read_batch
from hostengine.driver.versions import newer_or_older

_BRANDS = {
    pynvml.NVML_BRAND_QUADRO: "Quadro",
    pynvml.NVML_BRAND_TESLA: "Tesla",
    pynvml.NVML_BRAND_NVS: "NVS",
    pynvml.NVML_BRAND_GRID: "Grid",
    pynvml.NVML_BRAND_GEFORCE: "GeForce",
    pynvml.NVML_BRAND_TITAN: "Titan",
    pynvml.NVML_BRAND_NVIDIA_VAPPS: "NVIDIA Virtual Applications",
    pynvml.NVML_BRAND_NVIDIA_VPC: "NVIDIA Virtual PC",
    pynvml.NVML_BRAND_NVIDIA_VCS: "NVIDIA Virtual Compute Server",
    pynvml.NVML_BRAND_NVIDIA_VWS: "NVIDIA RTX Virtual Workstation",
    pynvml.NVML_BRAND_NVIDIA_VGAMING: "NVIDIA vGaming",
    pynvml.NVML_BRAND_QUADRO_RTX: "Quadro RTX",
    pynvml.NVML_BRAND_NVIDIA_RTX: "NVIDIA RTX",
    pynvml.NVML_BRAND_NVIDIA: "NVIDIA",
    pynvml.NVML_BRAND_GEFORCE_RTX: "GeForce RTX",
    pynvml.NVML_BRAND_TITAN_RTX: "Titan RTX",
}
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: 0,
    pynvml.NVML_COMPUTEMODE_PROHIBITED: 1,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 2,
}
_THERMAL_LIMITS = (
    pynvml.NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT,
    pynvml.NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT,
    pynvml.NVML_FI_DEV_TEMPERATURE_GPU_MAX_TLIMIT,
    pynvml.NVML_FI_DEV_TEMPERATURE_MEM_MAX_TLIMIT,
)


def brand(handle: Any) -> Value:
    return _BRANDS.get(pynvml.nvmlDeviceGetBrand(handle), "Unknown")


def compute_capability(handle: Any) -> Value:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return int(major << 16 | minor)


def compute_mode(handle: Any) -> Value:
    return _COMPUTE_MODES.get(pynvml.nvmlDeviceGetComputeMode(handle), Missing.OUT_OF_RANGE)


def supported_clocks(handle: Any) -> Value:
    return " ".join(
        f"{memory},{sm}"
        for memory in pynvml.nvmlDeviceGetSupportedMemoryClocks(handle)
        for sm in pynvml.nvmlDeviceGetSupportedGraphicsClocks(handle, memory)
    )


def power_profiles(handle: Any) -> list[Value]:
    """The numbers of the profiles that are on offer, asked for and in force."""
    found = pynvml.c_nvmlWorkloadPowerProfileCurrentProfiles_v1_t()
    pynvml.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(handle, byref(found))
    masks = (found.perfProfilesMask.mask, found.requestedProfilesMask.mask, found.enforcedProfilesMask.mask)
    return [_set_bits(mask) or "None" for mask in masks]


def _set_bits(mask: Any) -> str:
    """The mask is an array of 32-bit words."""
    return " ".join(str(bit) for bit in range(255) if (mask[bit // 32] >> (bit % 32)) & 1)


def clock_events(handle: Any) -> Value:
    """Before driver 535 they were called throttle reasons."""
    calls = (pynvml.nvmlDeviceGetCurrentClocksEventReasons, pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    return int(newer_or_older(*calls, handle))


def process_name(handle: Any) -> Value:
    return str(pynvml.nvmlSystemGetProcessName(os.getpid()))


def gpu_count(handle: Any) -> Value:
    return int(pynvml.nvmlDeviceGetCount())


def inforom_valid(handle: Any) -> Value:
    try:
        pynvml.nvmlDeviceValidateInforom(handle)
    except pynvml.NVMLError_CorruptedInforom:
        return 0
    return 1


def sram_exceeded(handle: Any) -> Value:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, byref(status))
    return int(status.bThresholdExceeded)


def thermal_limits(handle: Any) -> ThermalLimits | Missing:
    answers = read_batch(handle, [(field, 0) for field in _THERMAL_LIMITS])
    for answer in answers:
        # The record is read once and kept. Fail it whole, so that it is read again and not kept with a gap.
        if answer is Missing.FAILED or answer is Missing.TIMED_OUT:
            return answer
    # A margin below zero keeps its sign, whichever type the driver gives it.
    margins = [None if isinstance(answer, str) else c_int32(int(answer)).value for answer in answers]
    return ThermalLimits(*margins) if any(margin is not None for margin in margins) else Missing.NOT_SUPPORTED
