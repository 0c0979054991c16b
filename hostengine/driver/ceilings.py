"""The most that a card can do, by the names in the field table: in watts, MHz, seconds a second, or bytes a second.

Each leaves wide room above the card's rating, since a true reading must never be dropped.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.driver import nvlink
from hostengine.driver.batch import read_batch
from hostengine.driver.versions import newer_or_older

ROOM = 2  # Power overshoots for moments, and a counter that is updated late rises twice as fast in the next window.
CLOCK_ROOM = 1.5  # Boost and offsets pass the stated maximum.
_PCIE_3_BYTES_S = 16e9  # On 16 lanes, each way. Each generation doubles it.
_NVLINK_BYTES_S = {6: 25e9, 7: 25e9, 8: 25e9, 9: 25e9, 10: 50e9}  # On one link, each way, by compute capability.


def _power(handle: Any) -> float:
    """Not from the limit in force: the draw takes time to follow a cap that was lowered."""
    milliwatts: int = newer_or_older(_highest_limit, pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
    return ROOM * milliwatts / 1000


def _highest_limit(handle: Any) -> int:
    return int(pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)[1])


def _clock(kind: int, handle: Any) -> float:
    return CLOCK_ROOM * int(pynvml.nvmlDeviceGetMaxClockInfo(handle, kind))


def _pcie(handle: Any) -> float:
    generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
    doublings = min(max(int(generation) - 3, 0), 16)  # A virtual machine may be shown too old a generation.
    return ROOM * _PCIE_3_BYTES_S * 2.0**doublings


def _one_link(handle: Any) -> float:
    major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return ROOM * _NVLINK_BYTES_S.get(major, inf)


def _all_links(handle: Any) -> float:
    numbers = nvlink.numbers(handle)
    return inf if isinstance(numbers, Missing) else len(numbers) * _one_link(handle)


def _c2c(handle: Any) -> float:
    entries = [(pynvml.NVML_FI_DEV_C2C_LINK_COUNT, 0), (pynvml.NVML_FI_DEV_C2C_LINK_GET_MAX_BW, 0)]
    links, megabytes_s = read_batch(handle, entries)
    return inf if isinstance(links, str) or isinstance(megabytes_s, str) else ROOM * links * megabytes_s * 1e6


CEILINGS: dict[str, Callable[[Any], float]] = {
    "power": _power,
    "sm_clock": partial(_clock, pynvml.NVML_CLOCK_SM),
    "memory_clock": partial(_clock, pynvml.NVML_CLOCK_MEM),
    "video_clock": partial(_clock, pynvml.NVML_CLOCK_VIDEO),
    "time": lambda handle: ROOM,
    "slot": lambda handle: inf,
    "pcie": _pcie,
    "link": _one_link,
    "link_both_ways": lambda handle: 2 * _one_link(handle),
    "links": _all_links,
    "links_both_ways": lambda handle: 2 * _all_links(handle),
    "c2c": _c2c,
}
