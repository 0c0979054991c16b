"""The processes on a GPU. They are polled, since NVML's accounting needs root and changes the GPU's settings."""

import time
from typing import Any

import pynvml

from hostengine.core.fields import Missing
from hostengine.core.records import Process
from hostengine.driver.device import attempt

WINDOW_S = 2


def processes(handle: Any) -> tuple[Process, ...]:
    running = pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
    graphics = attempt(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)
    memory = {found.pid: found.usedGpuMemory for found in running + ([] if isinstance(graphics, Missing) else graphics)}
    loads = attempt(_loads, handle) if memory else {}
    return tuple(
        # NVML leaves out a process that was idle.
        Process(pid, size, *((None, None) if isinstance(loads, Missing) else loads.get(pid, (0, 0))))
        for pid, size in memory.items()
    )


def _loads(handle: Any) -> dict[int, tuple[int, int] | tuple[None, None]]:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - WINDOW_S) * 1e6))
    except pynvml.NVMLError_NotFound:
        return {}
    return {
        sample.pid: (sample.smUtil, sample.memUtil) if max(sample.smUtil, sample.memUtil) <= 100 else (None, None)
        for sample in sorted(samples, key=lambda sample: sample.timeStamp)
    }
