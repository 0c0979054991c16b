"""Runs the operator's command to its end, whatever signals come."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from dcgmi_py.exits import not_started
from dcgmi_py.maintenance import say, stand_in
from dcgmi_py.maintenance.processes import find_marked

LEFTOVERS_S = 300


def execute(command: list[str], mark: int, signals: list[int]) -> int:
    if signals:
        return 128 + signals[0]
    with _mark_kept() as send_own_pid:
        try:
            process = subprocess.Popen(command, preexec_fn=send_own_pid)
        except OSError as error:
            failure = not_started(command[0], error)
            say(str(failure))
            return failure.exit
        _await_end(process, signals)
    code = process.returncode if process.returncode >= 0 else 128 - process.returncode
    say(f"The command exited with {code}.")
    was_cut_off = bool(signals) or process.returncode < 0
    has_all_ended = _await_leftovers(mark, signals, inf if was_cut_off else LEFTOVERS_S)
    if not has_all_ended:
        say("Attaching all the same.")
    return code


@contextmanager
def _mark_kept() -> Iterator[Callable[[], object] | None]:
    """Yields what the command's process calls before its exec, so that a kill at no moment leaves it unmarked."""
    words = [sys.executable, "-I", "-S", stand_in.__file__]
    quiet = subprocess.DEVNULL
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):  # With a reader left, a keeper that has died causes no SIGPIPE.
        try:
            keeper = subprocess.Popen(words, stdin=reading, stdout=quiet, stderr=quiet, start_new_session=True)
        except OSError as error:
            say(f"If this process is killed, the engine may not wait for a command under sudo: {error}.")
            yield None
            return
        yield lambda: os.write(writing, b"%d\n" % os.getpid())
        keeper.kill()
        keeper.wait()


def _await_end(process: subprocess.Popen[bytes], signals: list[int]) -> None:
    passed_on = 0
    while process.poll() is None:
        for number in signals[passed_on:]:
            passed_on += 1
            # A terminal sends these two to the command itself.
            has_got_it = number in (signal.SIGINT, signal.SIGQUIT) and sys.stdin.isatty()
            if not has_got_it:
                process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)


def _await_leftovers(mark: int, signals: list[int], seconds: float) -> bool:
    """A script may end and leave its installer running, which an attach would get in the way of.

    What a script leaves when it ends by itself may also be meant to stay, so that wait has a limit.
    """
    deadline = time.monotonic() + seconds
    count = len(signals)
    has_said = False
    while time.monotonic() < deadline and len(signals) == count:
        with suppress(OSError):  # It is unknown for now.
            left = [each for each in find_marked("/proc", mark) if each.pid != os.getpid()]
            if not left:
                return True
            if not has_said:
                limit = "" if seconds == inf else f" up to {seconds} s"
                say(f"Waiting{limit} for what it started: {', '.join(map(str, left))}. A signal attaches at once.")
            has_said = True
        time.sleep(0.5)
    return False
