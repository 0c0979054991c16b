"""From a command's bytes to those of its reply."""

import ctypes
from functools import reduce

from hostengine.core.errors import Refusal
from hostengine.dcgm import commands as commands
from hostengine.dcgm.declaration import COMMANDS, DcgmModule, Request
from hostengine.dcgm.framing import COMMAND_HEADER
from hostengine.dcgm.layouts import Struct, layout
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status, status_of


async def answer(session: Session, request_id: int, body: bytearray) -> tuple[Status, bytearray]:
    """Returns the header's status and the reply's body."""
    _, module, subcommand, _, _, version = COMMAND_HEADER.unpack_from(body)
    versions = COMMANDS.get((module, subcommand))
    if versions is None:
        return _why_unknown(module), body
    command = versions.get(version)
    if command is None:
        return Status.VER_MISMATCH, body
    kind = layout(command.struct, command.has_buffer)
    size = ctypes.sizeof(kind)
    if len(body) < size or (len(body) > size and not command.has_buffer):
        return Status.BADPARAM, body
    reply = body[:size] if command.has_buffer else body
    message = kind.from_buffer(reply)
    status = Status.OK
    buffer = None
    try:
        buffer = await command.handler(session, Request(request_id, command.version, message))
    except Refusal as refusal:
        status = status_of(refusal)
    except Failure as failure:
        status = failure.status
    if command.result:
        _set_member(message, command.result, status)
        if status is not Status.NO_PERMISSION:
            status = Status.OK
    if command.has_buffer:
        message.header.length = size + len(buffer or b"")
        return status, reply + (buffer or b"")
    return status, reply


def _why_unknown(module: int) -> Status:
    if any(module == served for served, _ in COMMANDS):
        return Status.FUNCTION_NOT_FOUND
    return Status.MODULE_NOT_LOADED if module <= max(DcgmModule) else Status.BADPARAM


def _set_member(message: Struct, path: str, value: int) -> None:
    *parents, name = path.split(".")
    setattr(reduce(getattr, parents, message), name, value)
