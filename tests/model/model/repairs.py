"""What docs/repair.md promises. It leaves open when each step is taken, so the model judges each as it happens."""

from collections import Counter, defaultdict
from typing import NamedTuple

from tests.model.model.refusals import require

LEVELS = ("off", "dry-run", "drain", "reset", "reboot")
NOBODY, ENGINE, OTHER = "nobody", "engine", "other"  # Who has drained the node.
MAX_REPAIRS = 2
SETTLE_S = 2
FRESH_S = 25  # Between the scheduler's word and a reset, a GPU may fail to answer and a driver process to end.
NOTICE_S = 20  # The scheduler is asked every 15 s at least.
RETURN_S = 40


class Repair(NamedTuple):
    """As the engine shows it."""

    id: int
    state: str
    step: str
    needs_person: str | None
    holds_node: bool
    is_tested: bool  # Its steps have a diagnostic that passed, after the last remedy.

    @property
    def is_open(self):
        return self.state in ("running", "waiting")


class Told(NamedTuple):
    """What the scheduler last said of the node."""

    time: float
    drained_by: str
    has_work: bool


class Repairs:
    def __init__(self, level):
        self.level = level
        self.all = {}  # The real ones, by id.
        self.told = Told(0, NOBODY, False)
        self.may_return = set()  # The ids of those whose node a person has asked to have back.
        self._approved = defaultdict(set)
        self._cancelled = set()
        self._counted = set()  # Those for which the breaker has had room.
        self._spent = set()  # Those that surely count against the budget.
        self._resets = Counter()  # By repair and slot, since the engine started.
        self._rebooted = set()
        self._failures, self._dismissed = set(), set()
        self._is_retry_asked = self._is_reboot_asked = False

    def start(self, level):
        self.level = level
        self._resets.clear()  # A remedy that was cut short is repeated.

    def boot(self):
        if (repair := self.current) and repair.step == "reboot" and self._is_reboot_asked:
            self._rebooted.add(repair.id)
        self._is_reboot_asked = False

    def allows(self, level):
        return LEVELS.index(self.level) >= LEVELS.index(level)

    @property
    def current(self):
        last = self.all[max(self.all)] if self.all else None
        return last if last and (last.is_open or last.holds_node) else None

    # What a person asks for.

    def approve(self, caller, number):
        repair = self._require_current(caller, number)
        require(self.allows("drain"), "conflict")
        require(not repair.is_open or repair.needs_person in ("limit", "breaker", "operator"), "conflict")
        if repair.is_open:
            self._approved[number].add(repair.needs_person)
        self._is_retry_asked = not repair.is_open

    def cancel(self, caller, number, resumes):
        repair = self._require_current(caller, number)
        require(repair.is_open or resumes, "conflict")
        require((repair.step, repair.state) != ("reset", "running"), "in_use")
        if resumes:
            self.may_return.add(number)

    def cancelled(self, number):
        """The engine has answered, so no kill can lose it."""
        self._cancelled.add(number)

    def _require_current(self, caller, number):
        require(caller.is_admin, "unauthorized")
        require(number in self.all, "unknown_repair")
        require(self.current and self.current.id == number, "conflict")
        return self.current

    # What the engine does.

    def follow(self, shown, failures, drained_by):
        """The failures on which a repair has failed or was cancelled start no other, until they have been gone."""
        lasting, self._failures = self._failures & failures, failures
        self._dismissed &= failures
        if shown is self.all:
            return
        for repair in shown.values():
            before = self.all.get(repair.id)
            if not before:
                self._begin(repair, failures - self._dismissed or drained_by == ENGINE)
            elif before.is_open and not repair.is_open and repair.step == "stop":
                self._dismissed |= lasting
            if repair.state == "done" and repair.id in self._counted:
                self._spent.add(repair.id)
            if repair.needs_person == "limit":
                assert sum(number < repair.id for number in shown) >= MAX_REPAIRS, "a repair within the budget waits"
        assert sum(repair.is_open for repair in shown.values()) <= 1, "two repairs are open"
        self._spent &= shown.keys()
        self.all = shown

    def _begin(self, repair, has_cause):
        assert self.allows("drain"), "a repair starts beyond the level"
        if self._is_retry_asked:
            self._approved[repair.id] = {"limit", "breaker"}
        else:
            assert has_cause, "a repair starts with no new failure"
        self._is_retry_asked = False

    def counted(self, has_room):
        if has_room and self.current:
            self._counted.add(self.current.id)

    def on_drain(self):
        assert self.allows("drain"), "the node is drained beyond the level"
        assert self.current, "the node is drained with no repair"

    def on_resume(self, failures):
        """Of the engine's own drain."""
        repair = self.current
        assert repair, "the node is resumed with no repair"
        if repair.id in self.may_return or repair.step == "back_out":
            return
        assert repair.id not in self._cancelled, "a cancelled repair returns the node"
        assert not failures, "a failing node is resumed"
        assert repair.is_tested or repair.step == "drain", "the node is resumed untested"

    def on_evict(self, evicts, now):
        assert evicts, "work is evicted though the site has not asked for that"
        self._require_leave("drain", now)

    def on_reset(self, slot, now):
        repair = self._require_leave("reset", now)
        assert not self.told.has_work, "a GPU is reset under the scheduler's work"
        self._resets[repair.id, slot] += 1
        assert self._resets[repair.id, slot] == 1, "a repair resets one GPU twice"

    def on_reboot(self, now):
        repair = self._require_leave("reboot", now)
        assert not self.told.has_work, "a reboot is asked for under the scheduler's work"
        assert repair.id not in self._rebooted, "a repair reboots twice"
        self._is_reboot_asked = True

    def _require_leave(self, level, now):
        repair = self.current
        assert self.allows(level), "a remedy is beyond the level"
        assert repair, "a remedy has no repair"
        assert repair.is_open, "a repair that has ended applies a remedy"
        assert repair.id not in self._cancelled, "a cancelled repair applies a remedy"
        approved = self._approved[repair.id]
        assert now - self.told.time <= FRESH_S, "a remedy rests on old news of the scheduler"
        assert self.told.drained_by != NOBODY, "a remedy is applied to a node that takes work"
        assert self.told.drained_by != OTHER or "operator" in approved, "a remedy is applied under another's drain"
        assert repair.id in self._counted or approved & {"breaker", "operator"}, "a remedy passes the breaker"
        is_within_budget = sum(number < repair.id for number in self._spent) < MAX_REPAIRS
        assert is_within_budget or "limit" in approved, "a remedy is beyond the budget"
        self._spent.add(repair.id)
        return repair

    def lapses(self, drained_by, is_failing, is_well, circumstances):
        """Of a scheduler that answers, and a breaker that has room."""
        repair = self.current
        if not self.allows("drain") or (repair and repair.step == "reset"):
            return
        if is_failing and drained_by == NOBODY:
            yield NOTICE_S, "a failing node is not drained", circumstances
        if drained_by == ENGINE and not repair:
            yield NOTICE_S, "the engine's drain has no repair", circumstances
        is_under_way = repair and repair.is_open and repair.needs_person not in ("limit", "operator")
        if is_well and is_under_way and repair.step != "reboot":
            yield RETURN_S, "a node that is well does not return", repair.id, circumstances
