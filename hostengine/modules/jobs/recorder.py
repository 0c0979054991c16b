"""The statistics of running jobs. A job has those up to some moment, and a tally for each GPU has the rest."""

from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from dataclasses import replace

from hostengine.core.fields import FIELDS
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.records import PROCESSES
from hostengine.modules.jobs.figures import COUNTERS, GAUGES
from hostengine.modules.jobs.judge import Judge
from hostengine.modules.jobs.stored import GpuStats, Job
from hostengine.modules.jobs.tally import Pending, Samples, Tally, add_gap
from hostengine.modules.jobs.timeline import clock_offset

RECORDED = (*GAUGES.values(), *COUNTERS, PROCESSES.id)
# A profiling field needs two readings, some time apart.
INSTANT_FIELDS = [field for field in RECORDED if not FIELDS[field].is_profiling]
GAP_S = 5  # A wait for a sample is a gap only if it is longer than this, and longer than three intervals.
MAX_FIRST_XIDS = 10


def samples_of(node: Node, gpu: Gpu, now: float) -> Samples:
    return [(field, node.sampled_at(gpu.entity, field), node.latest(gpu.entity, field, now)) for field in RECORDED]


class Recorder:
    def __init__(self, node: Node, job: Job, interval_s: float, since: float) -> None:
        self.job = job
        self.gpus = _copied(job.gpus)
        self.left_gpus: set[str] = set()  # Those that a process is no longer on.
        self.clock_offset = clock_offset(node, job)
        self.since = since
        self._gap_s = max(GAP_S, 3 * interval_s)
        self.tallies = {uuid: Tally(self._gap_s, since) for uuid in job.gpus}
        self.judge = Judge(job)

    def is_running_on(self, uuid: str) -> bool:
        return self.job.is_running and uuid in self.gpus and uuid not in self.left_gpus

    def join(self, uuid: str, at: float) -> None:
        """A process has been seen on this GPU."""
        self.left_gpus.discard(uuid)
        if uuid not in self.gpus:
            self.gpus[uuid] = GpuStats(at + self.clock_offset)
            self.tallies[uuid] = Tally(self._gap_s, self.since)
            self.tallies[uuid].first_seen_at(at)

    def snapshot(self) -> Job:
        gpus = _copied(self.gpus)
        for uuid, stats in gpus.items():
            self.tallies[uuid].add_to(stats, self.clock_offset, self.job.pid)
        if self.job.is_process:
            return replace(self.job, gpus=gpus)
        return replace(self.job, gpus=gpus, findings=self.judge.findings, not_judged=self.judge.not_judged)

    def snapshot_with_open_gaps(self, now: float) -> Job:
        job = self.snapshot()
        for uuid, stats in job.gpus.items():
            reason = self.tallies[uuid].gap_reason(now)
            if reason and self.is_running_on(uuid):
                add_gap(stats, stats.seen_until, now + self.clock_offset, reason)
        return job

    def count_xid(self, uuid: str, code: int, time: float, times: int = 1) -> None:
        if time < self.job.start:  # The kernel log also has older ones.
            return
        stats = self.gpus[uuid]
        stats.xids[code] = stats.xids.get(code, 0) + times
        room = MAX_FIRST_XIDS - len(stats.first_xids)
        stats.first_xids.extend((time, code) for _ in range(min(times, room)))


def settle(recorders: Iterable[Recorder], uuid: str) -> None:
    """Empties this GPU's tallies into the jobs, so it needs all that have one. Jobs at the same point then share one.

    A process keeps its own, since it can leave a GPU and come back.
    """
    users: dict[Tally, list[Recorder]] = {}
    for recorder in recorders:
        if tally := recorder.tallies.get(uuid):
            tally.add_to(recorder.gpus[uuid], recorder.clock_offset, recorder.job.pid)
            users.setdefault(tally, []).append(recorder)
    shared: dict[Hashable, Tally] = {}
    for tally, its_users in users.items():
        tally.pending = Pending()
        if not its_users[0].job.is_process:
            kept = shared.setdefault(tally.position, tally)
            kept.since = max(kept.since, tally.since)
            for recorder in its_users:
                recorder.tallies[uuid] = kept


def _copied(gpus: Mapping[str, GpuStats]) -> dict[str, GpuStats]:
    """One level deep is enough: the items in their lists and mappings never change."""
    return {uuid: GpuStats(**{name: copy(part) for name, part in vars(stats).items()}) for uuid, stats in gpus.items()}
