"""Threads that take turns, so that it is known when all of them wait and the clock may jump.

Each is a greenlet, and runs until it waits for a lock, a socket, a child or the time. `install` must come before the
imports of the code that is to use them.
"""

import os
import queue
import select
import selectors
import sys
import threading
import time
from math import inf

from greenlet import getcurrent, greenlet

LEAST_WAIT_S = 1e-6  # Less could be lost in rounding, and a loop would then never reach its deadline.

waiting = {}  # The condition and the deadline of each thread that is not running.

_select = select.select
_waitpid = os.waitpid


def wait(condition, timeout_s=None):
    """Returns what the condition last gave."""
    if (outcome := condition()) or (timeout_s is not None and timeout_s <= 0):
        return outcome
    deadline = inf if timeout_s is None else time.monotonic() + max(timeout_s, LEAST_WAIT_S)
    waiting[getcurrent()] = (condition, deadline)
    getcurrent().parent.switch()
    return condition()


def start(work):
    thread = greenlet(work)
    waiting[thread] = (lambda: True, inf)
    return thread


def run_ready():
    """Gives each thread that can go on one turn. Returns whether any could."""
    has_run = False
    now = time.monotonic()
    for thread, (condition, deadline) in list(waiting.items()):
        if deadline <= now or condition():
            del waiting[thread]
            thread.parent = getcurrent()
            thread.switch()
            has_run = True
    return has_run


def next_deadline():
    return min((deadline for _, deadline in waiting.values()), default=inf)


def install():
    threading.Lock = threading._allocate_lock = Lock  # Events, conditions, queues and futures are built on it.
    threading.Thread.start = _start_thread
    threading.Thread.join = lambda thread, timeout=None: wait(lambda: thread.turns.dead, timeout)
    threading.Thread.is_alive = lambda thread: not thread.turns.dead
    threading._time = queue.time = lambda: time.monotonic()  # They have imported the real one.
    queue.SimpleQueue = queue._PySimpleQueue
    time.sleep = lambda seconds: wait(bool, seconds)
    select.select = _select_in_turn
    selectors.DefaultSelector = Selector
    os.waitpid = _waitpid_in_turn


class Lock:
    def __init__(self):
        self._is_locked = False

    def acquire(self, blocking=True, timeout=-1):
        if self._is_locked:
            timeout_s = None if timeout < 0 else timeout
            if not blocking or not wait(lambda: not self._is_locked, timeout_s):
                return False
        self._is_locked = True
        return True

    def release(self, *exception):
        self._is_locked = False

    def locked(self):
        return self._is_locked

    __enter__ = acquire
    __exit__ = _at_fork_reinit = release


class Selector(selectors.EpollSelector):
    def select(self, timeout=None):
        wait(lambda: self._selector.poll(0, 1), timeout)
        return super().select(0)


def _start_thread(thread):
    def run():
        try:
            thread.run()
        except Exception:
            threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), thread]))

    thread.turns = start(run)


def _select_in_turn(reading, writing, failing, timeout=None):
    wait(lambda: any(_select(reading, writing, failing, 0)), timeout)
    return _select(reading, writing, failing, 0)


def _waitpid_in_turn(pid, options):
    if not options & os.WNOHANG:
        wait(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    return _waitpid(pid, options)
