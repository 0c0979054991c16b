"""What the simulated NVML says about a card. None stands for NVML_ERROR_NOT_SUPPORTED."""

from collections.abc import Callable

import pynvml as nvml

from hostengine.sim.sensors import RESERVED_MIB, Sensors

MIB = 2**20

Answer = int | str | dict[str, int | str] | tuple[int, int] | None


def _if(sensors: Sensors, feature: str, answer: Answer) -> Answer:
    return answer if sensors.has(feature) else None


def _max_clock(s: Sensors, kind: int) -> int:
    return {nvml.NVML_CLOCK_MEM: s.model.memory_mhz, nvml.NVML_CLOCK_VIDEO: 1545}.get(kind, s.model.sm_mhz)


def _threshold(s: Sensors, kind: int) -> Answer:
    return {
        nvml.NVML_TEMPERATURE_THRESHOLD_SHUTDOWN: 92,
        nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN: 89,
        nvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX: 87,
        nvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX: _if(s, "hbm", 95),
    }.get(kind)


def _memory(s: Sensors) -> Answer:
    sizes = {"total": s.model.memory_mib, "reserved": RESERVED_MIB, "used": s.used_mib}
    sizes["free"] = sizes["total"] - sizes["reserved"] - sizes["used"]
    return {name: size * MIB for name, size in sizes.items()}


def _pci(s: Sensors) -> Answer:
    bus_id = f"0000{s.card.address.upper()}"
    return {
        "busId": bus_id,
        "bus": s.card.bus,
        "pciDeviceId": s.model.device_id << 16 | 0x10DE,
        "pciSubSystemId": 0x10DE,
    }


# By the function's name after "nvmlDeviceGet". Each takes the call's inputs, and gives what goes into its outputs.
GETTERS: dict[str, Callable[..., Answer]] = {
    "Name": lambda s, size: f"{s.model.name} (simulated)",
    "UUID": lambda s, size: s.card.uuid,
    "Serial": lambda s, size: _if(s, "serial", str(int(s.card.uuid[4:12], 16)).zfill(13)),
    "VbiosVersion": lambda s, size: "96.00.74.00.01",
    "InforomVersion": lambda s, kind, size: "2.1",
    "InforomImageVersion": lambda s, size: "G520.0200.00.05",
    "Brand": lambda s: getattr(nvml, f"NVML_BRAND_{s.model.brand}"),
    "MinorNumber": lambda s: s.card.minor,
    "PciInfo_v3": _pci,
    "CudaComputeCapability": lambda s: s.model.capability,
    "ComputeMode": lambda s: nvml.NVML_COMPUTEMODE_DEFAULT,
    "PersistenceMode": lambda s: 1,
    "MigMode": lambda s: _if(s, "mig", (0, 0)),
    "GridLicensableFeatures_v4": lambda s: {"isGridLicenseSupported": 0},
    "ClockInfo": lambda s, kind: s.between(345, s.model.sm_mhz) if kind < nvml.NVML_CLOCK_MEM else _max_clock(s, kind),
    "MaxClockInfo": _max_clock,
    "ApplicationsClock": _max_clock,
    "CurrentClocksEventReasons": lambda s: s.clock_events,
    "PerformanceState": lambda s: 8 if s.load < 0.1 else 0,
    "Temperature": lambda s, sensor: s.temperature_c,
    "TemperatureThreshold": _threshold,
    "MarginTemperature": lambda s: {"marginTemperature": 87 - s.temperature_c},
    "FanSpeed": lambda s: _if(s, "fan", s.between(30, 85)),
    "PowerUsage": lambda s: s.power_mw,
    "PowerManagementLimit": lambda s: s.model.limit_w * 1000,
    "PowerManagementDefaultLimit": lambda s: s.model.limit_w * 1000,
    "EnforcedPowerLimit": lambda s: s.model.limit_w * 1000,
    "PowerManagementLimitConstraints": lambda s: (100_000, s.model.limit_w * 1000),
    "UtilizationRates": lambda s: {"gpu": s.between(0, 100), "memory": s.between(0, 60)},
    "EncoderUtilization": lambda s: (0, 200_000),
    "DecoderUtilization": lambda s: (s.between(0, 10), 200_000),
    "MemoryInfo_v2": _memory,
    "BAR1MemoryInfo": lambda s: {"bar1Total": 256 * MIB, "bar1Used": 2 * MIB, "bar1Free": 254 * MIB},
    "MemoryErrorCounter": lambda s, *which: _if(s, "ecc", 0),
    "RowRemapperHistogram": lambda s: _if(s, "ecc", {"max": 2560}),
    "PcieReplayCounter": lambda s: 0,
    "MaxPcieLinkGeneration": lambda s: s.model.pcie_generation,
    "CurrPcieLinkGeneration": lambda s: s.model.pcie_generation,
    "MaxPcieLinkWidth": lambda s: 16,
    "CurrPcieLinkWidth": lambda s: 16,
}


def batch_values(s: Sensors) -> dict[int, int]:
    """The NVML_FI_DEV_* fields that the card has."""
    values = {"TOTAL_ENERGY_CONSUMPTION": s.energy_mj, "POWER_INSTANT": s.power_mw}
    values |= {"PERF_POLICY_POWER": round(s.busy_s * 1e7), "PERF_POLICY_THERMAL": 0}
    if s.has("hbm"):
        values["MEMORY_TEMP"] = s.between(38, 82)
    if s.has("ecc"):
        values |= {"ECC_CURRENT": 1, "ECC_PENDING": 1}
        values |= {f"ECC_{kind}_TOTAL": 0 for kind in ("SBE_VOL", "DBE_VOL", "SBE_AGG", "DBE_AGG")}
        values |= {f"REMAPPED_{kind}": 0 for kind in ("COR", "UNC", "PENDING", "FAILURE")}
    if s.has("nvlink"):
        values |= {f"NVLINK_THROUGHPUT_DATA_{way}": round(s.busy_s * 1e8) for way in ("TX", "RX")}
    return {getattr(nvml, f"NVML_FI_DEV_{name}"): value for name, value in values.items()}


# At full load: per cent, and MiB/s.
GPM_PEAKS = {
    nvml.NVML_GPM_METRIC_GRAPHICS_UTIL: 100,
    nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: 65,
    nvml.NVML_GPM_METRIC_DRAM_BW_UTIL: 55,
    nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: 2000,
    nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: 9000,
}
