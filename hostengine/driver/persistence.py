"""Persistence mode. NVML asks nvidia-persistenced, and says "off" when it cannot reach that daemon's socket."""

import os
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver import host

NVML_SOCKET = "/var/run/nvidia-persistenced/socket"
# Under the host's root. The second is the GPU Operator's. The last may be a link that leads out of that root.
_RUN_FOLDERS = ("run", "run/nvidia/driver/run", "var/run")
_CONTAINER_SIGNS = (".dockerenv", "run/.containerenv", "run/secrets/kubernetes.io")


def mode(handle: Any) -> Value:
    is_on = int(pynvml.nvmlDeviceGetPersistenceMode(handle))
    if not is_on and _may_miss_daemon():
        return Missing.NO_PERMISSION
    return is_on


def _may_miss_daemon() -> bool:
    for folder in _RUN_FOLDERS:
        socket = f"{host.root}/{folder}/nvidia-persistenced/socket"
        if os.path.exists(socket):
            # A mounted socket is left behind when the daemon starts again.
            return not (os.access(NVML_SOCKET, os.W_OK) and os.path.samefile(socket, NVML_SOCKET))
    # In a container that was not given the host's root, having no socket says nothing of the host.
    return any(os.path.exists(f"{host.root}/{sign}") for sign in _CONTAINER_SIGNS)
