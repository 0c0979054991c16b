"""Holds what the scheduler shows against what the script has done to a node. It never asks the engine."""

from enum import Enum

from tests.month import scheduler
from tests.month.faults import Cure
from tests.month.host import MANAGER


class Error(Enum):
    DRAINED_HEALTHY = "drained while healthy"
    KEPT_OUT = "kept out for no reason"
    NOT_DRAINED = "not drained within the bound"
    RETURNED_BROKEN = "returned while broken"


class Mistake(Exception):
    """It ends the run for that node, whose state the script no longer knows."""

    def __init__(self, error, text):
        super().__init__(text)
        self.error = error


class Referee:
    def __init__(self, node):
        self.fault = None
        self.slot = None
        self.is_in_maintenance = False
        self.doing = "nothing"  # For the report of a mistake.
        self.delays = []  # Each fault's name, and the seconds until its drain.
        self.unseen_s = 0.0  # For how long the engine has run, with room in the breaker, and not drained for the fault.
        self.is_out = False
        self._node = node
        self._changes_seen = 0

    @property
    def has_room(self):
        """By default the breaker opens when a quarter of the nodes are out. Of up to four, that is one."""
        return not scheduler.drained(self._node.record_file.parent).keys() - {self._node.name}

    def break_node(self, fault, slot):
        self._node.host.take_resets()
        self.fault = fault
        self.slot = slot
        self.unseen_s = 0.0
        fault.cause(self._node.host, slot)

    def blame(self, error, detail):
        raise Mistake(error, f"{self._node.when}, at {self.doing}: {error.value}: {detail}")

    def look(self, seconds):
        if self.fault:
            self._follow_remedies()
        if self.fault and not self.is_out and self._node.engine:
            self.unseen_s = self.unseen_s + seconds if self.has_room else 0
        for reason in self._node.record.history[self._changes_seen :]:
            self._changes_seen += 1
            self.is_out = reason is not None
            self._judge(reason)
        if self.fault and not self.is_out and self.unseen_s > self.fault.bound_s:
            self.blame(Error.NOT_DRAINED, f"{self.fault.bound_s} s have passed")

    def treat(self, cure):
        """A fault that outlasts this shows again."""
        if not self.fault:
            return
        if cure >= self.fault.cure:
            self.fault.mend(self._node.host, self.slot)
            self.fault = None
        else:
            self.fault.cause(self._node.host, self.slot)

    def _judge(self, reason):
        if reason is None:
            if self.fault and self.has_room:  # Without room it has to back out.
                self.blame(Error.RETURNED_BROKEN, self.fault.name)
        elif self.fault:
            self.delays.append((self.fault.name, self.unseen_s))
        elif not (self.is_in_maintenance and "maintenance" in reason):
            self.blame(Error.DRAINED_HEALTHY, reason)

    def _follow_remedies(self):
        host = self._node.host
        if self.fault.cure is Cure.RESTART and MANAGER in host.daemons.running:
            self.treat(Cure.RESTART)
        elif resets := host.take_resets():
            if len(resets) == len(host.ports):
                self.treat(Cure.RESET_OF_ALL)
            elif self.slot in resets:
                self.treat(Cure.RESET)
