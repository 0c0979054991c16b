"""Runs reads of which some may never return, so that one sick device does not hide the others."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

PATIENCE_S = 1.5  # It is waited twice at most, which is less than a collector may take.

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
Inbox = SimpleQueue[tuple[Callable[[], None], threading.Lock]]


class DeadlineReader(Generic[K, T]):
    """Each key has one read outstanding at most, so a blocked one holds one thread, however long it lasts."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._outstanding: set[K] = set()
        self._idle: list[Inbox] = []  # Of the threads that wait for work.

    def read_all(self, reads: Mapping[K, Callable[[], T]]) -> dict[K, T]:
        """The results that came in time. A read's exception is raised here."""
        waiting: SimpleQueue[K] = SimpleQueue()
        outcomes: dict[K, T | Exception] = {}

        def work() -> None:
            while True:
                try:
                    key = waiting.get_nowait()
                except Empty:
                    return
                try:
                    outcomes[key] = reads[key]()
                except Exception as error:
                    outcomes[key] = error
                self._outstanding.discard(key)

        due = [key for key in reads if key not in self._outstanding]
        if not due:
            return {}
        for key in due:
            waiting.put(key)
        self._outstanding.update(due)
        try:
            busy = _wait_for([self._start(work)])  # One thread is the cheapest, and enough while all are well.
            if busy:
                _wait_for([*busy, *(self._start(work) for _ in range(waiting.qsize()))])
        except RuntimeError:  # A thread cannot start.
            self._outstanding.difference_update(due)
            raise
        results = {}
        for key, outcome in dict(outcomes).items():
            if isinstance(outcome, Exception):
                raise outcome
            results[key] = outcome
        return results

    def _start(self, work: Callable[[], None]) -> threading.Lock:
        """Returns a lock that is held until the work is done."""
        busy = threading.Lock()
        busy.acquire()
        if self._idle:
            self._idle.pop().put((work, busy))
        else:
            threading.Thread(target=self._serve, args=(work, busy), name=self._name, daemon=True).start()
        return busy

    def _serve(self, work: Callable[[], None], busy: threading.Lock) -> None:
        """One thread stays for the next scan, since to start one costs as much as to wake it ten times."""
        inbox: Inbox = SimpleQueue()
        while True:
            work()
            stays = not self._idle
            if stays:
                self._idle.append(inbox)
            busy.release()
            if not stays:
                return
            work, busy = inbox.get()


def _wait_for(locks: list[threading.Lock]) -> list[threading.Lock]:
    """Returns those that are still held."""
    deadline = time.monotonic() + PATIENCE_S
    return [lock for lock in locks if not lock.acquire(timeout=max(0, deadline - time.monotonic()))]
