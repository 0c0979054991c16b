"""One node's simulated hardware, kernel and jobs. Nothing here takes time."""

import fcntl
import shutil
from contextlib import ExitStack
from typing import NamedTuple

from hostengine.sim import machine
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.ports import SimulatedPort
from hostengine.sim.tree import Tree
from hostengine.sim.world import CONTROL_NODE, KERNEL_LOG

SLOTS = range(8)
FIRST_PID = 5_000_000  # No real process has such a one.
MANAGER = "fabric-manager"
PERSISTENCED = "persistenced"
COUNTERS = ("sys/class/infiniband/*/ports/1/counters/*", "sys/devices/system/edac/mc/mc*/?e_count")


class Job(NamedTuple):
    pid: int
    slots: list[int]
    held: ExitStack


class Host:
    def __init__(self, state_dir, preset):
        self.preset = preset
        self.folder, self.root = machine.prepare(state_dir, preset)
        self.machine = machine.Machine(self.root)
        self.tree = Tree(self.root)
        self.fabric = SimulatedFabric(self.root)
        self.daemons = SimulatedDaemons(self.root)
        self.daemons.set_mode("systemd")
        self.ports = [SimulatedPort(self.tree, slot) for slot in SLOTS]
        self.jobs = {}  # By id.

    def set(self, slot, **faults):
        for name, value in faults.items():
            self.machine.set_value(slot, name, value)

    def add(self, slot, counter, amount):
        self.set(slot, **{counter: self.card(slot).faults.get(counter, 0) + amount})

    def card(self, slot):
        return next((card for card in self.machine.world.cards if card.slot == slot), None)

    def xid(self, slot, code, recovery=None, **details):
        """`recovery` is what the driver then asks for. The simulator would go by the engine's table."""
        before = self.card(slot).faults.get("recovery_action", 0)
        self.machine.raise_xid(slot, code, **details)
        self.set(slot, recovery_action=before if recovery is None else recovery)

    def take_resets(self):
        """The slots that have been reset or bound since the last call."""
        world = self.machine.world
        slots = {card.slot for card in world.cards if "reset" in card.changed}
        if slots:
            for card in world.cards:
                card.changed = []
            world.save(self.root)
        return slots

    def swap_card(self, slot):
        if self.card(slot):
            self.machine.remove(slot, 0)
        self.machine.add(self.preset, slot)

    def zero_counters(self):
        for pattern in COUNTERS:
            for path in self.root.glob(pattern):
                path.write_text("0\n")

    def stop_daemons(self):
        self.daemons.stop(MANAGER)
        self.daemons.stop(PERSISTENCED)

    def new_boot(self):
        """The driver is not loaded yet."""
        (self.root / KERNEL_LOG).write_text("")
        world = self.machine.world
        world.lines_logged = 0
        world.save(self.root)
        self.machine.set_boot_id()
        self.zero_counters()

    def start_job(self, job_id, uid, slots):
        pid = FIRST_PID + int(job_id)
        folder = f"proc/{pid}"
        self.tree.write(f"{folder}/status", f"State:\tR (running)\nPPid:\t1\nUid:\t{uid}\t{uid}\t{uid}\t{uid}")
        self.tree.write(f"{folder}/stat", f"{pid} (python) R {'0 ' * 18}{job_id} 0")
        self.tree.write(f"{folder}/cgroup", f"0::/system.slice/slurmstepd.scope/job_{job_id}/step_0/user/task_0")
        self.tree.write(f"{folder}/comm", "python")
        self.tree.write(f"{folder}/maps", "")
        (self.root / folder / "fd").mkdir()
        held = ExitStack()
        world = self.machine.world
        cards = [card for card in world.cards if card.slot in slots]
        for number, node in enumerate([CONTROL_NODE, *(card.node for card in cards)]):
            fcntl.flock(held.enter_context((self.root / node).open()), fcntl.LOCK_SH)
            (self.root / f"{folder}/fd/{number}").symlink_to(self.root / node)
        for card in cards:
            card.pids.append(pid)
        world.save(self.root)
        for card in cards:
            self.set(card.slot, idle=0)
        self.jobs[job_id] = Job(pid, slots, held)

    def end_job(self, job_id):
        job = self.jobs.pop(job_id)
        job.held.close()
        shutil.rmtree(self.root / f"proc/{job.pid}")
        world = self.machine.world
        cards = [card for card in world.cards if job.pid in card.pids]
        for card in cards:
            card.pids.remove(job.pid)
        world.save(self.root)
        for card in cards:
            self.set(card.slot, idle=1)
