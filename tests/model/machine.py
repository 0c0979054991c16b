"""One node and its model. The rules act on this: it restarts the engine, makes requests and lets time pass."""

from itertools import count

from tests.core.bench import TEMP, TICK_S
from tests.model.clients import CONDITIONS
from tests.model.model.alarms import Alarms
from tests.model.model.callers import TOKEN_HOLDER
from tests.model.model.entities import ADAPTERS, SWITCHES
from tests.model.model.gpus import ALL_GPUS, PORT_STATE, SWITCH_BOUND, Model
from tests.model.model.refusals import Refused
from tests.model.model.repairs import Repairs
from tests.model.model.requests import Requests
from tests.model.model.reservations import Reservations
from tests.model.referee import Referee
from tests.model.rig import Rig
from tests.model.world import COOL, ENERGY, HOT, UTILIZATION

ANSWER_S = 40
KILLED = object()  # In place of an answer.


class Machine:
    def __init__(self, host, gpus, expected, version, init_s, level, evicts, has_quotas, has_others, is_in_use):
        """With no `level`, it has no scheduler."""
        self.model = model = Model(expected, is_all_watched=bool(level))
        self.requests, self.alarms = Requests(model), Alarms(model)
        self.repairs, self.reservations = Repairs(level or "off"), Reservations(has_quotas)
        self.rig = Rig(host, model, self.repairs, self.reservations, gpus, version, evicts)
        self.referee = Referee(self.rig, self.requests, self.alarms)
        self.rig.stepped = self.referee.after_step
        self.numbers = count(100)  # For pids, and for names that must differ.
        self.rig.init_s = init_s
        self.rig.others = dict.fromkeys((*ADAPTERS, SWITCHES[0]) * has_others, True)
        self._is_in_use = is_in_use

    def switch_on(self):
        rig = self.rig
        rig.start()
        for field in (ENERGY, UTILIZATION, PORT_STATE, SWITCH_BOUND):  # DCGM's clients watch by these.
            rig.field_groups[field] = self.request(TOKEN_HOLDER, "create_field_group", f"field {field}", field)
        if self._is_in_use:  # Chance alone would seldom bring all this together, and then leave steps to disturb it.
            rig.cards[0].values[TEMP] = COOL if rig.scheduler else HOT
            self.pass_time(1)
            self.request(TOKEN_HOLDER, "create_group", [0, 1, *sorted(self.model.entities.listed)])
            self.request(TOKEN_HOLDER, "create_watch", 2, ENERGY, 1)
            self.request(TOKEN_HOLDER, "set_policy", 2, {*CONDITIONS})
            self.request(TOKEN_HOLDER, "set_health", ALL_GPUS, {"thermal"})

    def restart(self, level=None):
        for caller in self.rig.clients:
            self.requests.disconnect(caller)
        self.repairs.start(level or self.repairs.level)
        self.reservations.asked = None
        self.rig.start()

    def reboot(self):
        self.rig.boot()
        self.repairs.boot()
        self.reservations.boot()
        if scheduler := self.rig.scheduler:
            scheduler.work, scheduler.wants_reboot = [], False
        self.restart()

    # Requests.

    def request(self, caller, operation, *arguments, of=None):
        """The model goes first. A refusal leaves it as it was, so a comparison shows if that changed the engine."""
        client = self.rig.client(caller)
        expected = self.expect(getattr(of or self.requests, operation), caller, *arguments)
        answer = self.answer(getattr(client, operation)(*arguments))
        if answer is KILLED:
            return None
        if isinstance(expected, Refused):
            assert answer == Refused(client.refusal(operation, expected.code))
            return None
        assert answer == expected
        return answer

    @staticmethod
    def expect(operation, *arguments):
        try:
            return operation(*arguments)
        except Refused as refused:
            return refused

    def answer(self, request):
        """Time passes until it is there. A refusal is returned."""
        task, asked_at = self.rig.begin(request), self.rig.now
        while not task.done():
            assert self.rig.now - asked_at < ANSWER_S, "a request is not answered"
            self.pass_time(TICK_S)
        return KILLED if task.cancelled() else self.expect(task.result)

    def read(self, request):
        """It is answered at once."""
        return self.rig.begin(request).result()

    def detach(self, caller):
        """Its answer is not waited for, so that other things happen meanwhile."""
        self.referee.is_detach_asked = caller.is_trusted
        self._check_right(caller, "detach", self.rig.begin(self.rig.client(caller).detach()))
        self.referee.is_detach_asked = False
        assert self.model.is_detach_requested or not caller.is_trusted

    def attach(self, caller):
        self.referee.is_attach_asked = caller.is_trusted
        task = self.rig.begin(self.rig.client(caller).attach())
        self.referee.is_attach_asked = False
        self.referee.attaches.append(task)
        self._check_right(caller, "attach", task)

    def _check_right(self, caller, operation, task):
        error = task.exception() if task.done() else None
        is_refused = error == Refused(self.rig.client(caller).refusal(operation, "unauthorized"))
        assert is_refused != caller.is_trusted

    # Time.

    def pass_time(self, seconds):
        rig, end = self.rig, self.rig.now + seconds
        self._check()
        while rig.now < end:
            # Most of the cost is in polls that find nothing. To leave some out can only make the engine look slower.
            sessions = rig.supervisor.sessions
            is_busy = any(card.leaving for card in rig.cards.values()) or not all(each.settled_at for each in sessions)
            rig.tick(TICK_S if is_busy or end - seconds + 1 > rig.now else min(1, end - rig.now))
            self._check()

    def _check(self):
        while self.rig.is_doomed:
            self.restart()
        self.referee.after_poll()
