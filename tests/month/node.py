"""One node of the cluster: its clock, its host and its engine's process, as a script drives them."""

import io
import json
import signal
import socket
import subprocess
import sys
from http.client import HTTPResponse
from types import SimpleNamespace

from greenlet import getcurrent

from tests.harness import PROJECT, free_address
from tests.month import scheduler
from tests.month.host import Host
from tests.month.processes import Child
from tests.month.referee import Referee
from tests.virtual_time import Clock, time_of

ANSWER_S = 300


class Refused(Exception):
    pass


class Node:
    def __init__(self, folder, name, preset, bug=""):
        self.name = name
        self.clock = Clock()
        self.elapsed = 0.0  # Since the run began. No boot and no setting of the clock changes it.
        self.others_elapsed = 0.0  # Of the one that is furthest behind.
        self.awake_s = 0.0
        self.starts = 0
        self.log_file = folder / f"{name}.log"
        self.record_file = folder / "scheduler" / name
        self.record_file.parent.mkdir(exist_ok=True)
        scheduler.write(self.record_file, scheduler.Record())
        self._state_dir = folder / name
        with time_of(self.clock):
            self.host = Host(self._state_dir, preset)
        self.referee = Referee(self)
        self.engine = None
        self._process = None
        self._api = free_address()
        self._metrics = free_address()
        self._arguments = [
            *(self.record_file, bug, "--simulate", preset, "--state-dir", self._state_dir),
            *("--listen", self._api, "--metrics-listen", self._metrics),
            *("--scheduler", "slurm", "--node-name", name, "--repair", "reboot"),
        ]

    @property
    def record(self):
        return scheduler.read(self.record_file)

    def note(self, text):
        with self.log_file.open("a") as log:
            print(f"--- {self.when} {text}", file=log)

    @property
    def when(self):
        hours, seconds = divmod(round(self.elapsed), 3600)
        return f"{self.name}, day {hours // 24 + 1} {hours % 24:02}:{seconds // 60:02}:{seconds % 60:02}"

    # Time.

    def run(self, seconds):
        """The engine lives through all of this time."""
        while seconds > 0:
            step_s = min(1, seconds)
            seconds -= step_s
            self.skip(step_s)
            if self.engine:
                self.awake_s += step_s
                self._give_turn(step_s)
                assert not self.engine.has_ended, f"the engine has ended: see {self.log_file}"
            self.referee.look(step_s)

    def skip(self, seconds):
        """The node stands still, as a paused virtual machine does, while its clocks go on."""
        self.elapsed += seconds
        self.clock.now += seconds
        if self.elapsed > self.others_elapsed:
            getcurrent().parent.switch()  # They catch up.

    def run_until(self, condition, limit_s, step_s=1):
        end = self.elapsed + limit_s
        while not (outcome := condition()) and self.elapsed < end:
            self.run(step_s)
        return outcome

    def _give_turn(self, seconds):
        self.engine.take_turn(self.clock.now - seconds, self.clock.now, self.clock.wall_offset)

    # The engine.

    def start_engine(self):
        self.host.tree.write("proc/uptime", f"{self.clock.now:.2f} 0")
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", "tests.month.engine", str(theirs.fileno()), *map(str, self._arguments)]
        with theirs, self.log_file.open("a") as log:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stderr=log, cwd=PROJECT)
        self.engine = Child(self._process.pid, ours)
        self.starts += 1
        self.run(3)

    def stop_engine(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        while not self.engine.has_ended:
            self.skip(0.1)
            self._give_turn(0.1)
        code = self._process.wait()
        self.engine = None
        assert code == (0 if how == signal.SIGTERM else -how), f"the engine exited with {code}: see {self.log_file}"

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        for job_id in list(self.host.jobs):
            self.host.end_job(job_id)

    def ask(self, method, path, body=None):
        """Over REST, as the token's holder."""
        text = self._request(self._api, method, f"/v1/{path}", json.dumps(body) if body else "")
        return json.loads(text) if text else None

    def scrape(self):
        return self._request(self._metrics, "GET", "/metrics")

    def _request(self, address, method, path, body=""):
        """No library's client will do, since the engine must have turns while its answer is awaited."""
        token = (self._state_dir / "token").read_text().strip()
        head = [f"{method} {path} HTTP/1.1", f"Host: {address}", f"Authorization: Bearer {token}", "Connection: close"]
        head += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        host, port = address.split(":")
        received = bytearray()

        def is_whole():
            try:
                while data := link.recv(2**20, socket.MSG_DONTWAIT):
                    received.extend(data)
            except BlockingIOError:
                return False
            return True

        with socket.create_connection((host, port)) as link:
            link.sendall("\r\n".join([*head, "", body]).encode())
            assert self.run_until(is_whole, ANSWER_S, step_s=0.125), f"{method} {path} has no answer"
        response = HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(received)))
        response.begin()
        text = response.read().decode()
        assert response.status != 500, f"{method} {path}: {text}"
        if response.status >= 400:
            raise Refused(f"{method} {path}: {text}")
        return text
