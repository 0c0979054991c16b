"""What the users, the scheduler, the operator and the technician do with one node."""

import signal
import sys
from collections import Counter
from contextlib import suppress

from tests.month import scheduler, sizes
from tests.month.faults import FAULTS, Cure
from tests.month.harmless import DAY_S, HARMLESS
from tests.month.host import MANAGER, PERSISTENCED, SLOTS
from tests.month.node import Refused
from tests.month.referee import Error, Mistake

HOUR_S = 3600
ROUND_S = 6  # Twice in each round: longer than health's interval.
WATCH_S = 75  # After something harmless: longer than the rules' minute.
BOOT_WATCH_S = 330  # And than the five minutes that the fabric and the ports are given after a boot.
REPAIR_S = 900  # For the engine to return a node, or to call a person.
LOOK_S = 10  # How often the operator looks at a repair.
MOST_CALLS = 3
USERS = range(20_000, 20_200)
IN_PROGRESS = 2  # A GPU's registration with the fabric.


class Site:
    def __init__(self, node, role, random):
        self.node = node
        self.host = node.host
        self.role = role
        self.random = random
        self.counts = Counter()  # Of the stories, the jobs and the calls for a person.
        self.sizes = []
        self.mistake = None
        self._referee = node.referee
        self._watch_until = 0.0
        self._faults_by_slot = Counter()

    def live(self, stories, days):
        """`stories` has times and names."""
        try:
            self._live(stories, days)
        except Mistake as mistake:
            self.mistake = mistake
            scheduler.write(self.node.record_file, scheduler.Record())  # So that it holds no breaker open.

    def _live(self, stories, days):
        """Sizes are measured each week, or four times in a shorter run, and at the end."""
        step = min(7, days / 4)
        measuring = {*(step * number for number in range(1, int(days / step) + 1)), days}
        self.node.start_engine()
        self._work_round()
        for time, name in sorted([*stories, *((day * DAY_S, "") for day in measuring)]):
            self._pass_time(time - self.node.elapsed)
            if name:
                self._live_through(name)
            else:
                self.sizes.append(sizes.measure(self.node))
                print(f"{self.node.when}: no mistake so far", file=sys.stderr)

    def _live_through(self, name):
        """The node is in service before and after each story."""
        self._await_return()
        self.counts[name] += 1
        self._referee.doing = name
        self.start_jobs()
        self.node.run(ROUND_S)
        busy = [slot for job in self.host.jobs.values() for slot in job.slots]
        slot = min(busy, key=self._faults_by_slot.__getitem__)  # A card's third fault would rightly call a person.
        self.node.note(f"{name}, slot {slot}")
        if name in HARMLESS:
            HARMLESS[name](self, slot)
        else:
            self._faults_by_slot[slot] += 1
            self._suffer(FAULTS[name], slot)
        self.node.run(max(WATCH_S, self._watch_until - self.node.elapsed))
        self._await_return()

    def _pass_time(self, seconds):
        """It is skipped, but for a round every few hours and at its end."""
        node = self.node
        end = node.elapsed + seconds
        every_s = self.role.round_hours * HOUR_S
        while end - node.elapsed > 1:
            node.skip(min(end - node.elapsed, every_s - node.elapsed % every_s))
            self._work_round()

    def _work_round(self):
        """Jobs end and start, and Prometheus scrapes."""
        self.node.run(ROUND_S)
        self.end_jobs(share=0.9)
        self.start_jobs()
        self.node.run(ROUND_S)
        self.node.scrape()

    # Jobs.

    def start_jobs(self):
        if self.node.record.reason is not None:
            return
        taken = {slot for job in self.host.jobs.values() for slot in job.slots}
        free = [slot for slot in SLOTS if slot not in taken]
        self.random.shuffle(free)
        while len(free) > 1:
            slots = [free.pop() for _ in range(self.random.choice((1, 1, 2)))]
            self.counts["jobs"] += 1
            job_id = str(self.counts["jobs"])
            uid = self.random.choice(USERS)
            self.host.start_job(job_id, uid, slots)
            self._show_jobs()
            gpus = [self.host.card(slot).uuid for slot in slots]
            self._run_hook("jobs", {"id": job_id, "gpus": gpus, "user": uid})

    def end_jobs(self, share=1):
        for job_id in list(self.host.jobs):
            if self.random.random() < share:
                self.host.end_job(job_id)
                self._run_hook(f"jobs/{job_id}/stop")
                self._show_jobs()

    def pid_on(self, slot):
        return next(job.pid for job in self.host.jobs.values() if slot in job.slots)

    def _show_jobs(self):
        with scheduler.changing(self.node.record_file) as record:
            record.jobs = list(self.host.jobs)

    def _run_hook(self, path, body=None):
        """The prolog and the epilog keep the job's record. Their own check of health is left out."""
        if self.node.engine:
            with suppress(Refused):
                self.node.ask("POST", path, body)

    # The host.

    def restart_engine(self, how):
        self.node.stop_engine(how)
        self.node.run(self.random.choice((1, 10, 900)))
        self.node.start_engine()

    def replace_driver(self):
        machine = self.host.machine
        machine.unload()
        self.node.run(self.random.uniform(20, 60))
        machine.upgrade(f"580.{100 + self.counts.total()}.05")

    def start_fabric(self, meanwhile):
        """The daemons start some time after the driver, and the fabric is up some time after them."""
        self._set_fabric(is_up=False)
        steps = [meanwhile, self._start_daemons]
        self.random.shuffle(steps)
        for step in steps:
            step()
            self.node.run(self.random.uniform(5, 30))
        self._set_fabric(is_up=True)
        self._watch_until = self.node.elapsed + BOOT_WATCH_S

    def reboot(self, how=signal.SIGTERM, cure=Cure.REBOOT):
        node = self.node
        host = self.host
        node.stop_engine(how)
        self.end_jobs()
        host.stop_daemons()
        host.machine.unload()
        with scheduler.changing(node.record_file) as record:
            record.wants_reboot = False
        node.skip(self.random.uniform(180, 600))
        node.clock.boot(20)
        host.new_boot()
        for port in host.ports:
            port.lose_manager()
        host.machine.load()
        host.take_resets()
        self._referee.treat(cure)
        self.start_fabric(meanwhile=node.start_engine)
        for slot in SLOTS:
            host.ports[slot].up()
        self._referee.treat(Cure.RESTART)  # The start of the fabric and of the ports has hidden some faults.

    def _start_daemons(self):
        self.host.daemons.start(PERSISTENCED)
        self.host.daemons.start(MANAGER)

    def _set_fabric(self, is_up):
        faults = {"links_down": 12} if self.host.preset == "a100" else {"fabric_state": IN_PROGRESS}
        for slot in SLOTS:
            self.host.set(slot, **dict.fromkeys(faults, 0) if is_up else faults)

    # A fault.

    def _suffer(self, fault, slot):
        node = self.node
        referee = self._referee
        twist = None if self.role.keeps_engine else self.random.choice((None, None, "down", "killed"))
        node.note(f"the engine is {twist or 'running'}")
        if twist == "down":
            node.stop_engine(signal.SIGKILL)
        referee.break_node(fault, slot)
        if twist == "down":
            node.run(self.random.choice((5, 1200)))
            node.start_engine()
        while not node.run_until(lambda: referee.is_out, fault.bound_s + 1):
            if not referee.has_room:
                self._wait_for_room()
        node.run(self.random.uniform(5, 30))
        self.end_jobs()
        if twist == "killed":
            node.run(self.random.uniform(0, 40))
            self.restart_engine(signal.SIGKILL)
        self._await_return()

    def _await_return(self):
        node = self.node
        referee = self._referee
        left_s = REPAIR_S
        calls = 0
        while referee.is_out or referee.fault:
            if node.record.wants_reboot:
                assert not self.host.jobs, "the engine wants a reboot under running jobs"
                self.reboot()
            self.end_jobs()
            node.run(LOOK_S)
            left_s -= LOOK_S
            repair = node.ask("GET", "repairs")[-1:]
            if left_s <= 0 or calls > MOST_CALLS:
                referee.blame(Error.KEPT_OUT, node.record.reason)
            elif repair and (need := _need_of(repair[0])):
                self._answer_call(repair[0], need)
                left_s = REPAIR_S
                calls += need != "breaker"

    def _wait_for_room(self):
        self.counts["hours behind the breaker"] += 1
        self.node.skip(HOUR_S)  # With no round within it, after which a reset might be paused halfway.
        self.node.run(ROUND_S)

    def _answer_call(self, repair, need):
        node = self.node
        node.note(f"a person is called ({need}): {repair['reason']}")
        if need == "breaker":
            self._wait_for_room()
            return
        self._pass_time(self.random.uniform(1, 3) * HOUR_S)
        fault = self._referee.fault
        if need == "limit":
            self.counts["approvals"] += 1
        elif not fault:
            self._referee.blame(Error.KEPT_OUT, repair["reason"])
        else:
            self.counts["visits" if fault.cure is Cure.TECHNICIAN else f"needless visits for {fault.name}"] += 1
            if fault.is_mended_live:
                self._referee.treat(Cure.TECHNICIAN)
            else:
                self.reboot(cure=Cure.TECHNICIAN)
            node.run(30)
        repair = node.ask("GET", f"repairs/{repair['id']}")
        if _need_of(repair) in ("limit", "failed"):
            node.ask("POST", f"repairs/{repair['id']}/approve")


def _need_of(repair):
    return "failed" if repair["state"] == "failed" and repair["holds_node"] else repair["needs_person"]
