"""From a command's bytes to those of its reply."""

import ctypes
from functools import reduce

from pydantic import ValidationError

from hostengine.core.errors import Refusal
from hostengine.dcgm import commands as commands
from hostengine.dcgm.declaration import COMMANDS, Command, DcgmModule, Request, served_modules
from hostengine.dcgm.framing import BODY_BYTES, COMMAND_HEADER
from hostengine.dcgm.layouts import Struct, layout
from hostengine.dcgm.names import NAMES
from hostengine.dcgm.refusals import Refusals
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status, status_of


async def answer(session: Session, refusals: Refusals, request_id: int, body: bytearray) -> tuple[Status, bytearray]:
    """Returns the header's status and the reply's body."""
    length, module, subcommand, _, _, version = COMMAND_HEADER.unpack_from(body)
    name = NAMES.get((module, subcommand), "unknown")
    command = COMMANDS.get((module, subcommand), {}).get(version)
    if command is None:
        status = why_unserved(module, subcommand)
        cause = f"version {version >> 24} of module {module}'s subcommand {subcommand} is not served"
        refusals.report(session.caller, name, status, cause)
        return status, body
    kind = layout(command.struct, command.has_buffer)
    size = ctypes.sizeof(kind)
    if length != len(body) or length < size or (length > size and not command.has_buffer):
        refusals.report(session.caller, name, Status.BADPARAM, "its length is wrong")
        return Status.BADPARAM, body
    reply = body[:size] if command.has_buffer else body
    message = kind.from_buffer(reply)
    status, buffer = await _run(session, refusals, name, command, Request(request_id, command.version, message))
    if command.result:
        _set_member(message, command.result, status)
        if status is not Status.NO_PERMISSION:
            status = Status.OK
    if command.has_buffer:
        message.header.length = size + len(buffer)
        return status, reply + buffer
    return status, reply


def why_unserved(module: int, subcommand: int) -> Status:
    if (module, subcommand) in COMMANDS:
        return Status.VER_MISMATCH
    if module not in served_modules():
        return Status.MODULE_NOT_LOADED if module <= max(DcgmModule) else Status.BADPARAM
    return Status.NOT_SUPPORTED if (module, subcommand) in NAMES else Status.FUNCTION_NOT_FOUND


async def _run(
    session: Session, refusals: Refusals, name: str, command: Command, request: Request
) -> tuple[Status, bytes]:
    try:
        buffer = await command.handler(session, request) or b""
        if ctypes.sizeof(request.message) + len(buffer) > BODY_BYTES:
            raise Failure(Status.INSUFFICIENT_SIZE)
        return Status.OK, buffer
    except Refusal as refusal:
        status = status_of(refusal)
        refusals.report(session.caller, name, status, str(refusal))
    except ValidationError as error:
        status = Status.BADPARAM
        refusals.report(session.caller, name, status, error.errors()[0]["msg"])
    except Failure as failure:
        status = failure.status
        refusals.count(name, status)
    except Exception:
        status = Status.GENERIC_ERROR
        refusals.report_exception(session.caller, name)
    return status, b""


def _set_member(message: Struct, path: str, value: int) -> None:
    *parents, name = path.split(".")
    setattr(reduce(getattr, parents, message), name, value)
