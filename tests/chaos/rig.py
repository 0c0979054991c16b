"""The engine under test, its surroundings, and what the threads of a run know together."""

import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dcgmi_py import Client, Refused, Unreachable
from tests.chaos.clock import FakeClock
from tests.chaos.disk import SmallDisk
from tests.harness import Engine, until

SLOTS = range(4)
MODEL = "h100"


class Killed(Exception):
    """The engine was killed before it had answered."""


@dataclass
class Life:
    """One engine process."""

    is_over: bool = False
    ids: dict = field(default_factory=dict)  # By UUID.
    uuids: dict = field(default_factory=dict)  # By id.

    def check_ids(self, pairs):
        if self.is_over:  # The answer may be from the next engine.
            return
        for gpu, uuid in (pair for pair in pairs if pair[1]):
            assert self.ids.setdefault(uuid, gpu) == gpu, f"{uuid} had the id {self.ids[uuid]}, and now has {gpu}"
            assert self.uuids.setdefault(gpu, uuid) == uuid, f"id {gpu} went from {self.uuids[gpu]} to {uuid}"


class Rig:
    def __init__(self, folder, outer_namespace):
        self.outer_namespace = outer_namespace
        # If the run itself is killed, the engine goes with it.
        self.engine = Engine(folder, preset=MODEL, wrapper=["setpriv", "--pdeathsig", "KILL"])
        self.disk, self.clock = SmallDisk(self.engine, [MODEL] * len(SLOTS)), FakeClock(folder)
        self.machine = self.engine.machine
        self.life = Life(is_over=True)
        self.may_be_detached = {False}  # Both, after a request that got no answer.
        self.unsettled_until = {}  # By UUID: until when hotplug could take a card out of its groups.
        self.pulled_out = []  # The cards.
        self.xids_raised = self.xids_in_reach = 0  # Since the last calm. A new engine skips those of an earlier module.
        self.change_is_sent = threading.Event()
        self.is_ending = threading.Event()
        self.violations = []
        self.counts = Counter()
        self._counting = threading.Lock()
        self._began = time.monotonic()

    @property
    def age_s(self):
        return time.monotonic() - self._began

    def say(self, text):
        print(f"{self.age_s:7.2f}  {text}", flush=True)

    def count(self, what, times=1):
        with self._counting:
            self.counts[what] += times

    @contextmanager
    def checking(self):
        """Any error is a violation, and ends the run while its cause is still the last thing printed."""
        try:
            yield
        except Exception:
            self.violations.append(f"at {self.age_s:.2f} s: {traceback.format_exc()}")
            self.is_ending.set()

    def start(self):
        self.engine.start(env=self.clock.environment)
        self.client = Client(self.engine.address, token=self.engine.token, timeout_s=30)
        self.life = Life()

    def kill(self):
        assert self.engine.process.poll() is None, "the engine has ended by itself"
        self.life.is_over = True
        self.engine.kill()
        self.count("engines killed")
        until(self.machine.is_held, False)

    @contextmanager
    def asking(self):
        """For requests to the engine that now lives. One may be refused, but fail only if that engine is killed."""
        life = self.life
        try:
            yield life
        except Refused as refusal:
            if refusal.status in (404, 409, 507):
                raise
            raise AssertionError(f"status {refusal.status}: {refusal}") from None
        except Unreachable:
            if life.is_over:
                raise Killed from None
            raise

    def keep_doing(self, step, pause_s):
        """Start a thread that repeats `step` whenever an engine lives."""

        def repeat():
            with self.checking():
                while not self.is_ending.wait(pause_s):
                    if not self.life.is_over:
                        with suppress(Killed):
                            step()

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        return thread
