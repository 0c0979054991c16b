"""Tells the operator what clients were refused. A reply has only a code, and `dcgmi` does not print every one."""

import logging
import time
from collections import Counter

from hostengine.dcgm.status import Status
from hostengine.services import Caller

log = logging.getLogger(__name__)

PERIOD_S = 60
LINES = 5  # In one period and for each code, so that common mistakes cannot hide a refused right.
COUNTED = (
    Status.NOT_SUPPORTED,
    Status.VER_MISMATCH,
    Status.FUNCTION_NOT_FOUND,
    Status.MODULE_NOT_LOADED,
    Status.NO_PERMISSION,
)
SOCKET_REMEDY = "run it as root on the engine's Unix socket, as with `dcgmi --host unix://PATH`"
FLAG_REMEDY = "allow that address with --dcgm-allow-changes"


class Refusals:
    def __init__(self, counts: Counter[tuple[str, str]]) -> None:
        self._counts = counts
        self._logged: dict[Status, set[str]] = {}
        self._period_end = 0.0

    def count(self, command: str, status: Status) -> None:
        if status in COUNTED:
            self._counts[command, status.name.lower()] += 1

    def report(self, caller: Caller, command: str, status: Status, cause: str) -> None:
        self.count(command, status)
        if not self._is_due(command, status):
            return
        if status is Status.NO_PERMISSION:
            log.warning("DCGM's %s is refused to %s (%s): %s", command, _who(caller), cause, remedy(caller))
        else:
            log.info("DCGM's %s from %s got %s: %s", command, _who(caller), status.name, cause)

    def report_exception(self, caller: Caller, command: str) -> None:
        self._counts[command, "exception"] += 1
        if self._is_due(command, Status.GENERIC_ERROR):
            log.exception("DCGM's %s from %s has failed", command, _who(caller))

    def _is_due(self, command: str, status: Status) -> bool:
        now = time.monotonic()
        if now >= self._period_end:
            self._period_end = now + PERIOD_S
            self._logged.clear()
        commands = self._logged.setdefault(status, set())
        if command in commands or len(commands) >= LINES:
            return False
        commands.add(command)
        return True


def _who(caller: Caller) -> str:
    return caller.address or f"uid {caller.uid}"


def remedy(caller: Caller) -> str:
    if caller.address and not caller.is_trusted:
        return f"{SOCKET_REMEDY}. For a change you can also {FLAG_REMEDY}"
    return SOCKET_REMEDY
