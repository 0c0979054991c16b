"""Sources in the field table that concern a GPU's NVLinks."""

from collections.abc import Sequence
from typing import Any

import pynvml

from hostengine.core.fields import Missing, Value
from hostengine.core.host import parse_bus_id
from hostengine.core.records import Link
from hostengine.driver.batch import ALL_LINKS, read_batch
from hostengine.driver.device import attempt


def links(handle: Any) -> tuple[Link, ...] | Missing:
    count = _count(handle)
    if isinstance(count, Missing):
        return count
    return tuple(link for number in range(count) if (link := _link(handle, number)))


def kib(handle: Any, link: int = ALL_LINKS) -> Value:
    counters = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
    return _sum(read_batch(handle, [(counter, link) for counter in counters]))


def total(handle: Any, field: int) -> Value:
    """For a counter that NVML gives for one link at a time."""
    count = _count(handle)
    if isinstance(count, Missing) or not count:
        return count or Missing.NOT_SUPPORTED
    values = read_batch(handle, [(field, link) for link in range(count)])
    return _sum([value for value in values if value is not Missing.NOT_SUPPORTED] or values)


def error_ratio(handle: Any, field: int) -> Value:
    (packed,) = read_batch(handle, [(field, ALL_LINKS)])
    return packed if isinstance(packed, str) else (int(packed) >> 8 & 15) * 10.0 ** -(int(packed) & 255)


def _count(handle: Any) -> int | Missing:
    (count,) = read_batch(handle, [pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT])
    return count if isinstance(count, Missing) else min(int(count), int(pynvml.NVML_NVLINK_MAX_LINKS))


def _link(handle: Any, number: int) -> Link | None:
    state = attempt(pynvml.nvmlDeviceGetNvLinkState, handle, number)
    if isinstance(state, Missing):
        return None if state is Missing.NOT_SUPPORTED else Link(number, None)
    if not state:
        return Link(number, False)
    kind = attempt(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, number)
    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return Link(number, True, is_switched=True)
    remote = attempt(lambda: pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, number).busId)
    return Link(number, True, None if isinstance(remote, Missing) else parse_bus_id(remote))


def _sum(values: Sequence[Value]) -> Value:
    total: float = 0
    for value in values:
        if isinstance(value, str):
            return value
        total += value
    return total
