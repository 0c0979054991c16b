"""What stands between the engine and the scripted world: its disk, /proc, and the writes to sysfs."""

import logging
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from hostengine.core.definitions import Definitions
from hostengine.core.host import parse_bus_id
from hostengine.engine import loop
from hostengine.hotplug.holders import Census, HoldingProcess
from hostengine.modules.devices import cards, holders
from hostengine.modules.reservations import processes
from hostengine.modules.reservations.stored import Process
from hostengine.rules import RULES
from tests.core.bench import bus
from tests.stored.round_trip import as_next_engine_reads
from tests.virtual_time import replacing, virtual_time

# Of health. Nothing in the scripted world can trip the others, which would double the cost of a step.
KEPT_RULES = ("gpu_overheated", "double_bit_ecc", "recovery_action", "port_down", "port_flapping", "nvswitch_unbound")


class Disk:
    """In place of the database. What is loaded has been through the stored form."""

    def __init__(self, folder):
        self.path = folder / "state.db"
        self.definitions = Definitions()
        self.issued_seq, self.was_touched = 0, False
        self.repairs, self.newly_unreadable, self.set_aside = [], [], []

    def load(self):
        return as_next_engine_reads(self.definitions), []

    def save(self, definitions, events):
        self.definitions = definitions

    def needs_repair(self):
        return False


class Write:
    """In place of the process that unbinds, resets or binds a card."""

    def __init__(self, rig, verb, address):
        self._rig, self._verb = rig, verb
        slot = next((slot for slot in rig.cards if bus(slot) == parse_bus_id(address)), None)
        self._card = rig.cards.get(slot)
        self._has_worked = rig.survives() and self._card and not self._card.leaving and self._write(slot)
        self._is_lost = not rig.survives()

    def _write(self, slot):
        rig, driver = self._rig, self._card.driver
        if self._verb == "unbind" and driver == "nvidia":
            rig.check(rig.on_reset, slot)
            rig.begin_unbind(slot, None)
        elif self._verb == "reset" and not driver:
            self._card.fault = None
        elif self._verb == "bind" and not driver and rig.module:
            rig.bind(slot)
        else:
            return False
        return True

    def poll(self):
        is_waiting = self._is_lost or (self._has_worked and self._verb == "unbind" and self._card.leaving)
        self.returncode = None if is_waiting else int(not self._has_worked)
        return self.returncode

    def communicate(self):
        return "", f"cannot {self._verb} the card"


@contextmanager
def scripted_host():
    """Yields the clock, the host's root and `rig`, which each run sets to its own."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        for folder in ("sys/bus/pci/devices", "dev"):
            (root / folder).mkdir(parents=True)
        for name in ("nvidiactl", "nvidia7"):
            (root / "dev" / name).touch()
        host = SimpleNamespace(clock=stack.enter_context(virtual_time()), root=root, rig=None)

        def take_census(root, minors):
            jobs = [HoldingProcess(1, 0, "root", "job", None, None, None, [], [bus(slot)]) for slot in host.rig.jobs]
            return Census(jobs, [], None)

        def popen(command, **options):
            return Write(host.rig, *command[-2:])

        def follow(process):
            return processes.Seen(process, "train") if process.pid in host.rig.reservations.alive else None

        replacements = [
            (loop, "follow_uevents", lambda wake: None),
            (holders, "take_census", take_census),
            (cards, "subprocess", SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE)),
            (processes, "identify", lambda pid, started, key, uid: (Process(pid, started, key, started), uid or 0)),
            (processes, "follow", follow),
            (processes, "lineage", lambda pid: {pid}),
        ]
        stack.enter_context(replacing(replacements))
        stack.enter_context(patch.dict(RULES, {name: RULES[name] for name in KEPT_RULES}, clear=True))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        yield host
