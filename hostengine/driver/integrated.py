"""GPUs that are part of the host's own chip, as on GB10 and Jetson. They have no memory or slot of their own."""

import re
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.driver.device import attempt

# NVML has no call for it. No card has the compute capability of Xavier, Orin, Thor (two numbers) or GB10.
_CAPABILITIES = {(7, 2), (8, 7), (10, 1), (11, 0), (12, 1)}
_NAMES = re.compile(r"\b(Orin|Thor|GB10)\b")


def is_integrated(handle: Any) -> bool:
    if _NAMES.search(pynvml.nvmlDeviceGetName(handle)):
        return True
    capability = attempt(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return not isinstance(capability, Missing) and tuple(capability) in _CAPABILITIES
