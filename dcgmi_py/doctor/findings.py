"""What a check finds, and the answers that follow from it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["ok", "info", "unknown", "warning", "failure"]


class Finding(NamedTuple):
    check: str
    status: Status
    message: str
    remedy: str | None = None


class Verdict(NamedTuple):
    answer: bool | None  # None if it could not be checked.
    reason: str
    remedy: str | None = None

    def finding(self, check: str, prefix: str = "", no: Status = "failure") -> Finding:
        status: Status = "ok" if self.answer else "unknown" if self.answer is None else no
        return Finding(check, status, prefix + self.reason, self.remedy)


def all_of(*verdicts: Verdict) -> Verdict:
    """The first no, else the first doubt, else the last yes."""
    return _first(verdicts, False, None) or verdicts[-1]


def any_of(*verdicts: Verdict) -> Verdict:
    """The first yes, else the first doubt, else the first no."""
    return _first(verdicts, True, None) or verdicts[0]


def _first(verdicts: Sequence[Verdict], *answers: bool | None) -> Verdict | None:
    return next((verdict for answer in answers for verdict in verdicts if verdict.answer is answer), None)
