"""dcgmi's exit codes: 256 plus its negative status."""

from collections.abc import Iterator
from contextlib import contextmanager

from dcgmi_py.errors import Refused


class Exit:
    PARSE_ERROR = 1
    DIAGNOSTIC_STOPPED = 190
    SPAWN_FAILED = 194
    NODE_NOT_AVAILABLE = 197
    TEST_DID_NOT_RUN = 198
    NVML_NOT_LOADED = 200
    DIAGNOSTIC_KILLED = 203
    ISOLATE = 205
    PROFILING_NOT_SUPPORTED = 220
    GROUP_IS_EMPTY = 221
    IN_USE = 222
    INSUFFICIENT_SIZE = 225
    DIAGNOSTIC_FAILED = 226
    REQUIRES_ROOT = 227
    DUPLICATE_KEY = 230
    LIMIT = 232
    UNREACHABLE = 235
    GPU_IS_LOST = 238
    NO_PERMISSION = 239
    NO_DATA = 242
    TIMEOUT = 245
    NOT_SUPPORTED = 250
    NOT_CONFIGURED = 251
    GENERIC_ERROR = 253
    BAD_USAGE = 254
    BAD_PARAMETER = 255


_BY_CODE = {
    "attach_failed": Exit.NVML_NOT_LOADED,
    "built_in": Exit.NOT_CONFIGURED,
    "config_failed": Exit.GENERIC_ERROR,
    "detach_failed": Exit.IN_USE,
    "detached": Exit.GPU_IS_LOST,
    "in_use": Exit.IN_USE,
    "internal": Exit.GENERIC_ERROR,
    "limit": Exit.LIMIT,
    "no_answer": Exit.GPU_IS_LOST,
    "no_gpus": Exit.GROUP_IS_EMPTY,
    "no_permission": Exit.REQUIRES_ROOT,
    "not_configured": Exit.NOT_CONFIGURED,
    "not_supported": Exit.NOT_SUPPORTED,
    "operation_failed": Exit.GENERIC_ERROR,
    "storage": Exit.GENERIC_ERROR,
    "too_few_gpus": Exit.INSUFFICIENT_SIZE,
    "unauthorized": Exit.NO_PERMISSION,
    "unknown_diagnostic": Exit.NO_DATA,
    "unknown_group": Exit.NOT_CONFIGURED,
    "unknown_job": Exit.NO_DATA,
    "unknown_repair": Exit.NO_DATA,
    "unknown_recording": Exit.NO_DATA,
    "unknown_reservation": Exit.NO_DATA,
}


class Failure(Exception):
    """Ends a command with this exit code and message."""

    def __init__(self, exit: int, message: str) -> None:
        super().__init__(message)
        self.exit = exit


class ErrorExit(SystemExit):
    """Ends the process once the message has been printed. A command that writes only JSON puts it into that."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code)
        self.message = message


def not_started(program: str, error: OSError) -> Failure:
    """With the exit code that a shell gives: 127 if the program is not found, and else 126."""
    return Failure(127 if isinstance(error, FileNotFoundError) else 126, f"cannot run {program}: {error.strerror}")


def exit_for(code: str) -> int:
    return _BY_CODE.get(code, Exit.BAD_PARAMETER)


@contextmanager
def exiting_with(**exits: int) -> Iterator[None]:
    """For a command in which dcgmi gives some refusals another exit code than their usual one."""
    try:
        yield
    except Refused as refusal:
        raise Failure(exits.get(refusal.code) or exit_for(refusal.code), str(refusal)) from None
