"""The fields that NVML serves many to a call."""

import struct
import sys
from collections.abc import Sequence
from typing import Any

import pynvml

from hostengine.core.fields import Missing, Value
from hostengine.driver.device import reason_for

ALL_LINKS = 0xFFFFFFFF  # As a scope.

# An nvmlFieldValue_t: its time, type, status and value. pynvml runs Python code for each attribute that is read.
_ENTRY = struct.Struct("=8xq8xII8s")
_DOUBLE, _UNSIGNED = pynvml.NVML_VALUE_TYPE_DOUBLE, pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
_FORMATS = dict(enumerate("dIQQqiH"))  # By type.
_SMALLEST_DOUBLE_BITS = 2**52


def read_batch(handle: Any, ids: Sequence[int | tuple[int, int]]) -> list[Value]:
    return [_value(*entry) for entry in _ENTRY.iter_unpack(pynvml.nvmlDeviceGetFieldValues(handle, ids))]


def _value(timestamp: int, kind: int, status: int, bits: bytes) -> Value:
    if status:  # The call succeeds when an entry fails, and leaves junk in it.
        return reason_for(status)
    if kind not in _FORMATS or not timestamp:  # Some drivers leave an ECC entry untouched.
        return Missing.FAILED
    value: int | float = struct.unpack_from(_FORMATS[kind], bits)[0]
    if kind == _DOUBLE and (integer := int.from_bytes(bits, sys.byteorder)) < _SMALLEST_DOUBLE_BITS:
        return integer  # Some drivers call an integer a double.
    return Missing.OUT_OF_RANGE if kind == _UNSIGNED and value == 2**32 - 1 else value
