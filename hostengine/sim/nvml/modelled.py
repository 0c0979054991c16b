"""What NVML says of a healthy card of a model. None stands for NVML_ERROR_NOT_SUPPORTED."""

import struct
from collections.abc import Callable

import pynvml as nvml

from hostengine.sim import mig
from hostengine.sim.modelled_gpu import ModelledGpu
from hostengine.sim.nvml import structures
from hostengine.sim.nvml.arguments import Answer
from hostengine.sim.nvml.structures import MIB, NO_INSTANCE


def _if(gpu: ModelledGpu, feature: str, answer: Answer) -> Answer:
    return answer if gpu.has(feature) else None


def _max_clock(gpu: ModelledGpu, kind: int) -> int:
    return {nvml.NVML_CLOCK_MEM: gpu.model.memory_mhz, nvml.NVML_CLOCK_VIDEO: 1545}.get(kind, gpu.model.sm_mhz)


def _clock(gpu: ModelledGpu, kind: int) -> int:
    if kind >= nvml.NVML_CLOCK_MEM:  # Only the graphics and SM clocks follow the load.
        return _max_clock(gpu, kind)
    top_mhz = (gpu.card.settings.get("locked_mhz") or gpu.model.sm_mhz) * min(100, gpu.fault("hot_clock") or 100) // 100
    return top_mhz if gpu.fault("stalled") else gpu.between(345, top_mhz)


def _threshold(gpu: ModelledGpu, kind: int) -> Answer:
    thresholds = {
        nvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN: gpu.model.hottest_c - gpu.model.shutdown_margin_c,
        nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN: gpu.model.hottest_c - gpu.model.slowdown_margin_c,
        nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX: gpu.model.hottest_c,
        nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX: _if(gpu, "hbm", 95),
    }
    return _if(gpu, "thresholds", thresholds.get(kind))


def _memory(gpu: ModelledGpu) -> dict[str, int]:
    sizes = {"total": gpu.memory_mib, "reserved": gpu.model.reserved_mib, "used": gpu.held_mib}
    sizes["free"] = sizes["total"] - sizes["reserved"] - sizes["used"]
    return {name: size * MIB for name, size in sizes.items()}


def _first_memory(gpu: ModelledGpu) -> Answer:
    """This version counts the driver's reserve as used."""
    sizes = _memory(gpu)
    return sizes | {"used": sizes["total"] - sizes["free"]}


def _fabric(gpu: ModelledGpu) -> Answer:
    fabric = gpu.model.fabric
    if not fabric:
        return {"state": nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED}
    return {
        "state": nvml.NVML_GPU_FABRIC_STATE_COMPLETED,
        "cliqueId": fabric.clique,
        "healthMask": fabric.health_mask,
        "healthSummary": fabric.health_summary,
    }


def _licence(gpu: ModelledGpu) -> Answer:
    if gpu.has("vgpu"):
        return structures.licence(nvml.NVML_GRID_LICENSE_FEATURE_CODE_COMPUTE, is_licensed=True)
    return {"isGridLicenseSupported": 0}


def _processes(gpu: ModelledGpu) -> Answer:
    instance = 1 if gpu.card.mig else NO_INSTANCE
    pids = gpu.pids
    return [{"pid": pid, "usedGpuMemory": gpu.held_mib * MIB // len(pids), "gpuInstanceId": instance} for pid in pids]


def _utilization(gpu: ModelledGpu) -> Answer:
    busy = 100 if gpu.fault("stalled") else gpu.between(0, 100)
    return {"gpu": busy, "memory": gpu.between(0, 60)} if gpu.card.mig is None else None


def path(gpu: ModelledGpu, peer: ModelledGpu) -> int:
    """Two cards share each PCIe switch, and four each CPU."""
    own = gpu.card.slot
    other = peer.card.slot
    if own // 2 == other // 2:
        return int(nvml.NVML_TOPOLOGY_SINGLE)
    if own // 4 == other // 4:
        return int(nvml.NVML_TOPOLOGY_NODE)
    return int(nvml.NVML_TOPOLOGY_SYSTEM)


ANSWERS: dict[str, Callable[..., Answer]] = {
    "Name": lambda gpu, size: structures.name(gpu.model.name, gpu.part),
    "UUID": lambda gpu, size: gpu.part.uuid if gpu.part else gpu.card.uuid,
    "Serial": lambda gpu, size: _if(gpu, "serial", str(int(gpu.card.uuid[4:12], 16)).zfill(13)),
    "VbiosVersion": lambda gpu, size: "96.00.74.00.01",
    "InforomVersion": lambda gpu, kind, size: "2.1",
    "InforomImageVersion": lambda gpu, size: "G520.0200.00.05",
    "InforomConfigurationChecksum": lambda gpu: _if(gpu, "serial", 0x1F2E3D4C),
    "ValidateInforom": lambda gpu: _if(gpu, "serial", ()),
    "Brand": lambda gpu: getattr(nvml, f"NVML_BRAND_{gpu.model.brand}"),
    "Architecture": lambda gpu: getattr(nvml, f"NVML_DEVICE_ARCH_{gpu.model.architecture}"),
    "MinorNumber": lambda gpu: gpu.card.minor,
    "PciInfo_v3": lambda gpu: structures.pci(gpu.card.address, gpu.model.device_id << 16 | 0x10DE, 0x10DE),
    "CudaComputeCapability": lambda gpu: gpu.model.capability,
    "ComputeMode": lambda gpu: nvml.NVML_COMPUTEMODE_DEFAULT,
    "PersistenceMode": lambda gpu: int(gpu.world.is_persistent_on(gpu.card)),
    "MigMode": lambda gpu: _if(gpu, "mig", (int(gpu.card.mig is not None),) * 2),
    "MaxMigDeviceCount": lambda gpu: mig.SLICES if gpu.has("mig") else 0,
    "VirtualizationMode": lambda gpu: nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU if gpu.has("vgpu") else 0,
    "GridLicensableFeatures_v4": _licence,
    "CpuAffinity": lambda gpu, words: [0xFFFF << 16 * (gpu.card.slot // 4 % 4)],
    "MemoryAffinity": lambda gpu, words, scope: [1 << gpu.card.slot // 4],
    "GpuFabricInfoV": _fabric,
    "GET_GPU_RECOVERY_ACTION": lambda gpu: nvml.NVML_GPU_RECOVERY_ACTION_NONE,
    # Clocks
    "ClockInfo": _clock,
    "MaxClockInfo": _max_clock,
    "ApplicationsClock": _max_clock,
    "SupportedMemoryClocks": lambda gpu: [gpu.model.memory_mhz],
    "SupportedGraphicsClocks": lambda gpu, memory_mhz: [*range(gpu.model.sm_mhz, 344, -165)],
    "CurrentClocksEventReasons": lambda gpu: gpu.clock_events,
    "PerformanceState": lambda gpu: 8 if gpu.load < 0.1 else 0,
    "PERF_POLICY_POWER": lambda gpu: round(gpu.busy_s * 1e7),
    "PERF_POLICY_THERMAL": lambda gpu: 0,
    "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN": lambda gpu: round(gpu.slowed_s * 1e9),
    "CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN": lambda gpu: 0,
    "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN": lambda gpu: 0,
    # Heat
    "Temperature": lambda gpu, sensor: gpu.temperature_c,
    "TemperatureThreshold": _threshold,
    "MarginTemperature": lambda gpu: _if(
        gpu, "margins", {"marginTemperature": gpu.model.hottest_c - gpu.temperature_c}
    ),
    "TEMPERATURE_SHUTDOWN_TLIMIT": lambda gpu: _if(gpu, "margins", gpu.model.shutdown_margin_c),
    "TEMPERATURE_SLOWDOWN_TLIMIT": lambda gpu: _if(gpu, "margins", gpu.model.slowdown_margin_c),
    "TEMPERATURE_GPU_MAX_TLIMIT": lambda gpu: _if(gpu, "margins", 0),
    "TEMPERATURE_MEM_MAX_TLIMIT": lambda gpu: _if(gpu, "margins", _if(gpu, "hbm", 0)),
    "MEMORY_TEMP": lambda gpu: _if(gpu, "hbm", gpu.between(38, 82)),
    "FanSpeed": lambda gpu: _if(gpu, "fan", gpu.between(30, 85)),
    # Power
    "PowerUsage": lambda gpu: gpu.power_mw,
    "POWER_INSTANT": lambda gpu: gpu.power_mw,
    "TOTAL_ENERGY_CONSUMPTION": lambda gpu: gpu.energy_mj,
    "PowerManagementLimit": lambda gpu: gpu.model.limit_w * 1000,
    "PowerManagementDefaultLimit": lambda gpu: gpu.model.limit_w * 1000,
    "EnforcedPowerLimit": lambda gpu: gpu.model.limit_w * 1000,
    "PowerManagementLimitConstraints": lambda gpu: (100_000, gpu.model.limit_w * 1000),
    # Use
    "UtilizationRates": _utilization,
    "EncoderUtilization": lambda gpu: (0, 200_000),
    "DecoderUtilization": lambda gpu: (gpu.between(0, 10), 200_000),
    "ComputeRunningProcesses_v3": _processes,
    "GraphicsRunningProcesses_v3": lambda gpu: [],
    # Memory
    "MemoryInfo": _first_memory,
    "MemoryInfo_v2": _memory,
    "BAR1MemoryInfo": lambda gpu: {"bar1Total": 256 * MIB, "bar1Used": 2 * MIB, "bar1Free": 254 * MIB},
    "ECC_CURRENT": lambda gpu: _if(gpu, "ecc", 1),
    "ECC_PENDING": lambda gpu: _if(gpu, "ecc", 1),
    "MemoryErrorCounter": lambda gpu, *which: _if(gpu, "ecc", 0),
    **{f"ECC_{kind}_TOTAL": lambda gpu: _if(gpu, "ecc", 0) for kind in ("SBE_VOL", "SBE_AGG", "DBE_VOL", "DBE_AGG")},
    **{f"REMAPPED_{kind}": lambda gpu: _if(gpu, "ecc", 0) for kind in ("COR", "UNC", "PENDING", "FAILURE")},
    "RowRemapperHistogram": lambda gpu: _if(gpu, "ecc", {"max": 2560}),
    "SramEccErrorStatus": lambda gpu: _if(gpu, "hbm", {"bThresholdExceeded": 0}),
    "UnrepairableMemoryFlag_v1": lambda gpu: _if(gpu, "hbm", struct.pack("I", 0)),
    # PCIe
    "PcieThroughput": lambda gpu, way: gpu.between(0, 2_000_000),
    "PcieReplayCounter": lambda gpu: 0,
    "MaxPcieLinkGeneration": lambda gpu: gpu.model.pcie_generation,
    "CurrPcieLinkGeneration": lambda gpu: gpu.model.pcie_generation,
    "MaxPcieLinkWidth": lambda gpu: 16,
    "CurrPcieLinkWidth": lambda gpu: gpu.model.pcie_width,
}

# At full load: per cent, and MiB/s.
_SHARES = {"GRAPHICS": 100, "SM": 90, "ANY_TENSOR": 65, "HMMA_TENSOR": 65, "DRAM_BW": 55, "FP32": 20, "FP16": 10}
_SHARES |= dict.fromkeys(("FP64", "IMMA_TENSOR", "DFMA_TENSOR", "INTEGER"), 0)
_PEAKS = {f"{name}_UTIL": share for name, share in _SHARES.items()} | {"SM_OCCUPANCY": 40}
_PEAKS |= {"PCIE_TX_PER_SEC": 2000, "PCIE_RX_PER_SEC": 9000}
_PEAKS |= {f"NVLINK_TOTAL_{way}_PER_SEC": 97_656 for way in ("TX", "RX")}
GPM_PEAKS = {getattr(nvml, f"NVML_GPM_METRIC_{name}"): peak for name, peak in _PEAKS.items()}
