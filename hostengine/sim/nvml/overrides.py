"""How faults and settings change the answers of a healthy card, modelled or recorded.

Each function takes the GPU, the healthy answer and the call's inputs.
"""

import re
import struct
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from hostengine.sim.gpu import SimulatedGpu
from hostengine.sim.nvml import structures
from hostengine.sim.nvml.arguments import Answer, NvmlFailure
from hostengine.sim.nvml.structures import MIB

Override = Callable[..., Answer]

UNKNOWN_ERRORS = re.compile("temp|utilization|ecc|MemoryErrorCounter|clock", re.IGNORECASE)  # What that fault breaks.


def _replaced_by(fault: str, shape: Callable[[int], Answer] = int) -> Override:
    return lambda gpu, answer, *inputs: shape(gpu.fault(fault)) if gpu.fault(fault) else answer


def _plus(answer: Answer, more: int) -> Answer:
    if not more:
        return answer
    return answer + more if isinstance(answer, int) else more


def _raised_by(fault: str, scale: int = 1) -> Override:
    return lambda gpu, answer: _plus(answer, gpu.fault(fault) * scale)


def _set_by(setting: str) -> Override:
    return lambda gpu, answer: gpu.card.settings.get(setting, answer)


def _ecc_mode(gpu: SimulatedGpu, answer: Answer) -> Answer:
    was_set = "ecc" in gpu.card.changed or not gpu.card.ecc
    return gpu.card.ecc if was_set and answer is not None else answer


def _pending_ecc_mode(gpu: SimulatedGpu, answer: Answer) -> Answer:
    return gpu.card.settings.get("ecc_pending", _ecc_mode(gpu, answer))


def _application_clock(gpu: SimulatedGpu, answer: Answer, kind: int) -> Answer:
    if kind == nvml.NVML_CLOCK_MEM:
        return answer
    return gpu.card.settings.get("application_mhz") or answer


def _memory(gpu: SimulatedGpu, answer: Answer) -> Answer:
    if not isinstance(answer, dict) or not gpu.fault("memory_leaked_mib"):
        return answer
    leaked = min(gpu.fault("memory_leaked_mib") * MIB, answer["free"])
    return answer | {"used": answer["used"] + leaked, "free": answer["free"] - leaked}


def _fabric(gpu: SimulatedGpu, answer: Answer) -> Answer:
    members = {"state": "fabric_state", "healthSummary": "fabric_summary", "healthMask": "fabric_mask"}
    faulty = {member: gpu.fault(fault) for member, fault in members.items() if gpu.fault(fault)}
    if not faulty:
        return answer
    healthy: dict[str, Any] = answer if isinstance(answer, dict) else {}
    return healthy | {"state": healthy.get("state") or nvml.NVML_GPU_FABRIC_STATE_COMPLETED} | faulty


def _retired_after_double_errors(gpu: SimulatedGpu, answer: Answer) -> Answer:
    """A card that retires pages has both counts."""
    return 0 if gpu.fault("retired_pages") and not isinstance(answer, int) else answer


def _virtual_mode(gpu: SimulatedGpu, answer: Answer) -> Answer:
    if gpu.fault("unlicensed"):
        return int(nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)
    return int(nvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH) if gpu.fault("guest") else answer


def _unlicensed(value: int) -> Answer:
    return structures.licence(nvml.NVML_GRID_LICENSE_FEATURE_CODE_COMPUTE, is_licensed=False)


OVERRIDES: dict[str, Override] = {
    "ComputeMode": _set_by("compute_mode"),
    "PowerManagementLimit": _set_by("power_limit_mw"),
    "EnforcedPowerLimit": _set_by("power_limit_mw"),
    "ApplicationsClock": _application_clock,
    "ECC_CURRENT": _ecc_mode,
    "ECC_PENDING": _pending_ecc_mode,
    "Temperature": _replaced_by("temperature"),
    "MEMORY_TEMP": _replaced_by("memory_temperature"),
    "PowerUsage": _replaced_by("power_w", lambda watts: 1000 * watts),
    "POWER_INSTANT": _replaced_by("power_w", lambda watts: 1000 * watts),
    "CurrentClocksEventReasons": _replaced_by("clock_events"),
    "PERF_POLICY_THERMAL": _raised_by("throttled_ms", scale=10**6),
    "GET_GPU_RECOVERY_ACTION": _replaced_by("recovery_action"),
    "MemoryInfo": _memory,
    "MemoryInfo_v2": _memory,
    "ECC_SBE_VOL_TOTAL": lambda gpu, answer: _plus(answer, gpu.card.corrected_errors),
    "ECC_SBE_AGG_TOTAL": lambda gpu, answer: _plus(answer, gpu.card.corrected_errors),
    "ECC_DBE_VOL_TOTAL": _raised_by("dbe"),
    "ECC_DBE_AGG_TOTAL": _raised_by("dbe"),
    "RETIRED_SBE": _raised_by("retired_pages"),
    "RETIRED_DBE": _retired_after_double_errors,
    "REMAPPED_UNC": _raised_by("remapped_rows"),
    "REMAPPED_PENDING": _replaced_by("remap_pending"),
    "REMAPPED_FAILURE": _replaced_by("remap_failed"),
    "SramEccErrorStatus": _replaced_by("sram", lambda value: {"bThresholdExceeded": value}),
    "UnrepairableMemoryFlag_v1": _replaced_by("unrepairable", lambda value: struct.pack("I", value)),
    "ValidateInforom": _replaced_by("inforom_corrupt", lambda value: NvmlFailure("CORRUPTED_INFOROM")),
    "PcieReplayCounter": _raised_by("replays"),
    "CurrPcieLinkWidth": _replaced_by("pcie_width"),
    "CurrPcieLinkGeneration": _replaced_by("pcie_generation"),
    "GpuFabricInfoV": _fabric,
    "VirtualizationMode": _virtual_mode,
    "GridLicensableFeatures_v4": _replaced_by("unlicensed", _unlicensed),
}
