"""Field values as DCGM's clients take them: their types, their blanks, and their entries in a buffer."""

import ctypes
import struct
from enum import IntEnum

from hostengine.core.fields import FIELDS, XID, Missing, Value
from hostengine.dcgm.framing import BODY_BYTES
from hostengine.dcgm.layouts import Struct, rows
from hostengine.dcgm.members import cut
from hostengine.dcgm.status import Status

INT32_BLANK = 0x7FFFFFF0
INT64_BLANK = 0x7FFFFFFFFFFFFFF0
FP64_BLANK = 2.0**47

GLOBAL_FIELDS = frozenset((1, 2, 3, 4, 5, 1502, 1503))  # DCGM keeps them for the node, and we for an entity.
BRAND = 51
SUPPORTED_CLOCKS = 130
POWER_PROFILE_MASKS = (165, 166, 167)
TEXT_BYTES = 256
MAX_CLOCKS = 256


class FieldType(IntEnum):
    BINARY = ord("b")
    DOUBLE = ord("d")
    INT64 = ord("i")
    STRING = ord("s")


class Blank(IntEnum):
    """What is added to a type's blank, to say why there is no value."""

    PLAIN = 0
    NOT_SUPPORTED = 2
    NOT_PERMISSIONED = 3


_BLANK_TEXTS = {
    Blank.PLAIN: b"<<<NULL>>>\0",
    Blank.NOT_SUPPORTED: b"<<<NOT_SUPPORTED>>>\0",
    Blank.NOT_PERMISSIONED: b"<<<NOT_PERM>>>\0",
}
_BLANK_OF_REASON: dict[str | None, Blank] = {
    Missing.NOT_SUPPORTED: Blank.NOT_SUPPORTED,
    Missing.NO_PERMISSION: Blank.NOT_PERMISSIONED,
}
# DCGM stores the driver's refusal as a sample, so that its blank comes with the status OK.
STATUS_OF_REASON = {
    Missing.NOT_SUPPORTED: Status.OK,
    Missing.NO_PERMISSION: Status.OK,
    Missing.TIMED_OUT: Status.TIMEOUT,
    Missing.FAILED: Status.NVML_ERROR,
    Missing.OUT_OF_RANGE: Status.NO_DATA,
    Missing.NO_SAMPLE: Status.NO_DATA,
    Missing.STALE: Status.STALE_DATA,
    Missing.LOST: Status.GPU_IS_LOST,
    Missing.HUNG: Status.GPU_IS_LOST,
    Missing.PAUSED: Status.NO_DATA,
}

_OUR_TYPES = {"int": FieldType.INT64, "float": FieldType.DOUBLE, "str": FieldType.STRING, "record": FieldType.BINARY}
# Where DCGM's type is not ours, and for the fields that we lack. All others of those are whole numbers.
_BINARY = (62, 76, 77, 91, SUPPORTED_CLOCKS, *POWER_PROFILE_MASKS, 205, 220, 362, *range(501, 514), *range(528, 532))
_DCGM_TYPES = {
    **dict.fromkeys(_BINARY, FieldType.BINARY),
    **dict.fromkeys((210, 211, 1310), FieldType.DOUBLE),
    **dict.fromkeys((520, 521, 523, 524, 532, 533, 877, 878, 1524), FieldType.STRING),
}
_NUMBER_BEFORE_4_6 = 877

_ENTRY = struct.Struct("<HBBbBHqI4x")  # The length, version, type, status, entity's kind, field, time and entity's id.
_INT64 = struct.Struct("<q")
_DOUBLE = struct.Struct("<d")
_CLOCK_SETS = struct.Struct("<2I")  # The version, and the count.
_CLOCK_SET = struct.Struct("<3I")  # The version, and the clocks of the memory and the SMs.
_MASK_BYTES = 32
SMALLEST_ENTRY = _ENTRY.size + _INT64.size


def is_served(field: int) -> bool:
    """Records are for modules only. One of them lists the processes, which not every reader may see."""
    return field in FIELDS and FIELDS[field].type != "record"


def type_of(field: int, is_before_4_6: bool = False) -> FieldType:
    if field in _DCGM_TYPES and not (is_before_4_6 and field == _NUMBER_BEFORE_4_6):
        return _DCGM_TYPES[field]
    return _OUR_TYPES[FIELDS[field].type] if field in FIELDS else FieldType.INT64


def blank_of(reason: str | None) -> Blank:
    return _BLANK_OF_REASON.get(reason, Blank.PLAIN)


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def buffer_bytes(name: str, message: Struct) -> int:
    """The room for entries after a message that lacks its buffer. Some structs are larger than a body may be."""
    return min(rows()[name].size, BODY_BYTES) - ctypes.sizeof(message)


def entry(pair: tuple[int, int], field: int, time_us: int, value: Value | bytes) -> bytes:
    """`pair` has the entity's kind and id, as the client gave them."""
    kind = type_of(field)
    if field == XID.id and value == 0:  # DCGM's clients take any number there for an error.
        value = Missing.NO_SAMPLE
    if isinstance(value, Missing):
        return _entry(pair, field, kind, STATUS_OF_REASON[value], time_us, _blank(field, kind, blank_of(value)))
    if isinstance(value, bytes):
        data = value
    elif kind is FieldType.INT64:
        data = _INT64.pack(int(value))
    elif kind is FieldType.DOUBLE:
        data = _DOUBLE.pack(value)
    elif kind is FieldType.STRING:
        data = cut(str(value), TEXT_BYTES) + b"\0"
    else:
        try:
            data = _clock_sets(str(value)) if field == SUPPORTED_CLOCKS else _mask(str(value))
        except (ValueError, struct.error):  # A drill can put any text there.
            return entry(pair, field, time_us, Missing.OUT_OF_RANGE)
    return _entry(pair, field, kind, Status.OK, time_us, data)


def refused_entry(pair: tuple[int, int], field: int, status: Status, is_before_4_6: bool = False) -> bytes:
    """For what has not been read at all, such as a field that we lack or an unknown entity."""
    kind = type_of(field, is_before_4_6)
    if field == BRAND and status is Status.BADPARAM:  # `dcgmi` knows an unknown GPU only by its empty brand.
        return _entry(pair, field, kind, status, 0, b"\0")
    blank = Blank.NOT_SUPPORTED if status is Status.NOT_SUPPORTED else Blank.PLAIN
    return _entry(pair, field, kind, status, 0, _blank(field, kind, blank))


def _entry(pair: tuple[int, int], field: int, kind: FieldType, status: Status, time_us: int, data: bytes) -> bytes:
    return _ENTRY.pack(_ENTRY.size + len(data), 1, kind, status, pair[0] & 0xFF, field, time_us, pair[1]) + data


def _blank(field: int, kind: FieldType, blank: Blank) -> bytes:
    if kind is FieldType.INT64:
        return _INT64.pack(INT64_BLANK + blank)
    if kind is FieldType.DOUBLE:
        return _DOUBLE.pack(FP64_BLANK + blank)
    if kind is FieldType.STRING:
        return _BLANK_TEXTS[blank]
    if field in POWER_PROFILE_MASKS:
        return INT32_BLANK.to_bytes(4, "little") * (_MASK_BYTES // 4)
    return _clock_sets("") if field == SUPPORTED_CLOCKS else bytes(8)


def _clock_sets(text: str) -> bytes:
    """From `MEMORY,SM MEMORY,SM`. The client's struct has no room for more than the first 256."""
    pairs = text.split()[:MAX_CLOCKS]
    head = _CLOCK_SETS.pack(_CLOCK_SETS.size + MAX_CLOCKS * _CLOCK_SET.size | 1 << 24, len(pairs))
    return head + b"".join(_CLOCK_SET.pack(_CLOCK_SET.size | 1 << 24, *map(int, pair.split(","))) for pair in pairs)


def _mask(text: str) -> bytes:
    """From the numbers of the bits that are set."""
    mask = bytearray(_MASK_BYTES)
    for bit in map(int, text.removeprefix("None").split()):
        if not 0 <= bit < 8 * _MASK_BYTES:
            raise ValueError(bit)
        mask[bit // 8] |= 1 << bit % 8
    return bytes(mask)
