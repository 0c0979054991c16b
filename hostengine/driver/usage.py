"""The processes on a GPU. They are polled, since NVML's accounting needs root and changes the GPU's settings."""

import time
from typing import Any

import pynvml

from hostengine.core.fields import Missing
from hostengine.core.records import Process
from hostengine.driver.device import attempt
from hostengine.driver.mig import NO_INSTANCE

WINDOW_S = 2


def processes(handle: Any) -> tuple[Process, ...]:
    running = pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
    graphics = attempt(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)
    found = {each.pid: each for each in running + ([] if isinstance(graphics, Missing) else graphics)}
    loads = attempt(_loads, handle) if found else {}

    def process(each: Any) -> Process:
        sm, memory = (None, None) if isinstance(loads, Missing) else loads.get(each.pid, (0, 0))  # Idle, if absent.
        instance = None if each.gpuInstanceId == NO_INSTANCE else each.gpuInstanceId
        return Process(each.pid, each.usedGpuMemory, sm, memory, instance)

    return tuple(map(process, found.values()))


def _loads(handle: Any) -> dict[int, tuple[int, int] | tuple[None, None]]:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - WINDOW_S) * 1e6))
    except pynvml.NVMLError_NotFound:
        return {}
    return {
        sample.pid: (sample.smUtil, sample.memUtil) if max(sample.smUtil, sample.memUtil) <= 100 else (None, None)
        for sample in sorted(samples, key=lambda sample: sample.timeStamp)
    }
