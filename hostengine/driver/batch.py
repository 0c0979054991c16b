"""NVML's call for many fields at once."""

import struct
from collections.abc import Sequence
from ctypes import byref, c_int
from itertools import starmap
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver.device import attempt, reason_for
from hostengine.driver.direct import find_function

ALL_LINKS = 0xFFFFFFFF  # As a scope. nvml.h promises it only for the throughput fields.
UNTOUCHED = Missing.NO_SAMPLE  # The call succeeded, and wrote nothing to the entry.

Entry = tuple[int, int]  # NVML's id of a field, and its scope.

# Two views of an nvmlFieldValue_t. They are faster than pynvml's, which runs Python code for each attribute.
_REQUEST = struct.Struct("=II32x")  # Its id and scope.
_ANSWER = struct.Struct("=8xq8xIIQ")  # Its time, type, status and the bits of its value.
_BITS = struct.Struct("=Q")
_DOUBLE = pynvml.NVML_VALUE_TYPE_DOUBLE
_UNSIGNED = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
_UNSIGNED_64 = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
_FORMATS = dict(enumerate("dIQQqiH"))  # By type.
_SMALLEST_DOUBLE_BITS = 2**52


class Batch:
    """One call, with a buffer that serves every read."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self._function = find_function("nvmlDeviceGetFieldValues")
        self._request = b"".join(starmap(_REQUEST.pack, entries))
        self._buffer = bytearray(self._request)
        values = (pynvml.c_nvmlFieldValue_t * len(entries)).from_buffer(self._buffer)
        self._arguments = (c_int(len(entries)), byref(values))

    def read(self, handle: Any) -> list[Value]:
        """Raises pynvml's errors."""
        self._buffer[:] = self._request  # Or an entry that the driver leaves untouched would keep its last value.
        if failure := self._function(handle, *self._arguments):
            raise pynvml.NVMLError(failure)
        return [
            bits if kind == _UNSIGNED_64 and timestamp and not status else _value(timestamp, kind, status, bits)
            for timestamp, kind, status, bits in _ANSWER.iter_unpack(self._buffer)
        ]

    def read_checked(self, handle: Any) -> list[Value]:
        """One entry can fail the others, so a failure counts only once the entry has failed alone."""
        answers: list[Value] | Missing = attempt(self.read, handle)
        if isinstance(answers, Missing):
            answers = [answers] * len(self.entries)
        if Missing not in map(type, answers):
            return answers
        return [
            read_alone(handle, *entry) if isinstance(answer, Missing) else answer
            for entry, answer in zip(self.entries, answers, strict=True)
        ]


def read_together(handle: Any, entries: Sequence[Entry]) -> list[Value]:
    return Batch(entries).read(handle)


def read_alone(handle: Any, field: int, scope: int = 0) -> Value:
    answers = attempt(read_together, handle, [(field, scope)])
    answer: Value = answers if isinstance(answers, Missing) else answers[0]
    return Missing.FAILED if answer is UNTOUCHED else answer


def read_batch(handle: Any, entries: Sequence[Entry]) -> list[Value]:
    return Batch(entries).read_checked(handle)


def _value(timestamp: int, kind: int, status: int, bits: int) -> Value:
    if status:  # The call succeeds when an entry fails, and leaves junk in it.
        return reason_for(status)
    if not timestamp:
        return UNTOUCHED
    if kind not in _FORMATS:
        return Missing.FAILED
    if kind == _DOUBLE and bits < _SMALLEST_DOUBLE_BITS:  # Some drivers write an integer, and mark it as a double.
        return bits
    value: int | float = struct.unpack_from(_FORMATS[kind], _BITS.pack(bits))[0]
    return Missing.OUT_OF_RANGE if kind == _UNSIGNED and value == 2**32 - 1 else value
