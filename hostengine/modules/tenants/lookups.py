"""Finds out, off the loop, whose the pids are that NVML lists."""

import asyncio
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hostengine.core.tenant import Tenant
from hostengine.engine import Engine
from hostengine.hotplug import processes
from hostengine.hotplug.daemons import identify
from hostengine.hotplug.users import user_name

RECHECK_S = 10  # For a pid that was used again between two samples, and a user's name that came late.
STUCK_S = 5


class Known(NamedTuple):
    started: bytes
    tenant: Tenant
    pod_uid: str | None
    is_system: bool


class Answer(NamedTuple):
    processes: dict[int, Known]
    users: dict[int, str]
    blind_spot: str | None


def look_up(root: Path, pids: Collection[int], uids: Collection[int], known: Mapping[int, Known]) -> Answer:
    """Of a process that is known, only the start is read again."""
    blind_spot = processes.blind_spot(root)
    found = {}
    if blind_spot != processes.IN_CONTAINER:  # There, the same number is another process.
        for pid in pids:
            with suppress(OSError, KeyError):  # It has ended.
                found[pid] = _identify(root, pid, known.get(pid))
    all_uids = {*uids, *(each.tenant.uid for each in found.values())}
    users = {uid: user_name(uid) for uid in all_uids if uid is not None}
    for pid, each in found.items():
        if each.tenant.uid is not None and each.tenant.user != users[each.tenant.uid]:
            found[pid] = each._replace(tenant=each.tenant._replace(user=users[each.tenant.uid]))
    return Answer(found, users, blind_spot)


def _identify(root: Path, pid: int, known: Known | None) -> Known:
    started = processes.start_of(root, pid)
    if known and known.started == started:
        return known
    process = processes.read_process(root, pid)
    is_system = process.is_engines or identify(root, root / f"proc/{pid}") is not None
    return Known(started, process.tenant, process.pod_uid, is_system)


class Lookups:
    """One at a time, on a thread of its own, since a stuck process can block it for good."""

    def __init__(self, engine: Engine, part: str, answered: Callable[[], None]) -> None:
        self.answer = Answer({}, {}, None)
        self.asked: Collection[int] = ()  # The pids that the answer is about.
        self._engine = engine
        self._part = part
        self._answered = answered
        self._wanted: tuple[frozenset[int], frozenset[int]] = (frozenset(), frozenset())
        self._due_at = 0.0
        self._running_since: float | None = None

    def blind_spot(self, now: float) -> str | None:
        if self._running_since is not None and now - self._running_since > STUCK_S:
            return "/proc does not answer: a process or a GPU is stuck"
        return self.answer.blind_spot

    @property
    def is_behind(self) -> bool:
        return len(self.asked) < len(self._wanted[0])

    def has_ended(self, pid: int) -> bool:
        return pid in self.asked and pid not in self.answer.processes

    def user(self, uid: int) -> str:
        return self.answer.users.get(uid, str(uid))

    def want(self, pids: frozenset[int], uids: frozenset[int], now: float) -> None:
        if (pids, uids) != self._wanted:
            self._wanted = (pids, uids)
            self._due_at = now
            # A pid that comes back may be another's.
            kept = {pid: each for pid, each in self.answer.processes.items() if pid in pids}
            self.answer = self.answer._replace(processes=kept)
            self.asked = pids.intersection(self.asked)

    def start_if_due(self, now: float) -> None:
        pids, uids = self._wanted
        if (pids or uids) and now >= self._due_at and self._running_since is None and not self._engine.is_stopping:
            self._due_at = now + RECHECK_S
            self._running_since = now
            self._engine.spawn(self._run(pids, uids), self._part)

    async def _run(self, pids: frozenset[int], uids: frozenset[int]) -> None:
        outcome = Future[Answer]()
        outcome.set_running_or_notify_cancel()
        known = self.answer.processes

        def read() -> None:
            try:
                outcome.set_result(look_up(self._engine.root, pids, uids, known))
            except Exception as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=read, name="tenants", daemon=True).start()
            answer = await asyncio.wrap_future(outcome)
        finally:
            self._running_since = None
        self.asked = pids & self._wanted[0]
        still_listed = {pid: each for pid, each in answer.processes.items() if pid in self.asked}
        self.answer = answer._replace(processes=still_listed)
        self._answered()
