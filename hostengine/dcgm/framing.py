"""The header that comes before each message."""

import struct
from enum import IntEnum

MAGIC = 0xADBCBCAD
HEADER = struct.Struct("<4Ii")  # The magic, the request's id, the body's length, its kind and the status.
COMMAND_HEADER = struct.Struct("<6I")  # The length, module, subcommand, connection id, request id and version.
BODY_BYTES = 4 * 1024 * 1024


class Kind(IntEnum):
    COMMAND = 0x300
    POLICY_NOTIFICATION = 0x400
    END_OF_NOTIFICATIONS = 0x500


def frame(request: int, kind: Kind, status: int, body: bytes | bytearray) -> bytes:
    return HEADER.pack(MAGIC, request, len(body), kind, status) + body
