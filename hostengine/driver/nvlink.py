"""Sources in the field table that concern a GPU's NVLinks."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.core.host import parse_bus_id
from hostengine.core.records import Link
from hostengine.driver.batch import ALL_LINKS, Batch, read_alone
from hostengine.driver.device import attempt
from hostengine.driver.prepared import Call, prepare

_NO_ERRORS = 0xFFF  # 15e-255, which is how NVML packs a ratio of zero.


class Links:
    """Asks for each link's state at every read, and for its far end only when it has come up."""

    def __init__(self) -> None:
        self._last: tuple[Link, ...] = ()
        self._state_calls: list[Call] = []  # One for each link, while all are up and their far ends known.

    def read(self, handle: Any) -> tuple[Link, ...] | Missing:
        count = _count(handle)
        if count == len(self._last) == len(self._state_calls) and attempt(self._are_all_active, handle) is True:
            return self._last
        self._state_calls = []
        states = _states(handle, count)
        if isinstance(states, Missing):
            self._last = ()
            return states
        placed = {link.number: link for link in self._last if _is_placed(link)}
        self._last = tuple(
            placed[number] if state is True and number in placed else _link(handle, number, state)
            for number, state in states.items()
        )
        if all(map(_is_placed, self._last)):
            self._state_calls = [prepare("nvmlDeviceGetNvLinkState", number) for number in states]
        return self._last

    def _are_all_active(self, handle: Any) -> bool:
        return all(call(handle) for call in self._state_calls)


class Traffic:
    """The KiB sent and received so far."""

    def __init__(self, link: int = ALL_LINKS) -> None:
        counters = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
        self._batch = Batch([(counter, link) for counter in counters])

    def read(self, handle: Any) -> Value:
        sent, received = self._batch.read_checked(handle)
        if isinstance(sent, str):
            return sent
        return received if isinstance(received, str) else sent + received


def numbers(handle: Any) -> range | Missing:
    """Every number that one of the GPU's links may have."""
    count = _count(handle)
    states = _states(handle, count)
    if isinstance(states, Missing):
        return states
    end = max(states, default=-1) + 1
    if not isinstance(count, Missing):
        end = max(end, count)
    return range(end) if end else Missing.NOT_SUPPORTED


def total(handle: Any, by_link: Sequence[Value]) -> Value:
    if Missing not in map(type, by_link):
        return sum(map(int, by_link))
    counts = _usable(handle, by_link)
    return counts if isinstance(counts, Missing) else sum(counts.values())


def worst_packed(handle: Any, by_link: Sequence[Value]) -> int | Missing:
    """The links' worst error ratio, as NVML packs it. A link that is down carries nothing, so it does not count."""
    words = _usable(handle, by_link)
    if isinstance(words, Missing):
        return words
    for number in sorted(words, key=lambda number: _unpack(words[number]), reverse=True):
        if _is_up(handle, number) is not False:
            return words[number]
    return Missing.NOT_SUPPORTED


def worst_ratio(handle: Any, by_link: Sequence[Value]) -> Value:
    word = worst_packed(handle, by_link)
    return word if isinstance(word, Missing) else _unpack(word)


def _unpack(word: int) -> float:
    mantissa = word >> 8 & 0xF
    exponent = word & 0xFF
    # Parsed from text, because mantissa * 10**-exponent can round to just above a limit that it equals.
    return 0.0 if word == _NO_ERRORS else float(f"{mantissa}e-{exponent}")


def _usable(handle: Any, by_link: Sequence[Value]) -> dict[int, int] | Missing:
    """The links' values, by number. A link that is down may have none, but one that is up must not go unseen."""
    values = {}
    for number, value in enumerate(by_link):
        if not isinstance(value, str):
            values[number] = int(value)
        elif value is not Missing.NOT_SUPPORTED and _is_up(handle, number) not in (False, Missing.NOT_SUPPORTED):
            return Missing(value)
    return values or Missing.NOT_SUPPORTED


def _count(handle: Any) -> int | Missing:
    count = read_alone(handle, pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT)
    return count if isinstance(count, Missing) else min(int(count), int(pynvml.NVML_NVLINK_MAX_LINKS))


def _states(handle: Any, count: int | Missing) -> dict[int, bool | Missing] | Missing:
    """By number, of the links that exist. Their numbers may have gaps, and the driver may not count them."""
    if isinstance(count, Missing) and count is not Missing.NOT_SUPPORTED:
        return count
    states: dict[int, bool | Missing] = {}
    for number in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if len(states) == count:
            break
        state = _is_up(handle, number)
        is_counted = not isinstance(count, Missing) and number < count
        if not isinstance(state, Missing) or (is_counted and state is not Missing.NOT_SUPPORTED):
            states[number] = state
    return count if isinstance(count, Missing) and not states else states


def _is_up(handle: Any, number: int) -> bool | Missing:
    state = attempt(pynvml.nvmlDeviceGetNvLinkState, handle, number)
    if isinstance(state, Missing):
        return state
    if state:
        return True
    # An idle Blackwell link may sleep, which the call above reports as down.
    return bool(read_alone(handle, pynvml.NVML_FI_DEV_NVLINK_GET_STATE, number) == pynvml.NVML_NVLINK_STATE_SLEEP)


def _is_placed(link: Link) -> bool:
    return link.is_switched or link.remote is not None


@cache  # An object that all GPUs share is pickled once for all of them.
def _switched_link(number: int) -> Link:
    return Link(number, True, is_switched=True)


def _link(handle: Any, number: int, is_up: bool | Missing) -> Link:
    if isinstance(is_up, Missing):
        return Link(number, None)
    if not is_up:
        return Link(number, False)
    kind = attempt(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, number)
    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return _switched_link(number)
    remote = attempt(lambda: pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, number).busId)
    return Link(number, True, None if isinstance(remote, Missing) else parse_bus_id(remote))
