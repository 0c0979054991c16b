"""Real processes on one virtual clock. One runs at a time: its parent gives it a turn, and waits for the answer."""

import gc
import os
import runpy
import signal
import socket
import struct
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from math import ceil, inf
from pathlib import Path

from hostengine.core.messages import SERIAL_FLAG
from tests.month import threads

DRIVER = "hostengine.sim.driver"
TURN = struct.Struct("ddd")  # The time at its start, the time at its end, and the wall clock's offset.
ANSWER = struct.Struct("di")  # When the process next has something to do, and its and its children's threads.
TICKS_PER_S = 100  # A child's timers are rounded up to these, so that many share a turn.
START_S = 0.3  # How long a child takes to start.
RESET_S = 10  # And `nvidia-smi -r` to work.
PATIENCE_S = 300  # Of real time, for one turn.

children = []

_Popen = subprocess.Popen


class Child:
    """The parent's end."""

    def __init__(self, pid, link, wakes_at=0.0):
        self.pid = pid
        self.wakes_at = wakes_at
        self.threads = 0
        self.has_ended = False
        self._link = link
        link.settimeout(PATIENCE_S)

    def take_turn(self, start, end, wall_offset):
        answer = b""
        with suppress(ConnectionError):
            self._link.send(TURN.pack(start, end, wall_offset))
            answer = self._link.recv(ANSWER.size)
        if answer:
            wakes_at, self.threads = ANSWER.unpack(answer)
            self.wakes_at = ceil(wakes_at * TICKS_PER_S) / TICKS_PER_S if wakes_at < inf else inf
        else:
            self.has_ended = True
            self._link.close()
            _await_exit(self.pid)


def serve(link, clock, work):
    """The child's end: runs `work` as its main thread. It does not return."""
    threads.start(partial(_run_main, work))
    while turn := link.recv(TURN.size):
        start, end, clock.wall_offset = TURN.unpack(turn)
        clock.now = max(clock.now, start)
        while True:
            _run_ready(clock)
            wakes_at = min([threads.next_deadline(), *(child.wakes_at for child in children)])
            clock.now = max(clock.now, min(wakes_at, end))
            if wakes_at > end:
                break
        link.send(ANSWER.pack(wakes_at, len(threads.waiting) + sum(child.threads for child in children)))
    os._exit(0)


def install(clock):
    """From now on, a `python -m MODULE` that this process starts takes turns. Most are forked from it."""
    subprocess.Popen = type("Popen", (Popen,), {"clock": clock})


class Popen(_Popen):
    def __init__(self, command, **options):
        if command[0] != sys.executable:  # One of the simulated host's shell scripts, which print a version.
            super().__init__(command, **options)
            _await_exit(self.pid)
            return
        words = _on_simulated_host(*command[command.index("-m") + 1 :])
        ours, theirs = socket.socketpair()
        with theirs:
            if words[0] == DRIVER and SERIAL_FLAG not in words:  # Its memory is measured, so it must inherit none.
                command = [sys.executable, "-m", "tests.month.inside", str(theirs.fileno()), *words]
                super().__init__(command, pass_fds=[theirs.fileno()], **options)
            else:  # At `preexec_fn` the child has its standard streams and its session. It never gets to the exec.
                super().__init__(command, preexec_fn=partial(_become, words, theirs, self.clock), **options)
        children.append(Child(self.pid, ours))


def _on_simulated_host(module, *arguments):
    """The simulated systemctl and nvidia-smi are reached through an exec, which would leave the virtual clock."""
    if module != "hostengine.programs.host_tool":
        return [module, *arguments]
    root, _, _, _, program, *words = arguments
    return ["hostengine.sim.tools", root, Path(program).name, *words]


def run_module(words):
    time.sleep(RESET_S if "-r" in words else START_S)
    sys.argv = words
    runpy.run_module(words[0], run_name="__main__")


def _become(words, link, clock):
    inherited = (dict(threads.waiting), list(children))  # noqa: F841  To free a greenlet would run its clean-up.
    threads.waiting.clear()
    children.clear()
    gc.freeze()
    gc.enable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.closerange(3, link.fileno())
    os.closerange(link.fileno() + 1, 4096)
    serve(link, clock, partial(run_module, words))


def _run_ready(clock):
    """Until all threads and children wait."""
    while True:
        has_run = False
        while threads.run_ready():
            has_run = True
        due = [child for child in children if has_run or child.wakes_at <= clock.now]  # A thread may have sent news.
        if not due:
            return
        for child in due:
            child.take_turn(clock.now, clock.now, clock.wall_offset)
            if child.has_ended:
                children.remove(child)


def _run_main(work):
    code = 0
    try:
        work()
    except SystemExit as ending:
        code = ending.code or 0
    except Exception:
        code = traceback.format_exc()
    if isinstance(code, str):
        print(code, file=sys.stderr)
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else 1)


def _await_exit(pid):
    with suppress(ChildProcessError):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
