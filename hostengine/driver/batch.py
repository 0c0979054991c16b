"""The fields that NVML serves many to a call."""

from collections.abc import Sequence
from typing import Any

import pynvml

from hostengine.core.fields import Missing, Value
from hostengine.driver.device import reason_for

ALL_LINKS = 0xFFFFFFFF  # As a scope.

_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))  # By valueType.
_SMALLEST_DOUBLE_BITS = 2**52


def read_batch(handle: Any, ids: Sequence[int | tuple[int, int]]) -> list[Value]:
    return [_value(entry) for entry in pynvml.nvmlDeviceGetFieldValues(handle, ids)]


def _value(entry: Any) -> Value:
    # The call succeeds when an entry fails, and leaves junk in it.
    if status := entry.nvmlReturn:
        return reason_for(status)
    member = _MEMBERS.get(entry.valueType)
    if not member or not entry.timestamp:  # Some drivers leave an ECC entry untouched.
        return Missing.FAILED
    if member == "dVal" and entry.value.ullVal < _SMALLEST_DOUBLE_BITS:
        member = "ullVal"  # Some drivers call an integer a double.
    value: Value = getattr(entry.value, member)
    return Missing.OUT_OF_RANGE if member == "uiVal" and value == 2**32 - 1 else value
