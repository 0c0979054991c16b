"""All that chaos does. What can be done next depends only on what was done before, so a seed repeats its actions."""

import os
import signal
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from math import inf
from pathlib import Path

from dcgmi_py import Refused
from hostengine.sim import SimulationError
from tests.chaos.rig import MODEL, SLOTS, Killed
from tests.harness import TEMP, until
from tests.parts import send_uevents

PATIENCE_S = 30
VERSIONS = ("535.261.03", "570.86", "580.95.05", "595.45.04")
XIDS = (13, 31, 48, 63, 79, 94, 119)
JUMPS_S = (90, 3600, 86_400, 400 * 86_400)

KINDS = {}  # For each method's name: its weight, and what gives the things that it could be done to.


def action(targets=lambda self: [None], weight=1):
    def register(method):
        KINDS[method.__name__] = weight, targets
        return method

    return register


class Actions:
    def __init__(self, rig, random):
        self._rig, self._random, self._machine = rig, random, rig.machine

    def do_one(self):
        """A kind that has not had its turn goes first, so that a short run covers them all."""
        possible = {kind: found for kind, (_, targets) in KINDS.items() if (found := targets(self))}
        kinds = [kind for kind in possible if not self._rig.counts[kind]] or list(possible)
        (kind,) = self._random.choices(kinds, [KINDS[kind][0] for kind in kinds])
        target = self._random.choice(possible[kind])
        self._rig.say(kind if target is None else f"{kind} {target}")
        self._rig.count(kind)
        getattr(self, kind)(*[target] * (target is not None))
        self._check_latch()
        time.sleep(self._random.choice((0, 0, 0.1, 0.3, 1)))

    def _slots(self, *drivers):
        return [card.slot for card in self._machine.world.cards if self._machine.driver_of(card) in drivers]

    def _bound(self):
        return self._slots("nvidia")

    def _unbound(self):
        return self._slots(None)

    def _empty(self):
        return sorted(set(SLOTS) - set(self._slots("nvidia", "vfio-pci", None)))

    def _other_versions(self):
        return [version for version in VERSIONS if version != self._machine.world.module]

    # Cards.

    @action(lambda self: self._slots("nvidia", "vfio-pci"))
    def unbind(self, slot):
        with self._hotplug("unbind", slot):
            self._machine.unbind(slot, PATIENCE_S)

    @action(_bound)
    def unbind_under_a_job(self, slot):
        with self._hotplug("unbind", slot):
            with self._machine.job(slot), suppress(SimulationError):
                self._machine.unbind(slot, self._random.uniform(0.5, 3))
            self._machine.unbind(slot, PATIENCE_S)

    @action(_unbound, weight=4)
    def bind(self, slot):
        with self._hotplug("bind", slot):
            self._machine.bind(slot)

    @action(_bound)
    def rebind(self, slot):
        self.unbind(slot)
        self.bind(slot)

    @action(_bound, weight=0.5)
    def give_to_vfio(self, slot):
        self.unbind(slot)
        with self._hotplug("bind", slot):
            self._machine.bind(slot, "vfio-pci")

    @action(lambda self: self._slots("nvidia", "vfio-pci", None))
    def pull_out(self, slot):
        with self._hotplug("remove", slot) as card:
            self._machine.remove(slot, PATIENCE_S)
        self._rig.pulled_out.append(card)

    @action(_empty, weight=4)
    def put_back(self, slot):
        """Any card that is out, so also one from another slot."""
        card = self._rig.pulled_out.pop(self._random.randrange(len(self._rig.pulled_out)))
        self._announce("add", self._machine.add(MODEL, slot, card.uuid))

    @action(_bound, weight=0.5)
    def replace(self, slot):
        self.pull_out(slot)
        self._announce("add", self._machine.add(MODEL, slot))

    @contextmanager
    def _hotplug(self, uevent, slot):
        (card,) = (card for card in self._machine.world.cards if card.slot == slot)
        self._rig.unsettled_until[card.uuid] = inf
        yield card
        self._announce(uevent, card)

    # Faults.

    @action(_bound, weight=0.7)
    def lose(self, slot):
        self._machine.set_fault(slot, "lost")

    @action(_bound, weight=0.7)
    def hang(self, slot):
        self._machine.set_fault(slot, "hang")

    @action(_bound, weight=0.7)
    def crash(self, slot):
        self._machine.set_fault(slot, "crash")

    @action(lambda self: [card.slot for card in self._machine.world.cards if card.fault and card.minor is not None], 3)
    def repair(self, slot):
        self._machine.heal(slot)

    @action(_bound, weight=2)
    def raise_xid(self, slot):
        self._machine.raise_xid(slot, self._random.choice(XIDS))
        self._rig.xids_raised += 1
        self._rig.xids_in_reach += 1

    # The driver.

    @action()
    def detach(self):
        self._request(is_detach=True)

    @action(weight=4)
    def attach(self):
        self._request(is_detach=False)

    @action(weight=0.5)
    def reload_driver(self):
        self.upgrade_driver(self._machine.world.module)

    @action(_other_versions, weight=0.5)
    def upgrade_driver(self, version):
        is_detached = self._request(is_detach=True)
        if not is_detached:  # On a full disk, only ending the engine frees the driver.
            self._rig.kill()
        self._machine.unload()
        self._announce("remove")
        if not is_detached:
            self._rig.start()
        self._machine.install(version)
        assert not self._request(is_detach=False), "an attach succeeded with no module"
        self._rig.xids_in_reach = 0
        self._machine.load()
        self._announce("add")
        self.attach()

    @action(_other_versions, weight=0.5)
    def mismatch_library(self, version):
        self._machine.install(version)
        self._kill_children()
        time.sleep(self._random.uniform(0, 2))
        self._machine.install(self._machine.world.module)

    def _request(self, is_detach):
        """Returns whether the engine acknowledged it."""
        rig, name = self._rig, "detach" if is_detach else "attach"
        try:
            with rig.asking():
                getattr(rig.client, f"{name}_driver")()
            rig.may_be_detached, outcome = {is_detach}, "acknowledged"
        except Refused as refusal:
            outcome = f"refused with {refusal.status}"
        except Killed:
            rig.may_be_detached, outcome = rig.may_be_detached | {is_detach}, "cut off by a kill"
        rig.say(f"  {name} {outcome}")
        rig.count(f"driver requests {outcome}")
        return outcome == "acknowledged"

    def _check_latch(self):
        rig, driver = self._rig, self._rig.client.driver()
        is_detached = driver["state"] == "detached"
        assert is_detached in rig.may_be_detached, f"the last answer to an attach or a detach does not fit {driver}"
        assert not (is_detached and self._machine.is_held()), "the driver is detached, and still held"
        rig.may_be_detached = {is_detached}

    # Processes.

    @action()
    def kill_engine(self):
        self._rig.kill()
        self._rig.start()

    @action(weight=2)
    def kill_engine_in_a_change(self):
        self._rig.change_is_sent.clear()
        self._rig.change_is_sent.wait(PATIENCE_S)
        time.sleep(self._random.uniform(0, 0.01))
        self.kill_engine()

    @action(lambda self: ["attach", "detach"])
    def kill_engine_in_a_request(self, name):
        def ask():
            with self._rig.checking():
                self._request(is_detach=name == "detach")

        (asking := threading.Thread(target=ask)).start()
        time.sleep(self._random.uniform(0, 0.02 if name == "detach" else 0.5))
        self._rig.kill()
        asking.join()
        self._rig.start()

    @action(weight=2)
    def kill_driver_process(self):
        if not self._rig.engine.children:  # It is detached, or waits to try again.
            self.attach()
        self._kill_children()

    def _kill_children(self):
        for pid in self._rig.engine.children:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self._rig.count("driver processes killed")

    # Uevents.

    @action(lambda self: ["add", "remove", "bind", "unbind"])
    def flood_with_false_uevents(self, uevent):
        send_uevents.send(self._rig.outer_namespace, uevent, times=2000)
        self._rig.count("uevents sent", 2000)
        until(_unread_uevent_bytes, [0])

    def _announce(self, uevent, card=None):
        """Without a card it is about the module. Of every three, one is lost and one repeated."""
        rig = self._rig
        times = (1, 0, 5)[rig.counts["uevents due"] % 3]
        send = partial(send_uevents.send, rig.outer_namespace, uevent, times)
        send(f"/devices/pci0000:00/{card.address}", "pci") if card else send("/module/nvidia", "module")
        for what, number in (("due", 1), ("sent", times), ("lost", times == 0), ("repeated", times > 1)):
            rig.count(f"uevents {what}", number)

    # The disk and the clock.

    @action(lambda self: [] if self._rig.disk.is_full else [0, 0, 4096, 8192, 16_384])
    def fill_disk(self, spare_bytes):
        rig, refusals = self._rig, self._rig.counts["changes refused with 507"]
        rig.disk.fill(spare_bytes)
        until(lambda: spare_bytes or rig.counts["changes refused with 507"] > refusals or rig.is_ending.is_set())

    @action(lambda self: [None] * self._rig.disk.is_full, weight=4)
    def free_disk(self):
        self._rig.disk.free()

    @action(lambda self: JUMPS_S)
    def set_clock_forward(self, seconds):
        self._jump(seconds)

    @action(lambda self: JUMPS_S)
    def set_clock_back(self, seconds):
        self._jump(-seconds)

    def _jump(self, seconds):
        """The time in the engine's next answer shows that the jump has reached it."""
        self._rig.clock.jump(seconds)
        offset_s, before = self._rig.clock.offset_s, time.time()
        with closing(self._rig.client.stream_samples([TEMP])) as rounds:
            shown = next(rounds)["time"] - offset_s
        assert before - 1 < shown < time.time() + 1, f"the engine's clock is {shown - before:+.0f} s from its setting"


def _unread_uevent_bytes():
    """For each listener in this namespace, where the engine is the only one."""
    rows = [line.split() for line in Path("/proc/self/net/netlink").read_text().splitlines()[1:]]
    return [int(row[4]) for row in rows if int(row[1]) == send_uevents.NETLINK_KOBJECT_UEVENT and int(row[3], 16)]
