"""Makes reservations, serves the queue, and ends each reservation with its process or its time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.selection import Chooser, Claims
from hostengine.core.shares import require_quota
from hostengine.engine import Engine
from hostengine.engine.requests import ANSWER_S, ReadFields
from hostengine.hotplug.users import user_name
from hostengine.modules.reservations import processes, queue
from hostengine.modules.reservations.queue import Delay, Quota
from hostengine.modules.reservations.stored import RESERVATIONS, Process, Reservation

TURN_S = 0.9  # Just under the heartbeat, so that each one has a turn and an event between two has none.
PROC_S = 5
STUCK_S = 30  # After a restart or an attach the GPUs return one by one, and that must let nobody overtake.

T = TypeVar("T")
TakeSurvey = Callable[[ReadFields, Iterable[Gpu]], Awaitable[Chooser]]


class Reservations(Module):
    """Changes are amendments, so that a full disk keeps nobody from a GPU."""

    def __init__(self, engine: Engine, take_survey: TakeSurvey) -> None:
        self.quota = Quota()
        self._engine = engine
        self._node = engine.node
        self._take_survey = take_survey
        self._choosing = asyncio.Lock()  # From the look at what is reserved until the choice is recorded.
        self._delays: dict[int, Delay] = {}  # Of the waiters, at their last turn.
        self._offered: set[str] = set()  # The UUIDs that were attached then.
        self._stuck_until: dict[int, float] = {}  # When each waiter that is stuck lets others pass.
        self._programs: dict[int, str] = {}
        self._turn_at = 0.0
        self._is_in_turn = False
        # Two threads, so that clients who ask do not hold up the following of those who have been served.
        self._identifier = ThreadPoolExecutor(1, "reserving")
        self._follower = ThreadPoolExecutor(1, "reserved")

    @property
    def held(self) -> dict[int, Reservation]:
        return {number: each for number, each in self._node.definitions.rows(RESERVATIONS).items() if each.uuids}

    @property
    def waiting(self) -> dict[int, Reservation]:
        """The first in the queue comes first."""
        rows = self._node.definitions.rows(RESERVATIONS)
        return {number: rows[number] for number in sorted(rows) if not rows[number].uuids}

    def get(self, number: int) -> Reservation:
        found = self._node.definitions.rows(RESERVATIONS).get(number)
        if not found:
            raise Refusal(Code.UNKNOWN_RESERVATION, f"there is no reservation {number}, or it has ended")
        return found

    def claims(self) -> Claims:
        """For a choice that reserves nothing."""
        awaited: set[str] = set()
        if self.waiting:  # They have the first choice of a GPU that has come since their last turn.
            awaited = self._attached_uuids() - self._offered
        for number in self.waiting.keys() & self._delays.keys():
            awaited |= self._delays[number].awaited
        return queue.claims_of(self.held.values(), awaited, may_share=True)

    async def identify(self, pid: int, started: int, key: str, peer_uid: int | None) -> tuple[Process, int]:
        found = await _read(self._identifier, partial(processes.identify, pid, started, key, peer_uid))
        if not found:
            cure = "the engine must run on this machine and see the host's processes"
            raise Refusal(Code.NOT_SUPPORTED, f"your process cannot be seen, so nothing is reserved for it: {cure}")
        return found

    async def user_name(self, uid: int) -> str:
        return await _read(self._identifier, partial(user_name, uid))

    async def reserve(self, request: Reservation, read: ReadFields) -> int:
        """A request with a deadline joins the queue if it cannot be served now. Returns its id."""
        longest_s = self.quota.seconds
        if request.has_quota and longest_s and (request.hold_s or 0) > longest_s:
            raise Refusal(Code.LIMIT, f"a user may hold GPUs for {longest_s} s at most")
        lineage: set[int] = set()
        if request.process and request.deadline:
            lineage = await _read(self._identifier, partial(processes.lineage, request.process.pid))
        await self.drop_ended()
        chooser = await self._take_survey(read, self._node.inventory.attached)
        async with self._choosing:
            self._require_room(request)
            awaited = await self._serve_waiters(chooser)
            answer = await queue.serve(request, self.held.values(), awaited, self.quota, chooser)
            number = self._node.definitions.next_id(RESERVATIONS)
            if not isinstance(answer, Delay):
                request = queue.granted(request, answer, self.quota, time.monotonic())
            elif request.deadline is None:
                raise answer.refusal
            elif answer.is_hopeless and self._node.inventory.attached:
                raise Refusal(Code.TOO_FEW_GPUS, f"waiting would not help: {answer.refusal}")
            elif queue.waits_for_itself(request, answer, self.held.values(), lineage):
                raise Refusal(Code.TOO_FEW_GPUS, "waiting would not help: a command that this runs under has the GPUs")
            else:
                self._stuck_until[number] = 0  # If it is stuck from the start, it has nothing to lose.
                self._delays[number] = self._unless_long_stuck(number, answer)
            self._store(number, request)
        return number

    def end(self, number: int) -> None:
        self._node.amend(lambda old: old.without_rows(RESERVATIONS, number))
        self._engine.step()

    async def drop_ended(self) -> None:
        """Where /proc cannot be read, the processes count as alive."""
        rows = self._node.definitions.rows(RESERVATIONS)
        followed = {number: each.process for number, each in rows.items() if each.process}
        seen: dict[int, processes.Seen | None] = {}
        if followed:
            with suppress(Refusal):
                seen = await _read(self._follower, partial(_follow_all, followed))
                self._programs = {number: each.program for number, each in seen.items() if each}
        now = time.monotonic()
        for number, each in self._node.definitions.rows(RESERVATIONS).items():
            if each.deadline is not None and now >= each.deadline:
                self.end(number)
            elif number in seen and each.process == followed[number]:
                alive = seen[number]
                if not alive:
                    self.end(number)
                elif alive.process != each.process:
                    self._store(number, replace(each, process=alive.process))

    def views(self, may_see: Callable[[int | None], bool]) -> list[types.Reservation]:
        """`may_see` says whether the names of the user with this uid are shown."""
        places = self._places()
        return [self._view(number, places, may_see) for number in sorted(self._node.definitions.rows(RESERVATIONS))]

    def view(self, number: int, may_see: Callable[[int | None], bool]) -> types.Reservation:
        return self._view(number, self._places(), may_see)

    def _places(self) -> dict[int, int]:
        return {number: place for place, number in enumerate(self.waiting, 1)}

    def _view(self, number: int, places: dict[int, int], may_see: Callable[[int | None], bool]) -> types.Reservation:
        each = self.get(number)
        ids = {gpu.uuid: gpu.id for gpu in self._node.inventory.gpus.values()}
        delay = None if each.uuids else self._delays.get(number)
        is_shown = may_see(each.uid)
        return types.Reservation(
            id=number,
            state="held" if each.uuids else "waiting",
            gpus=[ids[uuid] for uuid in each.uuids if uuid in ids],
            uuids=list(each.uuids),
            count=len(each.uuids) or (delay.wanted if delay else each.wish.count),
            shared=each.is_shared,
            place=places.get(number),
            reason=str(delay.refusal) if delay else None,
            pid=each.process.pid if each.process else None,
            uid=each.uid if is_shown else None,
            user=each.user if is_shown else None,
            program=self._programs.get(number) if is_shown and each.process else None,
            since=each.since + self._node.clock_offset,
            expires=None if each.deadline is None else each.deadline + self._node.clock_offset,
        )

    def evaluate(self, now: float) -> None:
        is_due = now >= self._turn_at and not self._is_in_turn and not self._engine.is_stopping
        if is_due and self._node.definitions.rows(RESERVATIONS):
            self._turn_at = now + TURN_S
            self._is_in_turn = True
            self._engine.spawn(self._take_turn(), self.part)

    async def _take_turn(self) -> None:
        try:
            await self.drop_ended()
            if self.waiting:
                read = partial(self._engine.requests.read, timeout_s=ANSWER_S)
                chooser = await self._take_survey(read, self._node.inventory.attached)
                async with self._choosing:
                    await self._serve_waiters(chooser)
        finally:
            self._is_in_turn = False

    async def _serve_waiters(self, chooser: Chooser) -> set[str]:
        """Returns the UUIDs that are kept for those who still wait."""
        awaited: set[str] = set()
        delays = {}
        held = self.held
        for number, waiter in self.waiting.items():
            try:
                answer = await queue.serve(waiter, held.values(), awaited, self.quota, chooser)
            except Refusal as refusal:  # A GPU that it names is not known at present.
                answer = Delay(refusal, waiter.wish.count)
            if isinstance(answer, Delay):
                delays[number] = self._unless_long_stuck(number, answer)
                awaited |= delays[number].awaited
            elif number in self.waiting:  # It may have left during the choice.
                self._store(number, queue.granted(self.get(number), answer, self.quota, time.monotonic()))
                held = self.held
        self._delays = delays
        self._offered = self._attached_uuids()
        self._stuck_until = {number: until for number, until in self._stuck_until.items() if number in delays}
        return awaited

    def _unless_long_stuck(self, number: int, delay: Delay) -> Delay:
        """Nothing is kept for a waiter that has been stuck for long."""
        if not delay.is_stuck:
            self._stuck_until.pop(number, None)
            return delay
        now = time.monotonic()
        is_over = now >= self._stuck_until.setdefault(number, now + STUCK_S)
        return delay._replace(awaited=frozenset()) if is_over else delay

    def _attached_uuids(self) -> set[str]:
        return {gpu.uuid for gpu in self._node.inventory.attached if gpu.uuid}

    def _require_room(self, request: Reservation) -> None:
        rows = [*self._node.definitions.rows(RESERVATIONS).values(), request]
        if request.has_quota:
            owners = [str(each.uid) for each in rows if each.has_quota]
            require_quota(owners, str(request.uid), limits.USER_RESERVATIONS, limits.RESERVATIONS, "reservations")
        if len(rows) > limits.RESERVATIONS:
            raise Refusal(Code.LIMIT, f"there can be {limits.RESERVATIONS} reservations, held and waiting")

    def _store(self, number: int, reservation: Reservation) -> None:
        self._node.amend(lambda old: old.with_row(RESERVATIONS, number, reservation))
        self._engine.step()


def _follow_all(followed: dict[int, Process]) -> dict[int, processes.Seen | None]:
    return {number: processes.follow(process) for number, process in followed.items()}


async def _read(thread: ThreadPoolExecutor, read: Callable[[], T]) -> T:
    try:
        async with asyncio.timeout(PROC_S):
            return await asyncio.wrap_future(thread.submit(read))
    except OSError as error:  # A timeout is one too.
        raise Refusal(Code.NO_ANSWER, f"cannot read /proc: {error.strerror or 'a process is stuck'}") from None
