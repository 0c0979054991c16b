"""Observes, lets the core decide, and acts. Start-up, hotplug and recovery are all this one loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from hostengine.core import limits
from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.messages import InitFailed, Message
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.sessions import Session
from hostengine.core.states import STARTING, DriverState, Notice
from hostengine.core.supervisor import KILL_S, MAX_INIT_S
from hostengine.engine.child import Child
from hostengine.engine.clock import WallClock
from hostengine.engine.keeper import Change, Keeper, restore
from hostengine.hotplug.sysfs import Sysfs
from hostengine.hotplug.uevents import follow_uevents
from hostengine.store.database import Database

log = logging.getLogger(__name__)

POLL_S = 0.25
ATTACH_S = MAX_INIT_S + 20
FIRST_READING_S = 2
STORED_S = 2


class About(NamedTuple):
    """For display only."""

    hostname: str
    started: float
    simulated: bool


class Engine:
    def __init__(
        self, about: About, database: Database, sysfs: Sysfs, driver_command: Sequence[str], expected_gpus: int
    ) -> None:
        definitions, self.journal = restore(database)
        self.journal.record(Notice("engine_started", f"the {'simulated ' * about.simulated}engine has started"))
        self.about = about
        self.node = Node(definitions, expected_gpus)
        self.keeper = Keeper(database, self.node, self.journal, self._step)
        self.clock = WallClock()
        self.streams = 0
        self.is_stopping = False
        self._sysfs = sysfs
        self._driver_command = [*driver_command, sysfs.initstate]
        self._children: dict[Session, Child] = {}
        self._waiters: dict[asyncio.Event, Callable[[], object]] = {}
        self._blindness: str | None = None
        if definitions.detached_in_boot not in (None, sysfs.boot_id()):
            self.node.amend(lambda stored: stored.with_latch(None))

    async def run(self) -> None:
        follow_uevents(partial(self._poll, thorough=True))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.keeper.run())
            while True:
                self._poll()
                await asyncio.sleep(POLL_S - time.monotonic() % POLL_S + 0.002)

    async def stop(self) -> None:
        self.is_stopping = True
        self._step()
        await self.until(lambda: not self._children, 1.5)
        await self.stored()

    # What the API asks for.

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait until the condition holds, testing it whenever something has happened."""
        if not condition():
            happened = asyncio.Event()
            self._waiters[happened] = condition
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(happened.wait(), timeout_s)
            finally:
                del self._waiters[happened]
        return bool(condition())

    async def started(self) -> None:
        """Give the first attach a moment, so that the first client does not see an empty node."""
        await self.until(lambda: self.node.supervisor.status != STARTING, FIRST_READING_S)

    async def stored(self) -> None:
        """Wait, briefly, until the events so far are on disk."""
        seq = self.journal.last_seq
        await self.until(lambda: self.keeper.tried_seq >= seq, STORED_S)

    async def first_reading(self, watch: LiveWatch) -> None:
        node = self.node
        await self.until(lambda: node.has_read(node.watched_by(watch), watch.fields, time.monotonic()), FIRST_READING_S)

    async def change(self, change: Change) -> Definitions:
        return await self.keeper.commit(change)

    async def detach(self) -> None:
        boot_id, supervisor = self._sysfs.boot_id(), self.node.supervisor
        if not self.node.definitions.is_latched:
            await self.change(lambda node: node.definitions.with_latch(boot_id))
        await self.until(lambda: not supervisor.sessions or not self.node.definitions.is_latched, KILL_S + 2 * POLL_S)
        await self.stored()
        if not self.node.definitions.is_latched:
            raise Refusal(Code.DETACH_FAILED, "cannot detach: an attach was requested meanwhile")
        if supervisor.sessions:
            raise Refusal(
                Code.DETACH_FAILED,
                "cannot detach: the driver process is stuck in the kernel, outlives SIGKILL and still holds the "
                "driver. The detach completes by itself if it ever exits; most often the node needs a reboot",
            )

    async def attach(self) -> None:
        self._poll(thorough=True)
        latch = self.node.definitions.detached_in_boot
        cause = self.node.host.obstacle or await self._try_to_attach()
        if cause and latch is not None:
            # A failed request changes nothing, and retries must not race the operator's next rmmod.
            self.node.amend(lambda definitions: definitions.with_latch(latch))
            self._step()
            await self.until(lambda: not self.node.supervisor.sessions, KILL_S)
        await self.stored()
        if cause:
            raise Refusal(Code.ATTACH_FAILED, f"cannot attach: {cause}")

    @contextmanager
    def stream(self, watch: LiveWatch | None = None) -> Iterator[None]:
        """Hold one of the places for a stream, and its watch with it."""
        if self.streams >= limits.STREAMS:
            raise Refusal(Code.LIMIT, f"the limit of {limits.STREAMS} open streams is reached")
        watches = [watch] if watch else []
        self.streams += 1
        self.node.live += watches
        try:
            self._step()
            yield
        finally:
            self.streams -= 1
            self.node.live = [other for other in self.node.live if other not in watches]
            self._step()

    async def _try_to_attach(self) -> str | None:
        """Returns the cause of a failure."""
        node, supervisor = self.node, self.node.supervisor
        failures = supervisor.failed_attaches
        supervisor.retry_now()
        if node.definitions.is_latched:
            await self.change(lambda node: node.definitions.with_latch(None))
        self._step()

        def cause() -> str | None:
            if node.definitions.is_latched:
                return "a detach was requested meanwhile"
            if self.is_stopping:
                return "the engine is stopping"
            has_failed = supervisor.failed_attaches > failures or supervisor.is_stuck or node.host.obstacle
            return supervisor.status.reason if has_failed else None

        if await self.until(lambda: supervisor.is_settled or cause(), ATTACH_S):
            return None if supervisor.status.state is DriverState.ATTACHED else cause()
        return f"the driver gave no answer in {ATTACH_S} s"

    # The loop.

    def _poll(self, thorough: bool = False) -> None:
        try:
            self.node.host, self._blindness = self._sysfs.poll(thorough), None
        except OSError as error:
            if str(error) != self._blindness:
                log.warning("cannot read the host's state, so the last view of it stands: %s", error)
            self._blindness = str(error)
        self._step()

    def _hear(self, session: Session, message: Message) -> None:
        if self.node.hear(session, message, time.monotonic()):
            self._wake()
        else:
            self._step()

    def _exited(self, session: Session, code: int) -> None:
        del self._children[session]
        if not self.is_stopping:
            self.node.supervisor.exited(session, code, time.monotonic())
        self._poll()  # The next process must not start on an old view.

    def _step(self) -> None:
        if self.is_stopping:
            for child in self._children.values():
                child.kill()
        else:
            self.node.step(time.monotonic())
            for session in self.node.supervisor.sessions:
                self._enact(session)
        for notice in self.node.notices:
            self.journal.record(notice)
        self.node.notices.clear()
        self.keeper.notify()
        self._wake()

    def _enact(self, session: Session) -> None:
        if session not in self._children:
            try:
                hear, exited = partial(self._hear, session), partial(self._exited, session)
                self._children[session] = Child(self._driver_command, hear, exited)
            except OSError as error:
                now = time.monotonic()
                self.node.hear(session, InitFailed(f"cannot start the driver process: {error}"), now)
                self.node.supervisor.exited(session, 1, now)
                return
        if session.stopped_at is None:
            self._children[session].order(self.node.orders(session))
        else:
            self._children[session].kill()

    def _wake(self) -> None:
        for happened, condition in self._waiters.items():
            if condition():
                happened.set()
