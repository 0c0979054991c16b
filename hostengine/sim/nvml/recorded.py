"""What NVML said of a recorded card, from its place in nvidia-smi's report. All else is not supported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml as nvml

from hostengine.sim import mig
from hostengine.sim.nvml import recorded_fabric, recorded_memory, structures
from hostengine.sim.nvml.arguments import Answer, NvmlFailure
from hostengine.sim.nvml.replay import NOT_AVAILABLE, NotInReport, ReplayedGpu, ReportSection
from hostengine.sim.nvml.structures import MIB, NO_INSTANCE


def _codes(prefix: str, names: dict[str, str]) -> dict[str, int]:
    return {pattern: getattr(nvml, f"NVML_{prefix}_{name}") for pattern, name in names.items()}


_BRANDS = {name: name.upper().replace(" ", "_") for name in ("Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan")}
_BRANDS |= {name: name.upper().replace(" ", "_") for name in ("NVIDIA", "NVIDIA RTX", "Quadro RTX", "GeForce RTX")}
_BRANDS |= {"Titan RTX": "TITAN_RTX", ".*Applications": "NVIDIA_VAPPS", ".*Virtual PC": "NVIDIA_VPC"}
_BRANDS |= {".*Compute.*": "NVIDIA_VCS", ".*Workstation": "NVIDIA_VWS", ".*Gaming": "NVIDIA_VGAMING", ".*": "UNKNOWN"}
_ARCHITECTURES = ("KEPLER", "MAXWELL", "PASCAL", "VOLTA", "TURING", "AMPERE", "ADA", "HOPPER", "BLACKWELL")
BRANDS = _codes("BRAND", _BRANDS)
ARCHITECTURES = _codes("DEVICE_ARCH", {f"{name}.*": name for name in _ARCHITECTURES} | {".*": "UNKNOWN"})
COMPUTE_MODES = _codes("COMPUTEMODE", {name: name for name in ("DEFAULT", "PROHIBITED", "EXCLUSIVE_PROCESS")})
VIRTUAL_MODES = _codes(
    "GPU_VIRTUALIZATION_MODE",
    {
        "None": "NONE",
        "Pass.?Through": "PASSTHROUGH",
        "VGPU": "VGPU",
        "Host.VGPU": "HOST_VGPU",
        "Host.VSGA": "HOST_VSGA",
    },
)
LICENCES = _codes(
    "GRID_LICENSE_FEATURE_CODE",
    {".*Compute.*": "COMPUTE", ".*Workstation.*": "NVIDIA_RTX", ".*Gaming.*": "GAMING", ".*": "VGPU"},
)
# nvidia-smi's words, and the kernel's. The numbers are nvml.h's, of which pynvml's older releases lack some.
RECOVERY_ACTIONS = {"None": 0, "(GPU )?Reset.*": 1, "(Node )?Reboot.*": 2, "Drain P2P.*": 3, "Drain and Reset.*": 4}
RECOVERY_ACTIONS |= {".*IMEX.*": 5, "Bus Reset.*": 6, "System Reboot.*": 7}
CLOCK_EVENTS = (  # By their bit in the mask.
    *("gpu_idle", "applications_clocks_setting", "sw_power_cap", "hw_slowdown", "sync_boost", "sw_thermal_slowdown"),
    *("hw_thermal_slowdown", "hw_power_brake_slowdown", "display_clocks_setting", "board_limit", "reliability"),
)
CLOCKS = ("graphics_clock", "sm_clock", "mem_clock", "video_clock")  # By NVML's number, as are the next two.
THRESHOLDS = ("max", "slow", "max_mem", "max_gpu")
INFOROMS = ("oem_object", "ecc_object", "pwr_object")


def _number(*paths: str, scale: int = 1) -> Callable[..., int]:
    return lambda gpu: gpu.number(*paths, scale=scale)


def _one_of(names: tuple[str, ...], kind: int) -> str:
    if kind >= len(names):
        raise NotInReport("NOT_SUPPORTED")
    return names[kind]


def _clock(section: str, gpu: ReplayedGpu, kind: int) -> int:
    return gpu.number(f"{section}/{_one_of(CLOCKS, kind)}")


def _milliwatts(gpu: ReplayedGpu, *tags: str) -> int:
    paths = [f"{section}/{tag}" for tag in tags for section in ("gpu_power_readings", "power_readings")]
    return gpu.number(*paths, scale=1000)


def _nanoseconds(reason: str) -> Callable[..., int]:
    return _number(f"clocks_event_reasons_counters/clocks_event_reasons_counters_{reason}", scale=1000)


def _pci(gpu: ReplayedGpu) -> Answer:
    def identifier(path: str) -> int:
        return gpu.hexadecimal(path) if gpu.shows(path) else NOT_AVAILABLE

    return structures.pci(gpu.card.address, identifier("pci/pci_device_id"), identifier("pci/pci_sub_system_id"))


def _uuid(gpu: ReplayedGpu, size: int) -> Answer:
    return gpu.part.uuid if gpu.part else gpu.text("uuid")


def _validation(gpu: ReplayedGpu) -> Answer:
    """A report tells of the InfoROM's validation only if it failed."""
    printed = " ".join(element.text or "" for element in gpu.element.findall("inforom_version/*"))
    return NvmlFailure("CORRUPTED_INFOROM") if gpu.recorded.has_bad_inforom or "corrupted" in printed.lower() else None


def _minor(gpu: ReplayedGpu) -> Answer:
    gpu.number("minor_number")  # Raises if the report has none.
    return gpu.card.minor  # The recorded one, until a rebind finds it taken.


def _persistence(gpu: ReplayedGpu) -> Answer:
    if "persistence" in gpu.card.changed:
        return int(gpu.world.is_persistent_on(gpu.card))
    return gpu.flag("persistence_mode")


def _mig_mode(gpu: ReplayedGpu) -> Answer:
    if "mig" in gpu.card.changed:
        return (int(gpu.card.mig is not None),) * 2
    current = gpu.flag("mig_mode/current_mig")
    pending = gpu.flag("mig_mode/pending_mig") if gpu.shows("mig_mode/pending_mig") else current
    return current, pending


def _mig_capacity(gpu: ReplayedGpu) -> Answer:
    """The report lacks it, and a client needs a bound to walk the devices."""
    if "mig" in gpu.card.changed:
        return mig.SLICES
    return max(1, len(gpu.mig_devices)) if gpu.flag("mig_mode/current_mig") else None


def _licence(gpu: ReplayedGpu) -> Answer:
    status = "vgpu_software_licensed_product/license_status"
    product = "vgpu_software_licensed_product/licensed_product_name"
    is_licensed = gpu.choice({"Licensed.*": 1, "Unlicensed.*": 0}, status)
    code = gpu.choice(LICENCES, product) if gpu.shows(product) else nvml.NVML_GRID_LICENSE_FEATURE_CODE_UNKNOWN
    return structures.licence(code, bool(is_licensed))


def _recovery_action(gpu: ReplayedGpu) -> Answer:
    if gpu.shows("gpu_recovery_action"):
        action = gpu.choice(RECOVERY_ACTIONS, "gpu_recovery_action")
        return nvml.NVML_GPU_RECOVERY_ACTION_NONE if "reset" in gpu.card.changed else action
    # Older reports have two flags in its place.
    for tag, action in (("reset_required", 1), ("drain_and_reset_recommended", 4)):
        if gpu.shows(f"gpu_reset_status/{tag}") and gpu.flag(f"gpu_reset_status/{tag}"):
            return nvml.NVML_GPU_RECOVERY_ACTION_NONE if "reset" in gpu.card.changed else action
    return None


def _clock_events(gpu: ReplayedGpu) -> Answer:
    states = {}
    for bit, reason in enumerate(CLOCK_EVENTS):
        paths = [f"clocks_{word}_reasons/clocks_{word}_reason_{reason}" for word in ("event", "throttle")]
        if gpu.shows(*paths):
            states[bit] = gpu.flag(*paths)
    return sum(state << bit for bit, state in states.items()) if states else None


def _supported_clocks(gpu: ReplayedGpu) -> dict[int, list[int]]:
    found = {}
    for memory in gpu.each("supported_clocks/supported_mem_clock"):
        graphics = memory.element.findall("supported_graphics_clock")
        # Some drivers leave out the element around the memory's clock.
        found[memory.number("value", ".")] = [ReportSection(element).number(".") for element in graphics]
    return found


def _processes(letter: str, gpu: ReplayedGpu) -> Answer:
    """Their types are C, G, C+G, and M or M+C under MPS."""

    def members(process: ReportSection) -> dict[str, Any]:
        found = {"pid": process.number("pid")}
        for member, tag, scale in (("usedGpuMemory", "used_memory", MIB), ("gpuInstanceId", "gpu_instance_id", 1)):
            try:
                found[member] = process.number(tag, scale=scale)
            except NotInReport:
                found[member] = NOT_AVAILABLE
        return found

    def is_listed(process: ReportSection) -> bool:
        kind = process.element.findtext("type", "C").strip()
        return "G" in kind if letter == "G" else kind != "G"

    jobs = [{"pid": pid, "usedGpuMemory": NOT_AVAILABLE, "gpuInstanceId": NO_INSTANCE} for pid in gpu.pids]
    if not gpu.element.findall("processes") and jobs:
        return jobs if letter == "C" else []
    recorded = [members(process) for process in gpu.each("processes/process_info") if is_listed(process)]
    return recorded + jobs if letter == "C" else recorded


_LINK = "pci/pci_gpu_link_info"

ANSWERS: dict[str, Callable[..., Answer]] = {
    "Name": lambda gpu, size: structures.name(gpu.text("product_name"), gpu.part),
    "UUID": _uuid,
    "Serial": lambda gpu, size: gpu.text("serial"),
    "VbiosVersion": lambda gpu, size: gpu.text("vbios_version"),
    "InforomVersion": lambda gpu, kind, size: gpu.text(f"inforom_version/{_one_of(INFOROMS, kind)}"),
    "InforomImageVersion": lambda gpu, size: gpu.text("inforom_version/img_version"),
    "ValidateInforom": _validation,
    "Brand": lambda gpu: gpu.choice(BRANDS, "product_brand"),
    "Architecture": lambda gpu: gpu.choice(ARCHITECTURES, "product_architecture"),
    "MinorNumber": _minor,
    "PciInfo_v3": _pci,
    "ComputeMode": lambda gpu: gpu.choice(COMPUTE_MODES, "compute_mode"),
    "PersistenceMode": _persistence,
    "MigMode": _mig_mode,
    "MaxMigDeviceCount": _mig_capacity,
    "VirtualizationMode": lambda gpu: gpu.choice(VIRTUAL_MODES, "gpu_virtualization_mode/virtualization_mode"),
    "GridLicensableFeatures_v4": _licence,
    "GET_GPU_RECOVERY_ACTION": _recovery_action,
    # Clocks
    "ClockInfo": partial(_clock, "clocks"),
    "MaxClockInfo": partial(_clock, "max_clocks"),
    "ApplicationsClock": partial(_clock, "applications_clocks"),
    "AutoBoostedClocksEnabled": lambda gpu: (gpu.flag("clock_policy/auto_boost"), NOT_AVAILABLE),
    "SupportedMemoryClocks": lambda gpu: list(_supported_clocks(gpu)) or None,
    "SupportedGraphicsClocks": lambda gpu, memory_mhz: _supported_clocks(gpu).get(memory_mhz),
    "CurrentClocksEventReasons": _clock_events,
    "PerformanceState": _number("performance_state"),
    "PERF_POLICY_POWER": _nanoseconds("sw_power_cap"),
    "PERF_POLICY_SYNC_BOOST": _nanoseconds("sync_boost"),
    "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN": _nanoseconds("sw_therm_slowdown"),
    "CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN": _nanoseconds("hw_therm_slowdown"),
    "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN": _nanoseconds("hw_power_brake"),
    # Heat
    "Temperature": lambda gpu, sensor: gpu.number("temperature/gpu_temp"),
    "TemperatureThreshold": lambda gpu, kind: gpu.number(f"temperature/gpu_temp_{_one_of(THRESHOLDS, kind)}_threshold"),
    "MarginTemperature": lambda gpu: {"marginTemperature": gpu.number("temperature/gpu_temp_tlimit")},
    "TEMPERATURE_SHUTDOWN_TLIMIT": _number("temperature/gpu_temp_max_tlimit_threshold"),
    "TEMPERATURE_SLOWDOWN_TLIMIT": _number("temperature/gpu_temp_slow_tlimit_threshold"),
    "TEMPERATURE_GPU_MAX_TLIMIT": _number("temperature/gpu_temp_max_gpu_tlimit_threshold"),
    "TEMPERATURE_MEM_MAX_TLIMIT": _number("temperature/gpu_temp_max_mem_tlimit_threshold"),
    "MEMORY_TEMP": _number("temperature/memory_temp"),
    "FanSpeed": _number("fan_speed"),
    # Power. Cards that keep no average give the instant value in its place.
    "PowerUsage": lambda gpu: _milliwatts(gpu, "power_draw", "average_power_draw", "instant_power_draw"),
    "POWER_INSTANT": lambda gpu: _milliwatts(gpu, "instant_power_draw"),
    "PowerManagementLimit": lambda gpu: _milliwatts(gpu, "requested_power_limit", "power_limit"),
    "PowerManagementDefaultLimit": lambda gpu: _milliwatts(gpu, "default_power_limit"),
    "EnforcedPowerLimit": lambda gpu: _milliwatts(gpu, "current_power_limit", "enforced_power_limit"),
    "PowerManagementLimitConstraints": lambda gpu: (
        _milliwatts(gpu, "min_power_limit"),
        _milliwatts(gpu, "max_power_limit"),
    ),
    # Use
    "UtilizationRates": lambda gpu: gpu.members({"gpu": "utilization/gpu_util", "memory": "utilization/memory_util"}),
    "EncoderUtilization": lambda gpu: (gpu.number("utilization/encoder_util"), NOT_AVAILABLE),
    "DecoderUtilization": lambda gpu: (gpu.number("utilization/decoder_util"), NOT_AVAILABLE),
    "ComputeRunningProcesses_v3": partial(_processes, "C"),
    "GraphicsRunningProcesses_v3": partial(_processes, "G"),
    # PCIe
    "PcieThroughput": lambda gpu, way: gpu.number(f"pci/{_one_of(('tx_util', 'rx_util'), way)}"),
    "PcieReplayCounter": _number("pci/replay_counter"),
    "MaxPcieLinkGeneration": _number(f"{_LINK}/pcie_gen/max_link_gen"),
    "CurrPcieLinkGeneration": _number(f"{_LINK}/pcie_gen/current_link_gen"),
    "MaxPcieLinkWidth": _number(f"{_LINK}/link_widths/max_link_width"),
    "CurrPcieLinkWidth": _number(f"{_LINK}/link_widths/current_link_width"),
    **recorded_memory.ANSWERS,
    **recorded_fabric.ANSWERS,
}
