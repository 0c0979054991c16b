"""An event loop on a clock that the test turns, so that a whole engine lives through hours in moments.

Nothing runs on another thread: a thread's work is done as it is started. So a run can be repeated exactly, and no real
socket or process is ever heard.
"""

import asyncio
import selectors
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from hostengine.collectors.deadline import DeadlineReader
from hostengine.engine.poll_thread import PollThread
from hostengine.engine.reader_thread import ReaderThread
from hostengine.modules.health import checks


@dataclass
class Clock:
    """Add to `now` for a machine that was paused, and to `wall_offset` for a clock that is set."""

    now: float = 1000.0
    wall_offset: float = 1_800_000_000.0

    def monotonic(self):
        return self.now

    def unix(self):
        return self.now + self.wall_offset

    def boot(self, uptime_s):
        """The monotonic time starts again. Close the loops of the last boot first."""
        self.wall_offset += self.now - uptime_s
        self.now = uptime_s


class VirtualLoop(asyncio.SelectorEventLoop):
    """One for each engine. `kill` ends it as `kill -9` would."""

    def __init__(self, clock):
        self._clock = clock
        self._end = clock.now
        super().__init__(_Idle(self._on_idle))

    def time(self):
        return self._clock.now

    def pass_time(self, seconds=0):
        """Returns once that time is over, and nothing more is ready to run."""
        self._end = self._clock.now + seconds
        self.run_forever()

    def call(self, function, *arguments):
        """For a function that needs a running loop. What it has started runs too, but no time passes."""

        async def work():
            return function(*arguments)

        task = self.create_task(work())
        self.pass_time()
        return task.result()

    def kill(self):
        """Cut the engine off from the disk and the world first, since its tasks are unwound."""
        self.set_exception_handler(lambda loop, context: None)
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.pass_time()
        self.close()

    def _on_idle(self, timeout_s):
        """`timeout_s` is how far off the next timer is."""
        clock = self._clock
        if timeout_s is not None and clock.now + timeout_s <= self._end:
            clock.now += max(timeout_s, 1e-6)  # Less could be lost in rounding.
        else:
            clock.now = max(clock.now, self._end)
            self.stop()


class _Idle(selectors.SelectSelector):
    def __init__(self, on_idle):
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout=None):
        if timeout != 0:
            self._on_idle(timeout)
        return []


def time_of(clock):
    """Within this, `time` tells that clock's time."""
    replacements = [
        (time, "monotonic", clock.monotonic),
        (time, "monotonic_ns", lambda: int(clock.now * 1e9)),
        (time, "time", clock.unix),
        (time, "thread_time", lambda: 0.0),  # Callers rest in proportion to it.
        (checks, "monotonic", clock.monotonic),
    ]
    return replacing(replacements)


@contextmanager
def virtual_time():
    """Within this, `time` tells the time of the clock that is yielded."""
    clock = Clock()
    replacements = [
        (threading.Thread, "start", lambda thread: thread.run()),
        (threading.Thread, "join", lambda thread, timeout=None: None),
        (ThreadPoolExecutor, "submit", _submit),
        (DeadlineReader, "_serve", _work_once),
        (PollThread, "_serve", _keep_polling),
        (ReaderThread, "_serve", lambda thread: None),
        (ReaderThread, "start", _read),
    ]
    with time_of(clock), replacing(replacements):
        yield clock


@contextmanager
def replacing(replacements):
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _submit(executor, function, /, *arguments, **options):
    future = Future()
    try:
        future.set_result(function(*arguments, **options))
    except Exception as error:
        future.set_exception(error)
    return future


def _work_once(reader, work, busy):
    work()
    busy.release()


def _keep_polling(thread):
    def poll():
        if not thread._is_stopped:
            thread._poll()
            _keep_polling(thread)

    thread._loop.call_later(thread._period_s, poll)


def _read(thread, read):
    if thread.is_reading:
        thread._next = read
        return
    thread._started_at = time.monotonic()
    try:
        outcome = read()
    except Exception as error:
        outcome = error
    asyncio.get_running_loop().call_soon(thread._finish, outcome, 0)
