"""Why a request is refused."""

from collections.abc import Iterable
from enum import StrEnum, auto

from hostengine.core.limits import NAME_LENGTH


class Code(StrEnum):
    INVALID = auto()
    UNKNOWN_GPU = auto()
    UNKNOWN_ENTITY = auto()
    UNKNOWN_GROUP = auto()
    UNKNOWN_FIELD = auto()
    UNKNOWN_FIELD_GROUP = auto()
    UNKNOWN_WATCH = auto()
    UNKNOWN_SLOT = auto()
    UNKNOWN_INSTANCE = auto()
    UNKNOWN_INCIDENT = auto()
    UNKNOWN_JOB = auto()
    UNKNOWN_DIAGNOSTIC = auto()
    UNKNOWN_LEASE = auto()
    UNKNOWN_MAINTENANCE = auto()
    UNKNOWN_RECORDING = auto()
    UNKNOWN_REPAIR = auto()
    UNKNOWN_RESERVATION = auto()
    NOT_A_MEMBER = auto()
    DETACHED = auto()
    DUPLICATE = auto()
    BUILT_IN = auto()
    CONFLICT = auto()
    LIMIT = auto()
    ATTACH_FAILED = auto()
    DETACH_FAILED = auto()
    NOT_CONFIGURED = auto()
    NOT_SUPPORTED = auto()
    NO_PERMISSION = auto()
    NO_ANSWER = auto()
    CONFIG_FAILED = auto()
    TOO_FEW_GPUS = auto()
    OPERATION_FAILED = auto()
    NO_GPUS = auto()
    IN_USE = auto()
    STORAGE = auto()
    UNAUTHORIZED = auto()
    TOO_LARGE = auto()


class Refusal(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class SettingRefusal(Refusal):
    """It is about one setting of one GPU."""

    def __init__(self, code: Code, message: str, gpu: int, setting: str) -> None:
        super().__init__(code, message)
        self.gpu = gpu
        self.setting = setting


def quoted(text: object) -> str:
    """A caller's text, made safe and short enough to stand in a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def closest(word: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """What a misspelt word may have meant."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:100], known, n=1, cutoff=cutoff)), None)


def require_range(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise Refusal(Code.INVALID, f"{what} must be from {low:.15g} to {high:.15g}, not {quoted(value)}")


def require_printable(what: str, text: str) -> None:
    if not text.isprintable() or len(text) > NAME_LENGTH:
        raise Refusal(Code.INVALID, f"{what} must be at most {NAME_LENGTH} printable characters")
