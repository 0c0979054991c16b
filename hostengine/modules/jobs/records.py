"""Starts, stops and stores the records of jobs, and of the processes that appear on watched GPUs."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hostengine.core import changes, limits
from hostengine.core.definitions import Definitions
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES
from hostengine.core.tenant import Allocation, Tenant
from hostengine.core.xids import Raised
from hostengine.engine import Engine
from hostengine.modules.jobs import retention
from hostengine.modules.jobs.progress import Progress
from hostengine.modules.jobs.recorder import INSTANT_FIELDS, RECORDED, Recorder, samples_of, settle
from hostengine.modules.jobs.stored import (
    JOBS,
    PROCESS_INTERVALS_S,
    PROCESS_WATCHES,
    GpuStats,
    Job,
    ProcessSampling,
    job_key,
    process_key,
)
from hostengine.modules.jobs.tally import Tally
from hostengine.modules.jobs.timeline import clock_offset, on_this_clock

INTERVAL_S = 1
STORE_S = 30  # What a crash can lose. It shows as a gap.
READ_S = 2  # The deadline of the readings at a job's start and end.
SPARE_TALLIES = 4  # A new job has its own. Sharing it costs work for every job, so that waits until there are more.


class ProcessWatch(NamedTuple):
    group: int
    interval_s: float


class Jobs(Module):
    def __init__(self, engine: Engine, health: Callable[[Entity], dict[str, str] | None]) -> None:
        self._engine = engine
        self._node = engine.node
        self._health = health
        self._process_watches: dict[Gpu, ProcessWatch] = {}
        self._last_taken: dict[Gpu, object] = {}
        self._recorders: dict[str, Recorder] = {}
        self._jobs: list[Recorder] = []  # Those that are no process's.
        self._tallies: dict[str, set[Tally]] = {}  # Of those, by UUID.
        self._allocations: dict[str, list[Allocation]] = {}
        self.progress = Progress(self._node)
        now = time.monotonic()
        self._store_at = now + STORE_S
        for key, job in self._stored.items():
            if job.is_running:
                recorder = Recorder(self._node, on_this_clock(self._node, job, now), INTERVAL_S, now)
                for tally in recorder.tallies.values():
                    tally.interrupt("engine_stopped", now)
                self._recorders[key] = recorder
        self._store()  # After a reboot their clocks are new.

    @property
    def _stored(self) -> Mapping[str, Job]:
        return self._node.definitions.rows(JOBS)

    # What clients ask.

    @property
    def all(self) -> list[Job]:
        jobs = [job for job in self._stored.values() if not job.is_process]
        return sorted(jobs, key=lambda job: job.start)

    def job(self, name: str) -> Job:
        return self._find(job_key(name), f"there is no job {quoted(name)}: `dcgmi_py stats -l` lists them")

    def process(self, pid: int) -> Job:
        advice = "`dcgmi_py stats -e` must come before it starts, and it must last for an interval"
        return self._find(process_key(pid), f"there is no record of process {pid}: {advice}")

    async def start(
        self, name: str, group: int, owner: int | None = None, *, only: Sequence[Gpu] = (), user: int | None = None
    ) -> Job:
        """It records `only` these GPUs, or else all of the group's."""
        if not name.strip() or not name.isprintable() or len(name) > limits.JOB_NAME_LENGTH:
            raise Refusal(Code.INVALID, f"a job's id must be 1 to {limits.JOB_NAME_LENGTH} printable characters")

        def add(node: Node) -> Definitions:
            taken = self._stored.get(job_key(name))
            # The token's holder replaces a user's job, or a user who took the next job's id would make its prolog fail.
            if taken and (owner is not None or taken.owner is None):
                raise Refusal(Code.DUPLICATE, f"the job id {quoted(name)} is in use: remove that job, or give another")
            if sum(job.is_running for job in self.all) >= limits.RUNNING_JOBS:
                raise Refusal(Code.LIMIT, f"the limit of {limits.RUNNING_JOBS} running jobs is reached: stop one first")
            now = time.monotonic() + node.clock_offset
            chosen = only or changes.attached_gpus(node, group)
            gpus = {gpu.uuid: GpuStats(now) for gpu in chosen if gpu.uuid}
            if not gpus:
                raise Refusal(Code.NO_ANSWER, f"no GPU of group {group} can be opened")
            clock = (node.boot_id, node.clock_offset)
            job = Job(name, group, now, gpus=gpus, owner=owner, user=user, clock=clock, boot_id=node.boot_id)
            jobs = retention.within_quota({**self._stored, job.key: job}, owner)
            return node.definitions.with_rows(JOBS, retention.within_limits(jobs))

        definitions = await self._engine.change(add)
        job = definitions.rows(JOBS)[job_key(name)]
        await self._read_now(job)
        return job

    async def stop(self, name: str, require_allowed: Callable[[Job], None]) -> Job:
        """Stopping again changes nothing. Another job may take the name meanwhile, so the right is checked twice."""

        def end(node: Node) -> Definitions:
            job = self.job(name)
            require_allowed(job)
            if not job.is_running:
                return node.definitions
            now = time.monotonic() + clock_offset(node, job)
            return node.definitions.with_row(JOBS, job.key, replace(job, end=max(job.start, now)))

        job = self.job(name)
        require_allowed(job)
        if job.is_running:
            await self._read_now(job)
        definitions = await self._engine.change(end)
        return definitions.rows(JOBS)[job.key]

    def remove(self, gone: Sequence[Job]) -> Definitions:
        return self._node.definitions.without_rows(JOBS, *(job.key for job in gone))

    def watch_processes(self, group: int, interval_s: float | None, expires: float | None = None) -> Definitions:
        old = self._node.definitions
        old.group(group)
        old = old.without_unreadable(PROCESS_WATCHES, group)
        if interval_s is None:
            return old.without_rows(PROCESS_WATCHES, group)
        require_range("interval_s", interval_s, *PROCESS_INTERVALS_S)
        return old.with_row(PROCESS_WATCHES, group, ProcessSampling(interval_s, expires))

    # What the node asks.

    def required_watches(self) -> Iterator[LiveWatch]:
        node = self._node
        self._last_taken = {}
        self._update_job_recorders()
        gpus = [gpu for gpu in node.inventory.attached if gpu.uuid in self._tallies]
        yield LiveWatch(RECORDED, INTERVAL_S, entities=tuple(gpu.entity for gpu in gpus))
        yield from self.progress.required_watches(gpus, INTERVAL_S)

        stored = node.definitions.rows(PROCESS_WATCHES)
        watches = [ProcessWatch(group, sampling.interval_s) for group, sampling in stored.items()]
        watches.sort(key=lambda watch: watch.interval_s, reverse=True)  # So that each GPU ends up with its shortest.
        self._process_watches = {gpu: watch for watch in watches for gpu in node.gpus_under(watch.group)}
        for watch in watches:
            yield LiveWatch(RECORDED, watch.interval_s, watch.group)

    def on_xid(self, raised: Raised, now: float) -> None:
        sighting = raised.sighting
        if sighting.source == "injected":
            return
        uuid = self._node.occupant(sighting.bus_id) or ""
        for recorder in self._running_on(uuid):
            recorder.count_xid(uuid, sighting.code, sighting.time + recorder.clock_offset, raised.times)
            if sighting.meaning.is_incident:  # A crash of the node may well follow.
                self._store_at = min(self._store_at, now + 1)

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind != "health_incident" or notice.data["injected"]:
            return
        if notice.uuid is None and notice.data["severity"] != "failure":  # It may have nothing to do with a job.
            return
        incident = str(notice.data["incident"])
        cause = incident.partition(":")[2] if notice.uuid else incident
        for recorder in self._jobs:
            if notice.uuid is None or notice.uuid in recorder.gpus:
                recorder.judge.add_fault(notice.uuid, cause, notice.message, now + recorder.clock_offset)

    def jobs_on(self, gpu: Entity) -> list[str]:
        uuid = self._node.describe(gpu).uuid or ""
        return [recorder.job.name for recorder in self._running_on(uuid) if not recorder.job.is_process]

    def allocations(self, entity: Entity) -> list[Allocation]:
        """The jobs that a prolog has started for a user. Anyone else can make a record of any name, on any GPU."""
        if not self._recorders or entity.kind != GPU:
            return []
        if any(instance.parent == entity for instance in self._node.registry.instances):  # A record names no instance.
            return []
        return list(self._allocations.get(self._node.describe(entity).uuid or "", ()))

    def evaluate(self, now: float) -> None:
        if self._recorders or self._process_watches:
            self._record(now)
        else:
            self.progress.evaluate({}, (), now)
        if now >= self._store_at:
            self._store_at = now + STORE_S
            self._store()

    def _record(self, now: float) -> None:
        node = self._node
        attached = {node.occupant(gpu.binding.bus_id): gpu for gpu in node.inventory.attached}
        for uuid, gpu in attached.items():
            if uuid:
                self._take_samples(gpu, uuid, now)
        recorded = {uuid for recorder in self._processes() for uuid in recorder.gpus} | self._tallies.keys()
        for uuid in recorded - attached.keys():
            if self._is_known_to_be_detached(uuid):
                for tally in self._tallies_on(uuid):
                    tally.interrupt(State.DETACHED, now)
        self.progress.evaluate({uuid: attached[uuid] for uuid in self._tallies if uuid in attached}, self._jobs, now)
        self._end_processes()

    def on_stop(self) -> None:
        self._store()

    def _store(self) -> None:
        for uuid in {uuid for recorder in self._recorders.values() for uuid in recorder.gpus}:
            settle(self._recorders.values(), uuid)
        self._index_jobs()
        snapshots = [recorder.snapshot() for recorder in self._recorders.values()]
        self._recorders = {key: recorder for key, recorder in self._recorders.items() if recorder.job.is_running}
        if snapshots:
            self._node.amend(lambda old: _with_snapshots(old, snapshots))

    def _update_job_recorders(self) -> None:
        """Clients start, stop and remove jobs in the definitions, and the recorders follow."""
        for key, recorder in list(self._recorders.items()):
            if not recorder.job.is_process and not _is_still_running(self._stored, recorder.job):
                del self._recorders[key]
        for key, job in self._stored.items():
            if job.is_running and not job.is_process and key not in self._recorders:
                since = job.start - clock_offset(self._node, job)
                self._recorders[key] = Recorder(self._node, job, INTERVAL_S, since)
        self._index_jobs()
        self.progress.update_warnings(self._jobs)

    def _index_jobs(self) -> None:
        self._jobs = [recorder for recorder in self._recorders.values() if not recorder.job.is_process]
        self._tallies = {}
        self._allocations = {}
        for recorder in self._jobs:
            for uuid, tally in recorder.tallies.items():
                self._tallies.setdefault(uuid, set()).add(tally)
            job = recorder.job
            if job.boot_id == self._node.boot_id and job.user is not None and job.owner is None:
                for uuid in job.gpus:
                    self._allocations.setdefault(uuid, []).append(Allocation(Tenant(job.user, job=job.name)))

    def _processes(self) -> list[Recorder]:
        if len(self._recorders) == len(self._jobs):
            return []
        return [recorder for recorder in self._recorders.values() if recorder.job.is_process]

    def _tallies_on(self, uuid: str) -> list[Tally]:
        of_processes = (recorder.tallies[uuid] for recorder in self._processes() if recorder.is_running_on(uuid))
        return [*self._tallies.get(uuid, ()), *of_processes]

    def _share_tallies(self, uuid: str) -> None:
        tallies = self._tallies.get(uuid, set())
        if len(tallies) > SPARE_TALLIES and len(tallies) - len({each.position for each in tallies}) >= SPARE_TALLIES:
            settle(self._jobs, uuid)
            self._tallies[uuid] = {recorder.tallies[uuid] for recorder in self._jobs if uuid in recorder.tallies}

    def _is_known_to_be_detached(self, uuid: str) -> bool:
        """Of a GPU that is not attached. Just after the start, it may only not have been found yet."""
        node = self._node
        return bool(node.inventory.with_uuid(uuid)) or node.supervisor.is_settled or node.definitions.is_driver_detached

    def _take_samples(self, gpu: Gpu, uuid: str, now: float) -> None:
        if gpu.state is State.OK:
            self._follow_processes(gpu, uuid, now)
        samples = samples_of(self._node, gpu, now)
        health = self._health(gpu.entity)
        if (samples, health) == self._last_taken.get(gpu):
            return
        self._last_taken[gpu] = (samples, health)
        for tally in self._tallies_on(uuid):
            tally.take(samples, health)
            if gpu.state is not State.OK:
                tally.interrupt(gpu.state, now)
        self._share_tallies(uuid)

    def _running_on(self, uuid: str) -> list[Recorder]:
        return [recorder for recorder in self._recorders.values() if recorder.is_running_on(uuid)]

    def _follow_processes(self, gpu: Gpu, uuid: str, now: float) -> None:
        node = self._node
        found = node.record(gpu.entity, PROCESSES, now) if gpu in self._process_watches else ()
        if isinstance(found, Missing):
            return
        pids = [process.pid for process in found]
        for recorder in self._processes():
            if recorder.is_running_on(uuid) and recorder.job.pid not in pids:
                recorder.left_gpus.add(uuid)
        sampled_at = node.sampled_at(gpu.entity, PROCESSES.id)
        for pid in pids:
            if process_recorder := self._recorder_for(pid, self._process_watches[gpu], sampled_at, now):
                process_recorder.join(uuid, sampled_at)

    def _recorder_for(self, pid: int, watch: ProcessWatch, sampled_at: float, now: float) -> Recorder | None:
        """None if there is no room for another process."""
        recorder = self._recorders.get(process_key(pid))
        if recorder and recorder.job.is_running:  # One that has ended was another process with the same pid.
            return recorder
        processes = [other.job for other in self._recorders.values() if other.job.is_process]
        if len(processes) >= limits.PROCESSES:
            if not all(job.is_running for job in processes):
                self._store_at = now  # Storing drops the recorders of those that have ended.
            return None
        node = self._node
        job = Job(
            str(pid), watch.group, sampled_at + node.clock_offset, pid=pid, clock=(node.boot_id, node.clock_offset)
        )
        self._recorders[job.key] = Recorder(node, job, watch.interval_s, sampled_at)
        return self._recorders[job.key]

    def _end_processes(self) -> None:
        node = self._node
        # A process outlasts a requested detach. It cannot outlast an unbind, which waits for it to end.
        outlasts_detach = node.definitions.is_driver_detached or not node.supervisor.is_settled
        attached = {gpu.uuid for gpu in node.inventory.attached}
        for recorder in self._processes():
            if not recorder.job.is_running:
                continue
            remaining = recorder.gpus.keys() - recorder.left_gpus
            if not any(outlasts_detach or uuid in attached for uuid in remaining):
                seen = recorder.snapshot().gpus.values()
                end = max((stats.seen_until for stats in seen), default=recorder.job.start)
                recorder.job = replace(recorder.job, end=end)

    def _find(self, key: str, complaint: str) -> Job:
        if key in self._recorders:
            return self._recorders[key].snapshot_with_open_gaps(time.monotonic())
        if key not in self._stored:
            raise Refusal(Code.UNKNOWN_JOB, complaint)
        return self._stored[key]

    async def _read_now(self, job: Job) -> None:
        """So that the counters are read at the job's very start and end, and a short job has figures too."""

        async def read(gpu: Gpu) -> None:
            with suppress(Refusal):
                await self._engine.requests.send(gpu, INSTANT_FIELDS, timeout_s=READ_S)

        await asyncio.gather(*(read(gpu) for gpu in self._node.inventory.attached if gpu.uuid in job.gpus))
        self.evaluate(time.monotonic())


def _with_snapshots(definitions: Definitions, snapshots: list[Job]) -> Definitions:
    """A client may have stopped or removed a job since its snapshot was taken."""
    stored = definitions.rows(JOBS)
    current = {job.key: job for job in snapshots if job.is_process or _is_still_running(stored, job)}
    return definitions.with_rows(JOBS, retention.within_limits({**stored, **current}))


def _is_still_running(stored: Mapping[str, Job], job: Job) -> bool:
    """The start tells it from a newer job of the same name."""
    found = stored.get(job.key)
    return found is not None and found.is_running and found.start == job.start
