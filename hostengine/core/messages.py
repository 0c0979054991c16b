"""What the engine and the driver process say to each other. GPUs go by bus id, and fields by id."""

import pickle
import struct
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from hostengine.core.field_table import Missing, Value

CALL_DEADLINE_S = 4
HEARTBEAT_S = 1
GATHER_S = 0.1  # This far into each second comes the heartbeat, which brings that second's readings.
SERIAL_FLAG = "--serial"
ROOT_FLAG = "--driver-root="

Orders = Mapping[str, Mapping[int, float]]
"""The GPUs to open, and the interval of each field to read on them."""

SettingValue = bool | int | float | str | tuple[int, int]
Setting = tuple[str, SettingValue]


class Request(NamedTuple):
    """Make this setting, if there is one, and then read these fields once."""

    number: int
    bus_id: str
    expires: float  # Nobody waits for it after this, so it must not be carried out.
    fields: tuple[int, ...]
    setting: Setting | None = None
    is_thorough: bool = False  # Also the slow fields are read again.


class Reply(NamedTuple):
    number: int
    bus_id: str
    time: float
    values: Mapping[int, Value]
    refusal: tuple[Missing, str] | None = None  # Why the setting was not made.


class Identity(NamedTuple):
    uuid: str
    name: str | None
    nvml_index: int | None
    minor: int | None


class Ready(NamedTuple):
    version: str
    has_gpus: bool = False


class DriverCause(StrEnum):
    """The reasons for a driver's state that code acts on. A `reason` is prose for people, and is never compared."""

    STARTING = "starting"
    VERSION_MISMATCH = "version_mismatch"


class InitFailed(NamedTuple):
    reason: str
    cause: DriverCause | None = None


class LibraryChanged(NamedTuple):
    """The library on disk is no longer the one that this process loaded."""


class Heartbeat(NamedTuple):
    stuck: tuple[str, ...]  # GPUs with a call that is past its deadline.


class Entered(NamedTuple):
    """From a process that reads one GPU at a time: a crash before the next Readings or Lost is this GPU's fault."""

    bus_id: str


class Identified(NamedTuple):
    bus_id: str
    identity: Identity


class Readings(NamedTuple):
    bus_id: str
    time: float
    lag: float  # From when they were due until they were read.
    values: Mapping[int, Value]
    is_warm: bool = True  # Every kind of call has been made: rates take two readings.
    instances: Mapping[str, Mapping[int, Value]] = {}  # By the key of each MIG GPU instance.


class Lost(NamedTuple):
    bus_id: str
    reason: str
    is_out_of_reach: bool = False  # The process is not allowed the card, which says nothing against it.


class Xid(NamedTuple):
    bus_id: str
    time: float
    code: int
    instance: int | None = None


Message = Ready | InitFailed | LibraryChanged | Heartbeat | Entered | Identified | Readings | Reply | Lost | Xid

LENGTH = struct.Struct("=I")
# These come every second, so they travel as plain tuples after their position here. Pickle would import their class.
_ROUTINE = (Readings, Heartbeat)


def next_heartbeat(now: float) -> float:
    return now - (now - GATHER_S) % HEARTBEAT_S + HEARTBEAT_S


def frame(*messages: Message | Orders | Request) -> bytes:
    # Pickle is safe here: both ends are this program, and the socket pair has no name.
    plain = [(_ROUTINE.index(type(each)), *each) if type(each) in _ROUTINE else each for each in messages]
    body = pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray) -> list[object]:
    """Take every whole message off the front of the buffer."""
    messages: list[object] = []
    while len(buffer) >= LENGTH.size:
        end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            break
        for each in pickle.loads(buffer[LENGTH.size : end]):
            messages.append(_ROUTINE[each[0]]._make(each[1:]) if type(each) is tuple else each)
        del buffer[:end]
    return messages
