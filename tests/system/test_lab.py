"""A lab with no scheduler: three Unix users with no token and an empty environment share two simulated GPUs.

The users are real uids with no accounts. They and the engine have a mount namespace with a /run of its own.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from dcgmi_py.locations import SOCKET
from tests.harness import can_unshare, command, run, until
from tests.namespaces import mounts_for_other_users

ADA, BOB, CAT = USERS = (61_001, 61_002, 61_003)
MACHINE = "/run/machine"
JOB = f"""
import contextlib, os, pathlib
from hostengine.sim.machine import Machine

machine = Machine(pathlib.Path("{MACHINE}"))
slots = [card.slot for card in machine.world.cards if card.uuid in os.environ["CUDA_VISIBLE_DEVICES"]]
with contextlib.ExitStack() as jobs:
    for slot in slots:
        jobs.enter_context(machine.job(slot))
    print(*slots, flush=True)
    input()
    assert all(card.pids == [os.getpid()] for card in machine.world.cards if card.slot in slots)
"""

pytestmark = pytest.mark.skipif(os.geteuid() or not can_unshare("-m"), reason="needs root, to be three other users")


class Lab:
    def __init__(self, prepare, spawn):
        self._spawn = spawn
        machine = prepare(preset="h100").machine
        for slot in range(2, 8):
            machine.remove(slot, 5)
        run(["chmod", "-R", "a+rwX", machine.root])  # The users' jobs open the simulated GPUs.
        # The engine only gets the /run, since its own folders may be in one that is covered.
        self._engines = self._namespace([], ["mount -t tmpfs -o mode=755 none /run", "mkdir -m 755 /run/hostengine"])
        share_machine = shlex.join(["mount", "--mkdir", "--bind", str(machine.root), MACHINE])
        self._users = self._namespace(self._engines, [share_machine, *mounts_for_other_users()])
        self.engine = prepare("--socket", SOCKET, "--reserve-max-gpus", 2, preset="h100", wrapper=self._engines).start()
        until(self.engine.reporting, [0, 1])

    def _namespace(self, outer, script):
        words = [*outer, "unshare", "-m", "sh", "-ec", "; ".join([*script, "echo ready", "exec cat"])]
        keeper = self._spawn(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert keeper.stdout.readline() == "ready\n"
        return ["nsenter", "--mount", "--target", keeper.pid]

    def _words(self, uid, *words):
        return [*self._users, "--setuid", uid, "--setgid", uid, "env", "-i", command("dcgmi_py"), *words]

    def cli(self, uid, *words, exits=0):
        return run(self._words(uid, *words), exits)

    def submit(self, uid, *flags):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return self._spawn(self._words(uid, "run", "--wait", *flags, "--", sys.executable, "-c", JOB), **pipes)

    def queue(self):
        return [(each["uid"], each["gpus"]) for each in self.engine.client.reservations()]

    def seconds(self, uid):
        return sum(row["gpu_seconds"] for row in self.engine.client.usage("user") if row["key"] == str(uid))


def finish(job):
    job.communicate("\n", timeout=60)
    assert job.returncode == 0


def test_three_users_queue_never_share_a_card_and_get_a_report_that_adds_up(prepare, spawn):
    began = time.time()
    lab = Lab(prepare, spawn)
    ready = time.time()

    # Ada has one GPU. Bob wants both, and Cat, who comes later, does not get the free one before him.
    ada = lab.submit(ADA)
    assert ada.stdout.readline() == "0\n"
    bob = lab.submit(BOB, "-n", 2)
    assert "place 1" in bob.stderr.readline()
    impatient = lab.submit(ADA)
    assert "place 2" in impatient.stderr.readline()
    cat = lab.submit(CAT, "--host", lab.engine.address)  # The port leads to the socket.
    assert "place 3" in cat.stderr.readline()
    impatient.send_signal(signal.SIGINT)
    assert impatient.wait(60) == 130
    assert "place 2" in cat.stderr.readline()
    assert lab.queue() == [(ADA, [0]), (BOB, []), (CAT, [])]
    assert lab.engine.value("hostengine_reservations_waiting") == 2

    seen = json.loads(lab.cli(BOB, "reservations", "--format", "json").stdout)
    assert [each["user"] for each in seen] == [None, str(BOB), None]
    assert "may have 2 GPUs" in lab.cli(ADA, "select", "-n", 2, "--hold", 60, exits=225).stderr
    lab.cli(BOB, "reservations", "--end", seen[0]["id"], exits=239)

    until(lambda: lab.seconds(ADA))
    assert lab.queue() == [(ADA, [0]), (BOB, []), (CAT, [])]
    finish(ada)
    ada_left = time.time()
    assert bob.stdout.readline() == "0 1\n"
    until(lambda: lab.seconds(BOB))
    assert lab.queue() == [(BOB, [0, 1]), (CAT, [])]
    finish(bob)
    bob_left = time.time()
    cats = cat.stdout.readline()
    ada = lab.submit(ADA)
    assert {cats, ada.stdout.readline()} == {"0\n", "1\n"}
    until(lambda: lab.seconds(CAT))
    finish(cat)
    finish(ada)
    cat_left = time.time()
    until(lab.queue, [])

    def report():
        return lab.engine.client.usage("user")

    def idle_seconds():
        return sum(row["gpu_seconds"] for row in report() if row["kind"] == "idle")

    idle = idle_seconds()
    until(lambda: idle_seconds() > idle + 4)  # The ledger has seen both cards empty.
    rows = report()
    used = {row["key"]: row["gpu_seconds"] for row in rows if row["kind"] == "tenant"}
    assert used.keys() == set(map(str, USERS))
    late_s = 4  # A start and an end are each seen at the next sample.
    assert used[str(ADA)] <= (ada_left - ready) + (cat_left - bob_left) + 2 * late_s
    assert used[str(BOB)] <= 2 * (bob_left - ada_left + late_s)
    assert used[str(CAT)] <= cat_left - bob_left + late_s
    assert 2 * (cat_left - ready - late_s) <= sum(row["gpu_seconds"] for row in rows) <= 2 * (time.time() - began)
    for uid in USERS:
        own = json.loads(lab.cli(uid, "usage", "--format", "json").stdout)
        assert {row["key"]: row["gpu_seconds"] for row in own if row["kind"] == "tenant"} == {str(uid): used[str(uid)]}
        named_or_hidden = sum(row["gpu_seconds"] for row in own if row["kind"] in ("tenant", "other"))
        assert named_or_hidden == pytest.approx(sum(used.values()), abs=0.01)
