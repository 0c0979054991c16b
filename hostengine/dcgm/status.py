"""DCGM's return codes, and the one that each refusal becomes."""

from enum import IntEnum

from hostengine.core.errors import Code, Refusal


class Status(IntEnum):
    OK = 0
    BADPARAM = -1
    GENERIC_ERROR = -3
    NOT_CONFIGURED = -5
    NOT_SUPPORTED = -6
    NVML_ERROR = -8
    TIMEOUT = -11
    VER_MISMATCH = -12
    UNKNOWN_FIELD = -13
    NO_DATA = -14
    STALE_DATA = -15
    NOT_WATCHED = -16
    NO_PERMISSION = -17
    GPU_IS_LOST = -18
    RESET_REQUIRED = -19
    FUNCTION_NOT_FOUND = -20
    GROUP_INCOMPATIBLE = -23
    MAX_LIMIT = -24
    DUPLICATE_KEY = -26
    REQUIRES_ROOT = -29
    NVVS_ERROR = -30
    INSUFFICIENT_SIZE = -31
    FIELD_UNSUPPORTED_BY_API = -32
    MODULE_NOT_LOADED = -33
    IN_USE = -34
    GROUP_IS_EMPTY = -35
    PROFILING_NOT_SUPPORTED = -36
    DIAG_ALREADY_RUNNING = -39
    INSUFFICIENT_RESOURCES = -49
    NVML_NOT_LOADED = -56
    NVVS_NO_AVAILABLE_TEST = -58
    FILE_IO_ERROR = -63
    DIAG_STOPPED = -66
    GPUS_DETACHED = -67


class Failure(Exception):
    """Ends a command with a code that no refusal stands for."""

    def __init__(self, status: Status) -> None:
        super().__init__(status.name)
        self.status = status


OF_CODE = {
    Code.INVALID: Status.BADPARAM,
    Code.UNKNOWN_GPU: Status.BADPARAM,
    Code.UNKNOWN_ENTITY: Status.BADPARAM,
    Code.UNKNOWN_INSTANCE: Status.BADPARAM,
    Code.UNKNOWN_GROUP: Status.NOT_CONFIGURED,
    Code.UNKNOWN_FIELD: Status.UNKNOWN_FIELD,
    Code.UNKNOWN_FIELD_GROUP: Status.NO_DATA,
    Code.UNKNOWN_WATCH: Status.NOT_WATCHED,
    Code.UNKNOWN_JOB: Status.NO_DATA,
    Code.NOT_A_MEMBER: Status.BADPARAM,
    Code.DETACHED: Status.GPUS_DETACHED,
    Code.DUPLICATE: Status.DUPLICATE_KEY,
    Code.BUILT_IN: Status.NOT_CONFIGURED,
    Code.CONFLICT: Status.IN_USE,
    Code.LIMIT: Status.MAX_LIMIT,
    Code.ATTACH_FAILED: Status.NVML_NOT_LOADED,
    Code.NOT_CONFIGURED: Status.NOT_CONFIGURED,
    Code.NOT_SUPPORTED: Status.NOT_SUPPORTED,
    Code.NO_PERMISSION: Status.REQUIRES_ROOT,
    Code.NO_ANSWER: Status.TIMEOUT,
    Code.TOO_FEW_GPUS: Status.INSUFFICIENT_SIZE,
    Code.NO_GPUS: Status.GROUP_IS_EMPTY,
    Code.IN_USE: Status.IN_USE,
    Code.STORAGE: Status.FILE_IO_ERROR,
    Code.UNAUTHORIZED: Status.NO_PERMISSION,
}


def status_of(refusal: Refusal) -> Status:
    return OF_CODE.get(refusal.code, Status.GENERIC_ERROR)
