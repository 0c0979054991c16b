"""The calls on one GPU that do more than give an answer from the table. Each returns its status."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from hostengine.sim import mig
from hostengine.sim.gpu import SimulatedGpu
from hostengine.sim.modelled_gpu import ModelledGpu
from hostengine.sim.nvml.answers import answer
from hostengine.sim.nvml.arguments import fail, fill, fill_list, handle_number, value_of, write_handle
from hostengine.sim.nvml.batch import field_values

MIG_HANDLES = 100  # The handle of a GPU's Nth MIG device is that of the GPU, plus N + 1 times this.

CALLS: dict[str, Callable[..., int]] = {"nvmlDeviceGetFieldValues": field_values}


def call(name: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    return lambda function: CALLS.setdefault(f"nvmlDevice{name}", function)


@call("GetSupportedMemoryClocks")
def memory_clocks(gpu: SimulatedGpu, count: Any, clocks: Any) -> int:
    return fill_list(count, clocks, answer(gpu, "SupportedMemoryClocks"))


@call("GetSupportedGraphicsClocks")
def graphics_clocks(gpu: SimulatedGpu, memory_mhz: Any, count: Any, clocks: Any) -> int:
    return fill_list(count, clocks, answer(gpu, "SupportedGraphicsClocks", value_of(memory_mhz)))


@call("ValidateInforom")
def validate_inforom(gpu: SimulatedGpu) -> int:
    return fill([], answer(gpu, "ValidateInforom"))


@call("GetComputeRunningProcesses_v3")
def compute_processes(gpu: SimulatedGpu, count: Any, found: Any) -> int:
    return fill_list(count, found, answer(gpu, "ComputeRunningProcesses_v3"))


@call("GetGraphicsRunningProcesses_v3")
def graphics_processes(gpu: SimulatedGpu, count: Any, found: Any) -> int:
    return fill_list(count, found, answer(gpu, "GraphicsRunningProcesses_v3"))


@call("GetProcessUtilization")
def process_loads(gpu: SimulatedGpu, found: Any, count: Any, since: Any) -> int:
    if not isinstance(gpu, ModelledGpu):
        return fail("NOT_SUPPORTED")
    if gpu.card.mig is not None or not gpu.pids:
        return fail("NOT_FOUND" if gpu.card.mig is None else "NOT_SUPPORTED")
    loads = {"smUtil": gpu.between(0, 100) // len(gpu.pids), "memUtil": gpu.between(0, 60) // len(gpu.pids)}
    return fill_list(count, found, [{"pid": pid, **loads} for pid in gpu.pids])


@call("GetMigDeviceHandleByIndex")
def mig_device(gpu: SimulatedGpu, position: Any, handle: Any) -> int:
    if value_of(position) >= len(gpu.mig_devices):
        return fail("NOT_FOUND")
    return write_handle(handle, gpu.index + MIG_HANDLES * (value_of(position) + 1))


@call("GetGpuInstanceProfileInfoV")
def mig_profile(gpu: SimulatedGpu, number: Any, info: Any) -> int:
    if gpu.card.mig is None or number >= len(mig.PROFILES):
        return fail("NOT_SUPPORTED")
    name, slices = list(mig.PROFILES.items())[number]
    return fill([info], {"id": number, "name": f"MIG {name}", "instanceCount": mig.SLICES // slices})


@call("GetGpuInstances")
def gpu_instances(gpu: SimulatedGpu, profile: int, handles: Any, count: Any) -> int:
    if not gpu.world.is_root:
        return fail("NO_PERMISSION")
    numbers = []
    start = 0
    for number, (name, _) in enumerate(gpu.card.mig or (), 1):
        if name == list(mig.PROFILES)[profile]:
            numbers.append(number + start * MIG_HANDLES)
        start += mig.PROFILES[name]
    (ctypes.c_void_p * len(numbers)).from_buffer(handles)[:] = [number + 1 for number in numbers]
    return fill([count], len(numbers))


def gpu_instance_info(handle: Any, info: Any) -> int:
    start, number = divmod(handle_number(handle), MIG_HANDLES)
    return fill([info], {"id": number, "placement": (start, 0)})


def _power_limit(gpu: SimulatedGpu, milliwatts: int) -> dict[str, int] | None:
    bounds = answer(gpu, "PowerManagementLimitConstraints")
    taken = min(milliwatts, gpu.fault("power_limit_cap") * 1000 or milliwatts)
    return {"power_limit_mw": taken} if isinstance(bounds, tuple) and bounds[0] <= milliwatts <= bounds[1] else None


def _application_clocks(gpu: SimulatedGpu, memory: int, sm: int) -> dict[str, int] | None:
    memory_clocks = answer(gpu, "SupportedMemoryClocks")
    sm_clocks = answer(gpu, "SupportedGraphicsClocks", memory)
    has_memory = isinstance(memory_clocks, list) and memory in memory_clocks
    has_sm = isinstance(sm_clocks, list) and sm in sm_clocks
    return {"application_mhz": sm} if has_memory and has_sm else None


def _can_answer(name: str, *inputs: int) -> Callable[[SimulatedGpu], bool]:
    return lambda gpu: isinstance(answer(gpu, name, *inputs), int | tuple)


def _has_application_clocks(gpu: SimulatedGpu) -> bool:
    if isinstance(gpu, ModelledGpu):
        return gpu.has("serial")  # Of the models, those with a serial number are the ones that have them.
    return _can_answer("ApplicationsClock", nvml.NVML_CLOCK_MEM)(gpu)


_has_clocks = _can_answer("MaxClockInfo", nvml.NVML_CLOCK_SM)

# By the function's name after "nvmlDevice": whether the card supports it, and what it sets. None is a bad argument,
# and a clock of 0 is the default.
SETTERS: dict[str, tuple[Callable[[SimulatedGpu], bool], Callable[..., dict[str, int] | None]]] = {
    "SetPowerManagementLimit": (_can_answer("PowerManagementLimitConstraints"), _power_limit),
    "SetApplicationsClocks": (_has_application_clocks, _application_clocks),
    "ResetApplicationsClocks": (_has_application_clocks, lambda gpu: {"application_mhz": 0}),
    "SetGpuLockedClocks": (_has_clocks, lambda gpu, low, high: {"locked_mhz": high} if low <= high else None),
    "ResetGpuLockedClocks": (_has_clocks, lambda gpu: {"locked_mhz": 0}),
    "SetComputeMode": (_can_answer("ComputeMode"), lambda gpu, mode: {"compute_mode": mode}),
    "SetPersistenceMode": (_can_answer("PersistenceMode"), lambda gpu, is_on: {"persistence": is_on}),
    "SetEccMode": (_can_answer("ECC_CURRENT"), lambda gpu, is_on: {"ecc_pending": is_on}),
}
