"""Observes, lets the core decide, and acts. Start-up, hotplug and recovery are all this one loop."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

from hostengine.core.definitions import Definitions
from hostengine.core.entity import State
from hostengine.core.messages import GATHER_S, HEARTBEAT_S
from hostengine.core.module import Module
from hostengine.core.node import BASIC_WATCH, Node
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.states import STARTING
from hostengine.engine.clock import WallClock
from hostengine.engine.collector import Collector
from hostengine.engine.requests import Requests
from hostengine.engine.state_writer import Change, StateWriter, restore
from hostengine.engine.streams import Streams
from hostengine.hotplug import kernel_log
from hostengine.hotplug.kernel_log import KernelLog
from hostengine.hotplug.sysfs import Sysfs
from hostengine.hotplug.uevents import follow_uevents
from hostengine.store.database import Database

log = logging.getLogger(__name__)

POLL_S = 0.5  # As often as a waiting unbind looks for holders.
LEAVING_POLL_S = 0.25  # The supervisor's open and closed periods need a finer clock.
LATE_S = 0.02  # A heartbeat that is no later than this stands in for the timer.
FIRST_READING_S = 2
STORED_S = 2
# News in the kernel log is read after a scan of the cards, so that a line about a new card finds it. A scan may stall.
LOG_WAIT_S = 2


class About(NamedTuple):
    """For display only."""

    hostname: str
    started: float
    simulated: bool
    socket: str | None = None  # The path of the API's Unix socket.


class Engine:
    def __init__(self, about: About, database: Database, sysfs: Sysfs, expected_gpus: int) -> None:
        """Raises OSError if the host cannot be read."""
        host = sysfs.poll()
        definitions, self.journal = restore(database)
        name = "simulated engine" if about.simulated else "engine"
        self.journal.record(Notice("engine_started", f"the {name} has started"))
        self.about = about
        self.root = sysfs.root  # The host's sys/ and proc/ are here.
        self.node = Node(definitions, expected_gpus, sysfs.boot_id())
        self.node.host = host
        self.node.booted_at = sysfs.booted_at()
        self.node.parts.now = time.monotonic()
        self.node.parts.timer = time.perf_counter
        self.node.parts.log_exception = _log_exception
        self.collectors: list[Collector] = []
        self.state_writer = StateWriter(database, self.node, self.journal, self.step)
        self.clock = WallClock()
        self.node.clock_offset = self.clock.offset
        self.kernel_log = KernelLog(sysfs.root, self.node.parts)
        self._streams = Streams(self._sample_for_streams, self._is_sampling_behind)
        self.is_stopping = False
        self.dcgm_refusals: Counter[tuple[str, str]] = Counter()  # By command and reason.
        self._unstarted: dict[str, Callable[[], Collector]] = {}  # By part.
        self._waiters: dict[asyncio.Event, Callable[[], object]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._failure = asyncio.get_running_loop().create_future()
        self.requests = Requests(self.node, self.until)
        if definitions.kernel_log_read and definitions.kernel_log_read[0] == self.node.boot_id:
            self.kernel_log.last = definitions.kernel_log_read[1]
        if definitions.detached_in_boot not in (None, self.node.boot_id):
            self.node.amend(lambda stored: stored.with_latch(None))

    def add_collector(self, name: str, create: Callable[[], Collector]) -> None:
        """It is created at the next poll, or at a later one if that raises."""
        self._unstarted[f"collector/{name}"] = create

    async def run(self) -> None:
        follow_uevents(partial(self._poll, is_forced=True))
        self.tick()
        await asyncio.gather(self.state_writer.run(), self._failure)

    async def stop(self) -> None:
        self.is_stopping = True
        self.node.dispatcher.send(lambda module: module.on_stop())
        for task in self._tasks:
            task.cancel()
        self.node.notices.append(Notice("engine_stopped", "the engine is stopping"))
        self.step()
        await self.until(lambda: not self._tasks and not any(each.has_processes for each in self.collectors), 1.5)
        await self.stored()

    # What the API and the modules ask for.

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait until the condition holds, testing it whenever something has happened."""
        if not condition():
            happened = asyncio.Event()
            self._waiters[happened] = condition
            self.advance_timer()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_s):  # `wait_for` can swallow a cancellation.
                        await happened.wait()
            finally:
                del self._waiters[happened]
        return bool(condition())

    def refresh(self) -> None:
        """A module has changed what it needs, or has news."""
        self.node.refresh()
        self.step()

    async def rescan(self) -> None:
        """Have every collector look at the host now, and wait briefly for that."""
        self._poll(is_forced=True)
        await self.until(self._has_scanned, FIRST_READING_S)
        self.read_kernel_log()
        self.step()

    def spawn(self, work: Coroutine[None, None, None], part: str) -> None:
        """Run a part's work beside the loop, until it is done or the engine stops."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            error = None if task.cancelled() else task.exception()
            if error:
                self.node.parts.fail_with(part, error)
            self.step()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)

    async def started(self) -> None:
        """Give the first attach a moment, so that the first client does not see an empty node."""
        await self.until(lambda: self.node.supervisor.status != STARTING and self._has_scanned(), FIRST_READING_S)

    async def stored(self) -> None:
        """Wait, briefly, until the events and amendments so far are on disk."""
        await self.until(self.state_writer.when_stored(), STORED_S)

    async def first_reading(self, watch: LiveWatch) -> None:
        node = self.node
        await self.until(lambda: node.has_read(node.watched_by(watch), watch.fields, time.monotonic()), FIRST_READING_S)

    async def reviewed(self, watch: LiveWatch, module: Module) -> None:
        """Wait, briefly, until the module has seen a reading of these fields."""
        await self.first_reading(watch)
        self.read_kernel_log()  # An epilog asks right after the XID that ended its job.
        self.step()
        with self.node.parts.running(module.part):
            module.evaluate(time.monotonic())
        self.step()

    async def change(self, change: Change) -> Definitions:
        return await self.state_writer.commit(change)

    def stream(self, watch: LiveWatch | None) -> AbstractContextManager[None]:
        return self._streams.opened(watch)

    @property
    def streams(self) -> int:
        return len(self._streams.open)

    def _has_scanned(self) -> bool:
        has_ticked = self._timer is not None
        return has_ticked and not any(collector.is_reading for collector in self.collectors)

    def _sample_for_streams(self, watches: list[LiveWatch]) -> None:
        self.node.live = [BASIC_WATCH, *watches]
        self.step()

    def _is_sampling_behind(self) -> bool:
        answering = (gpu for gpu in self.node.inventory.attached if gpu.state is State.OK)
        return any(self.node.cache.is_behind(gpu.entity, time.monotonic()) for gpu in answering)

    # The loop.

    def tick(self) -> None:
        """The timer has run out, or a collector has woken the engine anyway."""
        self._set_timer(HEARTBEAT_S)
        self._poll(is_forced=False)
        is_log_overdue = time.monotonic() - self.kernel_log.checked_at > LOG_WAIT_S
        if is_log_overdue or kernel_log.PART in self.node.parts.failures:
            self.read_kernel_log()
        self.step()

    def advance_timer(self) -> None:
        """An engine at rest ticks with the heartbeat. This adds a tick in between, if anything is under way."""
        pace_s = LEAVING_POLL_S if self.node.host.leaving else POLL_S
        sooner = _next_tick(time.monotonic(), pace_s)
        if self._timer and sooner < self._timer_at - LATE_S and self._needs_tick_by(sooner):
            self._set_timer(pace_s)

    def step(self) -> None:
        """Let the core decide, and carry that out."""
        with self.in_core():
            self._step()

    @contextmanager
    def in_core(self) -> Iterator[None]:
        """An exception in this block is a broken invariant, and no part's failure. The engine ends."""
        try:
            yield
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)

    def step_soon(self) -> None:
        """For use within a step."""
        asyncio.get_running_loop().call_soon(self.step)

    def read_kernel_log(self) -> bool:
        """Returns whether it had news."""
        with self.node.parts.running(kernel_log.PART):
            entries = self.kernel_log.poll()
            with self.in_core():
                for entry in entries:
                    self.node.on_log_entry(entry, time.monotonic())
            return bool(entries)
        return False

    def wake_waiters(self) -> None:
        for happened, condition in self._waiters.items():
            try:
                is_due = condition()
            except Exception:  # The waiter tests it again, so the exception is raised where it belongs.
                is_due = True
            if is_due:
                happened.set()

    def _poll(self, is_forced: bool) -> None:
        if self.is_stopping:
            return
        for part, create in list(self._unstarted.items()):
            with self.node.parts.running(part):
                self.collectors.append(create())
                del self._unstarted[part]
        now = time.monotonic()
        for collector in self.collectors:
            if is_forced or now >= collector.due_at or collector.part in self.node.parts.failures:
                with self.node.parts.running(collector.part):
                    collector.poll(is_forced)

    def _set_timer(self, pace_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        self._timer_at = _next_tick(now, pace_s)
        self._timer = asyncio.get_running_loop().call_later(self._timer_at - now, self.tick)

    def _needs_tick_by(self, when: float) -> bool:
        if self._waiters or self._unstarted or not self.node.is_at_rest:
            return True
        return any(collector.due_at < when for collector in self.collectors)

    def _step(self) -> None:
        if not self.is_stopping:
            self.node.clock_offset = self.clock.offset
            self.node.step(time.monotonic())
            self._remember_kernel_log()
        for collector in self.collectors:
            with self.node.parts.running(collector.part):
                if self.is_stopping:
                    collector.stop()
                else:
                    collector.step()
        for notice in self.node.take_notices(time.monotonic()):
            self.journal.record(notice)
        while self.node.xids.revisions:
            self.journal.revise(*self.node.xids.revisions.pop(0))
        self.state_writer.notify()
        self.advance_timer()
        self.wake_waiters()

    def _remember_kernel_log(self) -> None:
        """Stored together with the XIDs' events, so that the next engine counts none of them again."""
        node = self.node
        place = (node.boot_id, self.kernel_log.last)
        if self.kernel_log.last >= 0 and place != node.definitions.kernel_log_read and not node.xids.waiting:
            node.amend(lambda stored: replace(stored, kernel_log_read=place))


def _next_tick(now: float, pace_s: float) -> float:
    return now - (now - GATHER_S) % pace_s + pace_s + LATE_S


def _log_exception(part: str, error: BaseException) -> None:
    log.error("%s has raised an exception", part, exc_info=error)
