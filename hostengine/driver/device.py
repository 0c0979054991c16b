"""One GPU's NVML handle: times each call, and sorts its errors into "no value" and "no GPU"."""

import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import pynvml

from hostengine.core.field_table import Missing
from hostengine.core.messages import CALL_DEADLINE_S, Identity
from hostengine.driver import host

NVML_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_CALL_ERRORS = (*NVML_ERRORS, UnicodeDecodeError)  # A damaged InfoROM gives junk for text.

_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_UNINITIALIZED,
}
_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: Missing.NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION: Missing.NO_PERMISSION,
    pynvml.NVML_ERROR_TIMEOUT: Missing.TIMED_OUT,
    # The ways in which a driver says that it is too old, or too new, for a question.
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: Missing.NOT_SUPPORTED,
    pynvml.NVML_ERROR_INVALID_ARGUMENT: Missing.NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: Missing.NOT_SUPPORTED,
    pynvml.NVML_ERROR_DEPRECATED: Missing.NOT_SUPPORTED,
}
_ADVICE = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 was not found: install the NVIDIA driver's libraries",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "version mismatch between libnvidia-ml and the kernel module: load the module that matches the library"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "no permission: run the engine as root, or give its user access to /dev/nvidia*",
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus or no longer answers",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
}


class GpuLost(Exception):
    pass


class OutOfReach(GpuLost):
    """A cgroup, a container or the module's list of excluded GPUs keeps this process from the card."""


def describe(error: Exception) -> str:
    return _ADVICE.get(code_of(error)) or f"NVML says: {error}"


def reason_for(code: int) -> Missing:
    if code in _FATAL:
        raise GpuLost(describe(pynvml.NVMLError(code)))
    return _REASONS.get(code, Missing.FAILED)


def attempt(function: Callable[..., Any], *arguments: object) -> Any:
    """The answer to a call, or the Missing that says why there is none. Raises GpuLost."""
    try:
        return function(*arguments)
    except _CALL_ERRORS as error:
        return _reason_of(error)


def _reason_of(error: Exception) -> Missing:
    return Missing.FAILED if isinstance(error, UnicodeDecodeError) else reason_for(code_of(error))


def code_of(error: Exception) -> int:
    code: int = getattr(error, "value", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return code


class Device:
    answering: ClassVar[dict[str, "Device"]] = {}  # Opened and not lost, by bus id.
    _deadlines_from = 0.0  # Time before this counts against no call's deadline.

    def __init__(self, bus_id: str) -> None:
        self.bus_id = bus_id
        self.handle: Any = None
        self._busy_since: float | None = None

    @property
    def is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - max(since, Device._deadlines_from) > CALL_DEADLINE_S

    @staticmethod
    def restart_deadlines() -> None:
        Device._deadlines_from = time.monotonic()

    def open(self) -> Identity:
        self._busy_since = time.monotonic()
        try:
            # By bus id, because the other look-ups touch other GPUs.
            self.handle = pynvml.nvmlDeviceGetHandleByPciBusId(self.bus_id)
            uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        except NVML_ERRORS as error:
            if _is_out_of_reach(self.bus_id, code_of(error)):
                raise OutOfReach("the engine may no longer open it: check its container or cgroup") from error
            raise GpuLost(describe(error)) from error
        finally:
            self._busy_since = None
        # Without persistence mode the driver starts one GPU after another, so the others' wait so far is no hang.
        Device.restart_deadlines()
        Device.answering[self.bus_id] = self
        name = self._ask_or_none(pynvml.nvmlDeviceGetName)
        index = self._ask_or_none(pynvml.nvmlDeviceGetIndex)
        minor = self._ask_or_none(pynvml.nvmlDeviceGetMinorNumber)
        return Identity(uuid, name, index, minor)

    def ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """An `attempt` that counts as a hang if it takes too long."""
        self._busy_since = time.monotonic()
        try:
            return function(*arguments)
        except _CALL_ERRORS as error:
            return _reason_of(error)
        finally:
            self._busy_since = None

    def ask_each(self, calls: Iterable[Callable[[Any], Any]], handle: Any) -> list[Any]:
        """As `ask` for each in turn, at less cost."""
        answers = []
        try:
            for call in calls:
                self._busy_since = time.monotonic()
                try:
                    answers.append(call(handle))
                except _CALL_ERRORS as error:
                    answers.append(_reason_of(error))
        finally:
            self._busy_since = None
        return answers

    def _ask_or_none(self, function: Callable[[Any], Any]) -> Any:
        answer = self.ask(function, self.handle)
        return None if isinstance(answer, Missing) else answer


def _is_out_of_reach(bus_id: str, code: int) -> bool:
    if code != pynvml.NVML_ERROR_NOT_FOUND:
        return bool(code == pynvml.NVML_ERROR_NO_PERMISSION)
    # NVML also says "not found" of a card that failed to start. But that card's device node exists, and may be opened.
    domain, _, rest = bus_id.lower().partition(":")
    information = host.text(f"proc/driver/nvidia/gpus/{int(domain, 16):04x}:{rest}/information") or ""
    if re.search(r"GPU Excluded:\s*Yes", information):
        return True
    minor = re.search(r"Device Minor:\s*([0-9]+)", information)
    return minor is not None and not os.access(f"{host.root}/dev/nvidia{minor[1]}", os.R_OK | os.W_OK)
