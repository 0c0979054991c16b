"""Counts and journals the faults that collectors' matchers find in the kernel log, and stores them for this boot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf

from hostengine.core.definitions import Definitions
from hostengine.core.documents import Table
from hostengine.core.entity import Entity
from hostengine.core.host import Binding, Host
from hostengine.core.kernel_lines import LoggedFault, Weight
from hostengine.core.notices import Detail, Notice
from hostengine.core.remedy import Remedy
from hostengine.core.xid_counter import BURST_EVENTS, BURST_S

WARNING_S = 3600
MAX_ROWS = 1000
MAX_BURSTS = 100  # At once, so that a flood of ever new kinds cannot fill the journal either.
OLD_S = 600  # A fault from this long before the first engine has left time for a reset.
RESET_SEEN_S = 3  # A line can be read this long before sysfs shows the unbind that caused it.
AFTER_RESET_S = 30  # For the links to be trained again.

# The entity's path or "", the name, the subject or "", and the weight. So no flood of warnings touches a failure.
FaultKey = tuple[str, str, str, str]


@dataclass(frozen=True)
class StoredFault:
    """All lines of one kind in this boot."""

    entity: Entity | None
    name: str
    subject: str | None
    system: str
    weight: Weight
    remedy: Remedy
    message: str  # Of the latest, as are the next two.
    advice: str
    evidence: Mapping[str, str | int]
    last: float  # In monotonic seconds.
    count: int = 1  # A warning that has cleared starts afresh.
    total: int = 1
    doubt: str | None = None  # Why a failure counts only as a warning.
    certain_at: float | None = None  # The doubt ends then, unless a reset is seen first.

    @property
    def is_failure(self) -> bool:
        return self.weight is Weight.FAILURE and not self.doubt

    @property
    def ends_with_reset(self) -> bool:
        """That of all GPUs and switches together."""
        return self.remedy is Remedy.RESET and self.system == "nvlink"

    def is_open(self, now: float) -> bool:
        return self.is_failure or (self.weight is not Weight.INFO and now - self.last <= WARNING_S)


LOGGED_FAULTS = Table[FaultKey, StoredFault]("logged_fault", ends_with_boot=True)


@dataclass
class _Burst:
    first: LoggedFault
    began: float
    count: int = 0


class LoggedFaults:
    def __init__(self, definitions: Definitions, notices: list[Notice]) -> None:
        self.rows = dict(definitions.rows(LOGGED_FAULTS))
        self._notices = notices
        self._is_first_start = not definitions.slots
        self._has_news = False
        self._bursts: dict[FaultKey, _Burst] = {}
        self._bound: frozenset[Binding] | None = None
        self._reset_at = -inf  # When a GPU may last have been reset.

    def add(self, fault: LoggedFault, now: float) -> None:
        key = (fault.entity.path if fault.entity else "", fault.name, fault.subject or "", fault.weight.value)
        new = self._row(fault, now)
        self.rows[key] = _repeated(self.rows[key], new) if key in self.rows else new
        self._has_news = True
        if key not in self._bursts and len(self._bursts) >= MAX_BURSTS and fault.weight is not Weight.FAILURE:
            return
        burst = self._bursts.setdefault(key, _Burst(fault, now))
        burst.count += 1
        if burst.count <= BURST_EVENTS:
            details = {**fault.evidence, "line": fault.line, "age_s": round(max(0, now - fault.time), 3)}
            self._notices.append(_notice("kernel_fault", fault, f"has logged {fault.message}", details))

    def end_with_reset(self) -> None:
        """All GPUs and switches have been reset."""
        ended = [key for key, row in self.rows.items() if row.ends_with_reset]
        for key in ended:
            del self.rows[key]
            self._has_news = True

    def update(self, host: Host, is_detached: bool, now: float) -> bool:
        """Returns whether the rows have changed since the last call."""
        was_rebound = self._bound is not None and host.bound != self._bound
        self._bound = host.bound
        # While the engine has a GPU open, nobody can reset it.
        if is_detached or was_rebound or len(host.bound) < len(host.cards):
            self._reset_at = now
        self._notices += self._end_bursts(now)
        self._settle_doubts(now)
        if len(self.rows) > MAX_ROWS:
            by_importance = sorted(self.rows.items(), key=lambda item: _importance(item[1]))
            self.rows = dict(by_importance[-MAX_ROWS:])
        has_news = self._has_news
        self._has_news = False
        return has_news

    def _row(self, fault: LoggedFault, now: float) -> StoredFault:
        row = StoredFault(
            entity=fault.entity,
            name=fault.name,
            subject=fault.subject,
            system=fault.system,
            weight=fault.weight,
            remedy=fault.remedy,
            message=fault.message,
            advice=fault.advice,
            evidence=fault.evidence,
            last=fault.time,
        )
        if fault.weight is not Weight.FAILURE:
            return row
        if fault.may_follow_reset:
            certain_at = None if fault.is_past else now + RESET_SEEN_S
            return replace(row, doubt="A GPU's reset or unbind may have caused this", certain_at=certain_at)
        if fault.remedy is Remedy.RESET and self._is_first_start and now - fault.time > OLD_S:
            # It is a warning for an hour from now, however old it is.
            return replace(row, last=now, doubt="This is from before the engine started, and a reset may have followed")
        return row

    def _settle_doubts(self, now: float) -> None:
        for key, row in self.rows.items():
            if row.certain_at is None:
                continue
            if row.certain_at - RESET_SEEN_S - self._reset_at < AFTER_RESET_S:
                self.rows[key] = replace(row, certain_at=None)
                self._has_news = True
            elif now >= row.certain_at:
                self.rows[key] = replace(row, certain_at=None, doubt=None)
                self._has_news = True

    def _end_bursts(self, now: float) -> Iterator[Notice]:
        for key in [key for key, burst in self._bursts.items() if now - burst.began >= BURST_S]:
            burst = self._bursts.pop(key)
            more = burst.count - BURST_EVENTS
            if more > 0:
                text = f"has logged {burst.first.message} another {more} times in {BURST_S} s"
                yield _notice("kernel_fault_repeated", burst.first, text, {"count": more})


def _repeated(old: StoredFault, new: StoredFault) -> StoredFault:
    new = replace(new, total=old.total + 1)
    if not old.is_open(new.last):
        return new
    new = replace(new, count=old.count + 1)
    if old.is_failure or not new.doubt:  # A repeat that may be harmless casts no doubt on one that is not.
        return replace(new, doubt=None, certain_at=None)
    return replace(new, certain_at=old.certain_at or new.certain_at)


def _importance(row: StoredFault) -> tuple[bool, bool, float]:
    return row.weight is Weight.FAILURE, row.weight is Weight.WARNING, row.last


def _notice(kind: str, fault: LoggedFault, text: str, details: Mapping[str, Detail]) -> Notice:
    data: dict[str, Detail] = {
        "entity": fault.entity.path if fault.entity else None,
        "fault": fault.name,
        "subject": fault.subject,
        "severity": fault.weight.value,
        "advice": fault.advice,
        **details,
    }
    owner = fault.entity.path if fault.entity else "the node"
    return Notice(kind, f"{owner} {text}", data=data, entity=fault.entity)
