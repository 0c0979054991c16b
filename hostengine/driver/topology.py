"""Sources in the field table that place a GPU among the CPUs and the other GPUs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import c_int64
from functools import partial
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.core.records import PATHS, Place
from hostengine.driver.device import NVML_ERRORS, Device, attempt

CPU_WORDS = 64  # Of 64 CPUs each.
MASK_WORDS = 4
UNSUPPORTED = -1  # In place of a peer's bit.

_LEVELS = ("INTERNAL", "SINGLE", "MULTIPLE", "HOSTBRIDGE", "NODE", "SYSTEM")
_PATHS = {getattr(pynvml, f"NVML_TOPOLOGY_{level}"): path for level, path in zip(_LEVELS, PATHS, strict=True)}


def place(handle: Any) -> Place:
    words = attempt(pynvml.nvmlDeviceGetCpuAffinity, handle, CPU_WORDS)
    cpus = None if isinstance(words, Missing) else _cpus_in(words)
    levels = _ask_peers(handle, lambda peer: pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, peer))
    paths = {bus: _PATHS[level] for bus, level in levels if level in _PATHS}
    nvlink_statuses = dict(_ask_peers(handle, partial(_nvlink_status, handle)))
    return Place(cpus or None, paths, nvlink_statuses)


def _cpus_in(words: Any) -> tuple[int, ...]:
    return tuple(cpu for cpu in range(64 * CPU_WORDS) if (words[cpu // 64] >> (cpu % 64)) & 1)


def nvlink_peers(handle: Any) -> Value:
    """A mask of the GPUs that this one reaches over NVLink, by NVML's index."""

    def bit(peer: Any) -> int:
        try:
            is_reached = _nvlink_status(handle, peer) == pynvml.NVML_P2P_STATUS_OK
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
            return UNSUPPORTED
        index: int = pynvml.nvmlDeviceGetIndex(peer)
        return 1 << index if is_reached else 0

    bits = [found for _, found in _ask_peers(handle, bit)]
    if UNSUPPORTED in bits:
        return Missing.NOT_SUPPORTED
    return sum(bits) if bits or pynvml.nvmlDeviceGetCount() < 2 else Missing.FAILED


def cpu_mask(handle: Any) -> list[int]:
    return _signed(pynvml.nvmlDeviceGetCpuAffinity(handle, MASK_WORDS))


def memory_mask(handle: Any) -> list[int]:
    return _signed(pynvml.nvmlDeviceGetMemoryAffinity(handle, MASK_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE))


def _nvlink_status(handle: Any, peer: Any) -> int:
    return int(pynvml.nvmlDeviceGetP2PStatus(handle, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK))


def _signed(words: Any) -> list[int]:
    return [c_int64(word).value for word in words]


def _ask_peers(handle: Any, question: Callable[[Any], int]) -> Iterator[tuple[str, int]]:
    for bus_id, peer in list(Device.answering.items()):
        # An error may be the peer's, so it must not count against this GPU.
        if peer.handle is not handle and not peer.is_stuck:
            with suppress(*NVML_ERRORS):
                yield bus_id, question(peer.handle)
