"""A GPU's MIG instances. No handle to one is kept: NVML gives it to another instance when the layout changes."""

from collections.abc import Iterator
from ctypes import byref, c_uint
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.core.records import ComputeSlice, GpuSlice, Layout
from hostengine.driver.device import attempt

NO_INSTANCE = 0xFFFFFFFF
_MIG_OFF = Layout()


def layout(handle: Any) -> Layout:
    if not pynvml.nvmlDeviceGetMigMode(handle)[0]:
        return _MIG_OFF
    capacity = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    # Only root can list GPU instances. Other users find those that have a compute instance, as its parent.
    listed = attempt(lambda: list(_gpu_instances(handle)))
    known: list[GpuSlice] = [] if isinstance(listed, Missing) else listed
    profiles = {each.nvml_id: each.profile for each in known}
    starts = {each.nvml_id: each.start for each in known}
    compute: dict[int, list[ComputeSlice]] = {}
    for position in range(capacity):
        try:
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
            parent = pynvml.nvmlDeviceGetGpuInstanceId(device)
            nvml_id = pynvml.nvmlDeviceGetComputeInstanceId(device)
            profile = _profile(pynvml.nvmlDeviceGetName(device))
            uuid = pynvml.nvmlDeviceGetUUID(device)
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):  # Empty, or destroyed just now.
            continue
        compute.setdefault(parent, []).append(ComputeSlice(nvml_id, profile, uuid, position))
        profiles.setdefault(parent, profile.rpartition("c.")[2])  # 1c.3g.40gb is a part of 3g.40gb.
    slices = []
    for number in sorted(profiles):
        compute_slices = tuple(sorted(compute.get(number, ())))
        slices.append(GpuSlice(number, profiles[number], compute_slices, starts.get(number)))
    return Layout(capacity, tuple(slices))


def handle_of(gpu: Any, instance: GpuSlice) -> Any:
    """A handle that gives the GPU instance's memory, or the Missing that says why there is none."""
    if not instance.compute:
        return Missing.NOT_SUPPORTED
    device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, instance.compute[0].position)
    return device if pynvml.nvmlDeviceGetUUID(device) == instance.compute[0].uuid else Missing.FAILED


def _gpu_instances(handle: Any) -> Iterator[GpuSlice]:
    for number in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        profile = attempt(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, number)
        if not isinstance(profile, Missing):
            found = (pynvml.c_nvmlGpuInstance_t * profile.instanceCount)()
            count = c_uint()
            pynvml.nvmlDeviceGetGpuInstances(handle, profile.id, found, byref(count))
            for instance in found[: count.value]:
                info = pynvml.nvmlGpuInstanceGetInfo(instance)
                yield GpuSlice(info.id, _profile(profile.name), start=info.placement.start)


def _profile(name: str) -> str:
    return name.rpartition("MIG ")[2]
