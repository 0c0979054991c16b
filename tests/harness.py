"""Runs the real commands, and talks to them as a user would."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dcgmi_py import Client, Refused
from hostengine.sim import machine

PROJECT = Path(__file__).parents[1]
STRANGER = (sys.executable, PROJECT / "tests/stranger.py")  # A wrapper for the engine.
TEMP, POWER, POWER_LIMIT = 150, 155, 160
OWN_PORTS = 400


def command(name):
    return str(Path(sys.executable).with_name(name))


def until(probe, expected=True, seconds=30, pause_s=0.05):
    """Wait for probe() to equal `expected`, or by default to be truthy, and return its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = probe()
        if value if expected is True else value == expected:
            return value
        assert time.monotonic() < deadline, f"got {value!r}, and not {expected!r}"
        time.sleep(pause_s)


def free_address():
    """Each test process takes ports in turn from its own range, below those that the kernel gives to clients."""
    for port in islice(_PORTS, OWN_PORTS):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return f"127.0.0.1:{port}"
    raise AssertionError("no port is free")


def _own_ports():
    """An abstract socket's name claims the range against other test runs, until this process ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        for first in range(20_000, 32_000, OWN_PORTS):
            try:
                claim.bind(f"\0hostengine-test-ports-{first}")
            except OSError:
                continue
            yield from cycle(range(first, first + OWN_PORTS))


_PORTS = _own_ports()


class Engine:
    """A `hostengine` process. Simulated, unless `preset` is None."""

    def __init__(self, folder, *flags, preset="workstation", wrapper=()):
        self.state_dir, self.log_file = folder / "state", folder / "engine.log"
        self.address, self.metrics_address = free_address(), free_address()
        self.metrics_url = f"http://{self.metrics_address}"
        self.preset, self.process = preset, None
        self.command = [
            *map(str, (*wrapper, command("hostengine"), "--state-dir", self.state_dir, "-c", 200)),
            *("--listen", self.address, "--metrics-listen", self.metrics_address),
            *(("--simulate", preset) if preset else ()),
            *map(str, flags),
        ]
        self.http = httpx.Client(base_url=f"http://{self.address}", timeout=30, trust_env=False)

    @property
    def machine(self):
        """The simulated machine, which can also be changed before the engine starts."""
        root = self.state_dir / "simulated" / self.preset / "host"
        return machine.Machine(root if root.exists() else machine.prepare(self.state_dir, self.preset)[1])

    @property
    def token(self):
        return (self.state_dir / "token").read_text().strip()

    @property
    def client(self):
        return Client(self.address, token=self.token, timeout_s=30)

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def children(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def start(self, **options):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(self.command, **{"stderr": log} | options)
        until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.probe("/health") in (200, 401)
        except httpx.TransportError:
            return False

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def send(self, method, path, **options):
        return self.http.request(method, path, headers={"Authorization": f"Bearer {self.token}"}, **options)

    def cli_command(self, subcommand, *arguments):
        return [command("dcgmi_py"), subcommand, "--host", self.address, *map(str, arguments)]

    def cli(self, *arguments, exits=0):
        return run(self.cli_command(*arguments), exits, env={"DCGMI_TOKEN": self.token})

    def sim(self, *arguments, exits=0):
        return run([command("hostengine-sim"), *arguments, "--state-dir", self.state_dir], exits)

    def probe(self, path):
        return self.http.get(f"{self.metrics_url}{path}").status_code

    def scrape(self):
        return self.http.get(f"{self.metrics_url}/metrics").raise_for_status().text

    def series(self, name):
        families = text_string_to_metric_families(self.scrape())
        return [s for family in families for s in family.samples if s.name in (name, f"{name}_total")]

    def value(self, name):
        (sample,) = self.series(name)
        return sample.value

    def reporting(self, name="DCGM_FI_DEV_GPU_TEMP"):
        return sorted(int(sample.labels["gpu"]) for sample in self.series(name))

    def states(self):
        return {gpu["id"]: gpu["state"] for gpu in self.client.gpus()}

    def unbind(self, slot):
        self.machine.unbind(slot, 30)
        until(lambda: self.states()[slot], "detached")

    def bind(self, slot):
        self.machine.bind(slot)
        until(lambda: self.states()[slot], "ok")

    def restart(self):
        self.kill()
        until(lambda: not self.machine.is_held())
        self.start()
        until(lambda: self.client.driver()["state"] != "waiting")

    def events(self, kind):
        return [event for event in self.client.events() if event["kind"] == kind]


def drained_slurm(folder):
    """The flags and the wrapper for an engine beside a stand-in for Slurm, whose one node an operator has drained."""
    (folder / "bin").mkdir()
    for name, answer in (
        ("sinfo", r"n1|idle+drain|gpu:4|1|fans\036\n"),
        ("squeue", r"JOBID|STATE\n"),
        ("scontrol", ""),
    ):
        (folder / "bin" / name).write_text(f"#!/bin/sh\nprintf '{answer}'\n")
        (folder / "bin" / name).chmod(0o755)
    wrapper = ("env", f"PATH={folder}/bin:{os.environ['PATH']}")
    return ("--scheduler", "slurm", "--node-name", "n1", "--repair", "drain"), wrapper


def reboot(simulated):
    """What a boot does to a simulated machine on which no engine runs."""
    until(lambda: not simulated.is_held())
    for card in simulated.world.cards:
        simulated.reset(card.slot)
    (simulated.root / "dev/kmsg").write_text("")
    simulated.set_boot_id()


def fill_disk(engine, folder):
    """The folder is a small file system in the engine's own mounts. Returns the file that fills it."""
    disk = Path(f"/proc/{engine.process.pid}/root{folder}")
    filler = disk / "filler"

    def is_full():
        with pytest.raises(OSError, match="No space"), filler.open("ab") as file:
            file.write(bytes(2**21))
        # A write that is under way gives the room of its journal back when it ends.
        return not any(disk.glob("*-journal")) and not shutil.disk_usage(disk).free

    until(is_full)
    return filler


def run(words, exits=0, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=180, **options)
    assert done.returncode == exits, f"{words} exited with {done.returncode}: {done.stdout} {done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def refused(status, code, match=None):
    with pytest.raises(Refused, match=match) as caught:
        yield
    assert (caught.value.status, caught.value.code) == (status, code)


def needs(program):
    """CI installs it, so there a missing one is a failure."""
    return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"needs {program}")


def can_unshare(*flags):
    try:
        return subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
