"""A part fails alone: an exception in a module, rule, collector or action costs only that part's answers."""

from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

from hostengine.core.notices import Notice

RECOVERY_S = 5  # A rule may fail on one GPU and work on the next, so one success says little.
FORGOTTEN_S = 3600  # A part that has not run since, such as a removed action, will never succeed.


class PartFailure(NamedTuple):
    cause: str  # Never the exception's own text, which may hold a secret.
    latest: float
    held_until: float


class Parts:
    def __init__(self, notices: list[Notice]) -> None:
        self.failures: dict[str, PartFailure] = {}
        self.durations: dict[str, float] = {}  # The seconds that each took, in the last round in which it ran.
        self.now = 0.0
        # The core has no clock and no log, so the engine sets these two.
        self.timer: Callable[[], float] = lambda: 0
        self.log_exception: Callable[[str, BaseException], None] = lambda part, error: None
        self._notices = notices
        self._spent: dict[str, float] = {}  # In this round.

    def running(self, part: str) -> "Attempt":
        """A `with` block whose exception counts against the part, and goes no further."""
        return Attempt(self, part)

    def add_time(self, part: str, seconds: float) -> None:
        self._spent[part] = self._spent.get(part, 0) + seconds
        self.durations.setdefault(part, seconds)

    def succeed(self, part: str) -> None:
        failure = self.failures.get(part)
        if failure and self.now >= failure.held_until:
            self._recover(part)

    def fail(self, part: str, cause: str, has_lost_data: bool = False) -> None:
        """What was lost may have been a fault, so a part that then succeeds is not trusted at once."""
        held_until = self.now + (FORGOTTEN_S if has_lost_data else RECOVERY_S)
        if earlier := self.failures.get(part):
            held_until = max(held_until, earlier.held_until)
        else:
            self._notices.append(Notice("part_failed", f"{part} has failed: {cause}", data={"part": part}))
        self.failures[part] = PartFailure(cause, self.now, held_until)
        self.add_time(part, 0)

    def fail_with(self, part: str, error: BaseException, has_lost_data: bool = False) -> None:
        cause = f"it raised {type(error).__name__}"
        if part not in self.failures:  # It may fail in the same way every second.
            self.log_exception(part, error)
        self.fail(part, cause, has_lost_data)

    def forget(self, part: str) -> None:
        """It has been deleted."""
        self.durations.pop(part, None)
        self._spent.pop(part, None)
        if part in self.failures:
            self._recover(part)

    def end_round(self) -> None:
        self.durations |= self._spent
        self._spent = {}
        for part, failure in list(self.failures.items()):
            if self.now - failure.latest > FORGOTTEN_S:
                self._recover(part)

    def _recover(self, part: str) -> None:
        del self.failures[part]
        self._notices.append(Notice("part_recovered", f"{part} no longer fails", data={"part": part}))


class Attempt:
    __slots__ = ("_part", "_parts", "_started", "has_failed")

    def __init__(self, parts: Parts, part: str) -> None:
        self.has_failed = False
        self._parts = parts
        self._part = part
        self._started = parts.timer()

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._parts.add_time(self._part, self._parts.timer() - self._started)
        if error is None:
            self._parts.succeed(self._part)
        elif isinstance(error, Exception):  # A cancellation is no failure.
            self.has_failed = True
            self._parts.fail_with(self._part, error)
        return self.has_failed
