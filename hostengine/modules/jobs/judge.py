"""Turns the loads of one job's GPUs into findings, once they have lasted. It reads no clock and no GPU."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hostengine.modules.jobs.rules import Activity, Load, lag_of
from hostengine.modules.jobs.stored import Finding, Job

STALL, STRAGGLER, IDLE, FAULT = "stall", "straggler", "idle", "fault"
JUDGED = (STALL, STRAGGLER, IDLE)

STALL_S = 300
STALL_BESIDE_IDLE_S = 480  # The idle one may be writing a checkpoint. PyTorch gives a collective up after 600 s.
STRAGGLER_S = 120
RECOVERED_S = 30
UNCOMPARED_S = 300  # A straggler stays one through a pause, up to this long.
IDLE_S = 600
MAX_FINDINGS = 32  # Of each kind.

TOO_SHORT = "too_short"
TRAFFIC_UNKNOWN = "traffic_unknown"

Key = tuple[str, str]  # A kind and a UUID.


@dataclass
class Spell:
    """A time for which something has been so."""

    start: float
    until: float
    seconds: float = 0  # Without the pauses.
    recovered_s: float = 0


class Judge:
    def __init__(self, job: Job) -> None:
        """What an earlier engine left open ends where that engine last saw the GPU."""
        self.open: dict[Key, Finding] = {}
        self.not_judged: Mapping[str, str] = (
            dict.fromkeys(JUDGED, TOO_SHORT) if job.not_judged is None else job.not_judged
        )
        self._spells: dict[Key, Spell] = {}
        self._ended = [
            replace(each, end=job.gpus[each.uuid].seen_until) if each.end is None and each.uuid else each
            for each in job.findings
        ]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._ended, *self.open.values())

    def add_fault(self, uuid: str | None, cause: str, message: str, time: float) -> None:
        if not any((each.kind, each.uuid, each.cause) == (FAULT, uuid, cause) for each in self._ended):
            self._keep(Finding(FAULT, uuid, time, time, cause, message))

    def take(self, loads: Mapping[str, Load], start: float, end: float) -> None:
        """`loads` has each GPU of the job, for the time from `start` to `end`."""
        activities = Counter(load.activity for load in loads.values())
        self._judge_stall(loads, activities, start, end)
        has_compared = self._judge_stragglers(loads, start, end)
        for uuid, load in loads.items():
            if load.activity is not Activity.IDLE:
                self._end((IDLE, uuid))
            elif self._extend((IDLE, uuid), start, end) >= IDLE_S:
                self._raise((IDLE, uuid), "no_work", "ran no kernel")
        unreadable = "not_readable" if activities[Activity.UNKNOWN] else None
        self._note(IDLE, unreadable)
        self._note(STALL, unreadable)
        self._note(STRAGGLER, None if has_compared else unreadable or "no_busy_peers")

    def _judge_stall(self, loads: Mapping[str, Load], activities: Counter[Activity], start: float, end: float) -> None:
        """While any GPU of the job works, as in an evaluation on one rank, the others have reason to wait."""
        may_work = activities[Activity.WORKING] or activities[Activity.UNKNOWN]
        needed_s = STALL_BESIDE_IDLE_S if activities[Activity.IDLE] else STALL_S
        is_unsure = activities[Activity.MAYBE_WAITING]
        for uuid, load in loads.items():
            key, unsure_key = (STALL, uuid), (TRAFFIC_UNKNOWN, uuid)
            if may_work or load.activity is Activity.IDLE:
                self._end(key)
                self._end(unsure_key)
            elif is_unsure:
                self._end(key)
                if self._extend(unsure_key, start, end) >= needed_s:
                    self.not_judged = {**self.not_judged, STALL: TRAFFIC_UNKNOWN}
            elif self._extend(key, start, end) >= needed_s:
                self._raise(key, "no_progress", "was busy with flat power and no traffic, as in a hung collective")

    def _judge_stragglers(self, loads: Mapping[str, Load], start: float, end: float) -> bool:
        """Returns whether any GPU had a peer to be compared with."""
        paces = [(uuid, load.model, load.pace) for uuid, load in loads.items() if load.pace and load.model]
        has_compared = False
        for uuid, load in loads.items():
            key = STRAGGLER, uuid
            spell = self._spells.get(key)
            peers = [pace for other, model, pace in paces if other != uuid and model == load.model]
            if not load.pace or not peers:
                if spell and end - spell.until >= UNCOMPARED_S:
                    self._end(key)
                continue
            has_compared = True
            if lag := lag_of(load.pace, peers):
                if self._extend(key, start, end) >= STRAGGLER_S:
                    self._raise(key, *lag)
            elif spell:
                spell.recovered_s += end - start
                if key not in self.open or spell.recovered_s >= RECOVERED_S:
                    self._end(key)
        return has_compared

    def _note(self, kind: str, obstacle: str | None) -> None:
        """A kind that was judged once counts as judged, unless a stall may have been missed."""
        reason = self.not_judged.get(kind)
        if reason not in (None, obstacle, TRAFFIC_UNKNOWN):
            others = {each: why for each, why in self.not_judged.items() if each != kind}
            self.not_judged = others | {kind: obstacle} if obstacle else others

    def _extend(self, key: Key, start: float, end: float) -> float:
        spell = self._spells.setdefault(key, Spell(start, end))
        spell.until = end
        spell.seconds += end - start
        spell.recovered_s = 0
        return spell.seconds

    def _raise(self, key: Key, cause: str, message: str) -> None:
        if key not in self.open or self.open[key].cause != cause:
            self.open[key] = Finding(*key, self._spells[key].start, None, cause, message)

    def _end(self, key: Key) -> None:
        spell = self._spells.pop(key, None)
        if spell and key in self.open:
            self._keep(replace(self.open.pop(key), end=spell.until))

    def _keep(self, finding: Finding) -> None:
        if sum(each.kind == finding.kind for each in self._ended) < MAX_FINDINGS:
            self._ended.append(finding)
