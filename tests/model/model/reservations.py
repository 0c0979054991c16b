"""What docs/reservations.md promises. It leaves open which GPUs are chosen, so the model judges the engine's choice."""

from dataclasses import dataclass

from tests.model.model.callers import Caller
from tests.model.model.refusals import require

QUOTA_GPUS, QUOTA_S = 2, 20
TURN_S = 3  # "About a second", and the ticks of the rig's clock.
SILENCE_S = 10  # A turn waits this long for a GPU that does not answer.


@dataclass
class Reservation:
    caller: Caller
    count: int
    named: frozenset[str]  # Exactly these UUIDs, or else any.
    is_shared: bool
    hold_s: float | None
    wait_s: float | None
    pid: int | None
    deadline: float | None = None
    uuids: frozenset[str] = frozenset()  # None while it waits.


class Reservations:
    """A GPU is "sound" if nothing could speak against it, and "possible" unless something surely does."""

    def __init__(self, has_quotas):
        self.has_quotas = has_quotas
        self.all = {}  # By id.
        self.asked = None  # The one whose answer is outstanding.
        self.ending = None  # The id of one that its owner has asked to end.
        self.alive = set()  # The pids.
        self._last_id = 0

    def boot(self):
        self.all, self.alive = {}, set()

    @property
    def waiting(self):
        return {number: each for number, each in self.all.items() if not each.uuids}

    def admit(self, asked):
        """Refuses what is wrong whatever the GPUs' state."""
        require(asked.caller.is_admin or asked.caller.is_socket_user, "unauthorized")
        require(not self._is_limited(asked) or (asked.hold_s or 0) <= QUOTA_S, "limit")
        self.asked = asked

    def may_be_refused(self, asked, sound):
        """For a lack of GPUs."""
        if self._is_limited(asked) and asked.count > QUOTA_GPUS:
            return True
        if asked.wait_s:
            return len(self._usable(asked, sound)) < asked.count
        return bool(self.waiting) or not self._can_be_served(asked, sound)

    def end(self, caller, number):
        require(caller.is_admin or caller.is_socket_user, "unauthorized")
        require(number in self.all, "unknown_reservation")
        require(caller.is_admin or caller.uid == self.all[number].caller.uid, "unauthorized")
        self.ending = number

    def follow(self, shown, sound, possible, now):
        """Given the UUIDs of each reservation that the engine has."""
        for number in self.all.keys() - shown.keys():
            assert number == self.ending or self._is_over(self.all[number], now), "a reservation ends early"
            del self.all[number]
        for number, uuids in sorted(shown.items()):
            if number not in self.all:
                self._add(number, uuids, now)
            each = self.all[number]
            if each.uuids:
                assert each.uuids == uuids, "a reservation's GPUs change"
            elif uuids:
                self._grant(number, uuids, sound, possible, now)

    def lapses(self, sound, has_silence, now):
        limit_s = TURN_S + 2 * SILENCE_S * has_silence
        for number, each in self.all.items():
            if self._is_over(each, now):
                yield limit_s, "a reservation outlasts its time or its process", number
        for number, each in self.waiting.items():
            if self._can_be_served(each, sound):
                yield limit_s, "the first in the queue is not served", number
            if not self._is_at_quota(each):  # One that is holds nobody up.
                break

    def _add(self, number, uuids, now):
        asked, self.asked = self.asked, None
        assert asked, "a reservation comes from nowhere"
        assert number > self._last_id, "a reservation's id is used again"
        assert uuids or asked.wait_s, "a request waits that did not want to"
        self._last_id = number
        self.all[number] = asked

    def _grant(self, number, uuids, sound, possible, now):
        each = self.all[number]
        assert len(uuids) == each.count, "a request gets more or fewer GPUs than it asked for"
        assert each.named <= uuids, "a request gets other GPUs than it named"
        assert uuids <= possible, "a GPU that is sick or detached is given"
        assert not uuids & self._taken(each), "a GPU is given twice"
        assert not self._is_at_quota(each), "a user gets more than the quota"
        for earlier, waiter in self.waiting.items():
            usable = self._usable(waiter, sound)
            holds_up = len(usable) >= waiter.count and not self._is_at_quota(waiter) and not self._is_over(waiter, now)
            assert not (earlier < number and holds_up and uuids & usable), "a request overtakes a waiter"
        seconds = each.hold_s or QUOTA_S * self._is_limited(each)
        each.uuids, each.deadline = uuids, now + seconds if seconds else None
        each.pid = None if each.hold_s else each.pid

    def _is_over(self, each, now):
        return (each.pid and each.pid not in self.alive) or (each.deadline and now >= each.deadline - 1e-3)

    def _is_limited(self, each):
        return self.has_quotas and not each.caller.is_admin

    def _is_at_quota(self, each):
        own = sum(len(other.uuids) for other in self.all.values() if other.caller.uid == each.caller.uid)
        return self._is_limited(each) and own + each.count > QUOTA_GPUS

    def _taken(self, asked):
        return {uuid for each in self.all.values() if not (each.is_shared and asked.is_shared) for uuid in each.uuids}

    def _usable(self, each, sound):
        return sound & each.named if each.named else sound

    def _can_be_served(self, each, sound):
        return len(self._usable(each, sound) - self._taken(each)) >= each.count and not self._is_at_quota(each)
