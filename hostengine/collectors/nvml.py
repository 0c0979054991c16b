"""GPUs and their MIG instances. The cards are found in sysfs, and read by the driver process.

The supervisor decides which processes there are. This starts, feeds and kills them.
"""

import logging
import signal
import time
from collections.abc import Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from hostengine.core.host import Host
from hostengine.core.messages import SERIAL_FLAG, Heartbeat, InitFailed, Message, Reply, Xid
from hostengine.core.sessions import Session
from hostengine.engine import Engine
from hostengine.engine.child import Child
from hostengine.engine.collector import Collector
from hostengine.engine.loop import POLL_S
from hostengine.engine.poll_thread import PollThread
from hostengine.engine.reader_thread import ReaderThread
from hostengine.hotplug.sysfs import Sysfs

log = logging.getLogger(__name__)

SCAN_WAIT_S = 2  # If sysfs takes longer, the GPUs are read all the same.


class Scan(NamedTuple):
    host: Host | OSError
    started_at: float


class NvmlCollector(Collector):
    name = "nvml"

    def __init__(self, engine: Engine, sysfs: Sysfs, driver_command: Sequence[str]) -> None:
        self._engine = engine
        self._node = engine.node
        self._sysfs = sysfs
        self._driver_command = list(driver_command)
        self._children = engine.requests.children
        self._thread = ReaderThread(engine.node, self.part, self._on_scan)
        self._is_survey_due = False  # Of the whole bus, and not only of the driver's links.
        self._scan_started_at = 0.0  # Of the one that the node's view comes from.
        self._has_scanned = False
        self._watch = PollThread(self.part, POLL_S, partial(self._has_news, Sysfs(sysfs.root)), self._on_news)

    @property
    def is_reading(self) -> bool:
        return self._thread.is_reading

    @property
    def has_processes(self) -> bool:
        return bool(self._children)

    @property
    def due_at(self) -> float:
        """While its thread watches the host, a scan waits for a change."""
        is_watched = self._has_scanned and not self._watch.is_stalled
        return inf if is_watched and not self.is_reading and not self._node.host.leaving else -inf

    def poll(self, is_forced: bool) -> None:
        self._thread.report_stall()
        self._is_survey_due |= is_forced
        self._thread.start(partial(self._scan, self._is_survey_due))

    def step(self) -> None:
        for session in self._node.supervisor.sessions:
            if session not in self._children:
                self._start(session)
            if child := self._children.get(session):
                if session.stopped_at is None:
                    child.order(self._node.orders(session))
                else:
                    child.kill()

    def stop(self) -> None:
        self._watch.stop()
        for child in self._children.values():
            child.kill()

    def _has_news(self, sysfs: Sysfs) -> bool:
        """This runs on the watching thread, which has its own `sysfs`."""
        return sysfs.poll() != self._node.host or self._engine.kernel_log.has_news()

    def _on_news(self) -> None:
        if not self._engine.is_stopping:
            self.poll(is_forced=True)

    def _scan(self, is_survey: bool) -> Scan:
        started_at = time.monotonic()
        try:
            return Scan(self._sysfs.poll(is_survey), started_at)
        except OSError as error:
            return Scan(error, started_at)

    def _on_scan(self, scan: Scan) -> None:
        before = self._node.host
        self._node.host = before._replace(error=str(scan.host)) if isinstance(scan.host, OSError) else scan.host
        self._scan_started_at = scan.started_at
        self._has_scanned = True
        if not self._thread.is_reading:
            self._is_survey_due = False
        is_awaited = any(session not in self._children for session in self._node.supervisor.sessions)
        has_log_news = self._engine.read_kernel_log()
        if self._node.host != before or is_awaited or has_log_news:
            self._engine.step()
        else:
            self._engine.wake_waiters()

    def _start(self, session: Session) -> None:
        supervisor = self._node.supervisor
        now = time.monotonic()
        if session.stopped_at is not None:
            supervisor.exited(session, -signal.SIGKILL, now)
            self._engine.step_soon()
        elif self._scan_started_at < session.started_at and now - session.started_at < SCAN_WAIT_S:
            # On an old view, NVML could load a module that is being removed, or open a card that is leaving.
            self._thread.start(partial(self._scan, is_survey=True))
        else:
            log.debug("starting a driver process for %s", _cards_of(session))
            command = [*self._driver_command, SERIAL_FLAG] if session.is_serial else self._driver_command
            try:
                self._children[session] = Child(
                    command, partial(self._on_messages, session), partial(self._on_exit, session)
                )
            except OSError as error:
                self._node.on_message(session, InitFailed(f"cannot start the driver process: {error}"), now)
                supervisor.exited(session, 1, now)

    def _on_messages(self, session: Session, messages: list[Message]) -> None:
        """One step serves all that came together, since each GPU has news at an attach, and a step looks at all."""
        is_routine = True
        for message in messages:
            with self._engine.in_core():
                if isinstance(message, Xid):
                    self._engine.read_kernel_log()  # Its line tells more, so that one goes first.
                elif isinstance(message, Reply):
                    self._engine.requests.on_reply(message)
                is_routine &= self._node.on_message(session, message, time.monotonic())
        if messages and isinstance(messages[-1], Heartbeat):
            self._engine.tick()
        elif is_routine:
            self._engine.advance_timer()
            self._engine.wake_waiters()
        else:
            self._engine.step()

    def _on_exit(self, session: Session, code: int) -> None:
        del self._children[session]
        log.debug("a driver process for %s ended with %d", _cards_of(session), code)
        if not self._engine.is_stopping:
            self._node.supervisor.exited(session, code, time.monotonic())
        self._engine.tick()


def _cards_of(session: Session) -> str:
    return ", ".join(session.cards) or "no GPU"
