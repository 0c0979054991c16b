"""The stored records of jobs and processes. GPUs go by UUID, and times are Unix seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hostengine.core import limits
from hostengine.core.documents import Table

PROCESS_INTERVALS_S = (1, 3600)  # The shortest and the longest.


@dataclass(frozen=True)
class GaugeStats:
    low: float
    high: float
    area: float  # Each value, times the seconds that it stands for.
    seconds: float


@dataclass(frozen=True)
class CounterStats:
    total: float  # By how much it rose.
    seconds: float


@dataclass(frozen=True)
class Gap:
    start: float
    end: float
    reason: str


@dataclass(frozen=True)
class ProcessStats:
    """What one process took of one GPU."""

    first_seen: float
    last_seen: float
    max_memory_bytes: int | None = None
    sm_percent: GaugeStats | None = None
    memory_percent: GaugeStats | None = None


@dataclass
class GpuStats:
    """One GPU during one job, in a size that does not depend on the job's length. Only a copy is ever stored."""

    seen_until: float
    gauges: dict[int, GaugeStats] = field(default_factory=dict)  # By field, as are the next two.
    counters: dict[int, CounterStats] = field(default_factory=dict)
    missing: dict[int, str] = field(default_factory=dict)
    xids: dict[int, int] = field(default_factory=dict)  # How many, by code.
    first_xids: list[tuple[float, int]] = field(default_factory=list)
    processes: dict[int, ProcessStats] = field(default_factory=dict)
    has_seen_processes: bool = False  # Their list could be read, even if it was empty.
    has_more_processes: bool = False
    gaps: list[Gap] = field(default_factory=list)
    gap_s: float = 0
    health: dict[str, str] | None = None  # The worst severity of each system. None if health was never watched.


@dataclass(frozen=True)
class Finding:
    kind: str
    uuid: str | None  # None for a fault outside the GPUs.
    start: float
    end: float | None
    cause: str
    message: str


@dataclass(frozen=True)
class Job:
    name: str
    group: int
    start: float
    end: float | None = None
    pid: int | None = None  # Set if this is the record of one process.
    gpus: Mapping[str, GpuStats] = field(default_factory=dict)
    owner: int | None = None  # The uid that made it without the token.
    user: int | None = None  # The uid that it runs for. If it is set, no other user may read its report.
    clock: tuple[str, float] | None = None  # A boot, and what turns its monotonic seconds into this job's times.
    boot_id: str | None = None  # Of its start. The record outlasts a reboot, and the job does not.
    findings: tuple[Finding, ...] = ()
    not_judged: Mapping[str, str] | None = None  # Why, by the kind of finding. None if nothing looked for any.

    @property
    def key(self) -> str:
        return process_key(self.pid) if self.pid is not None else job_key(self.name)

    @property
    def is_process(self) -> bool:
        return self.pid is not None

    @property
    def is_running(self) -> bool:
        return self.end is None


def job_key(name: str) -> str:
    return f"job/{name}"


def process_key(pid: int) -> str:
    return f"process/{pid}"


@dataclass(frozen=True)
class ProcessSampling:
    interval_s: float
    expires: float | None = None  # Set if it has no owner.


def _check(key: str, job: Job) -> None:
    if key != job.key:
        raise ValueError(f"it is the record of {job.key}")


def _check_interval(group: int, sampling: ProcessSampling) -> None:
    interval_s = sampling.interval_s
    shortest_s, longest_s = PROCESS_INTERVALS_S
    if not shortest_s <= interval_s <= longest_s:
        raise ValueError(f"its interval of {interval_s:g} s is not from {shortest_s} to {longest_s} s")


def _expires(job: Job) -> float | None:
    return None if job.owner is None else job.start + limits.USER_JOB_S


def _to_version_2(key: Any, job: Any) -> tuple[Any, Any]:
    job["gpus"] = job.pop("tallies")
    for stats in job["gpus"].values():
        stats["gauges"] = stats.pop("spreads")
        stats["counters"] = stats.pop("increases")
    return key, job


JOBS = Table[str, Job](
    "job",
    check=_check,
    expires=_expires,
    urgent_part=lambda job: (job.start, job.end),  # A job shows figures that it lacks as a gap.
    upgrades=[_to_version_2],
    format_1_key="jobs",
)
PROCESS_WATCHES = Table[int, ProcessSampling](
    "process_watch",
    check=_check_interval,
    group_of=lambda group, _: group,
    expires=lambda sampling: sampling.expires,
    upgrades=[lambda group, interval_s: (group, {"interval_s": interval_s})],
    format_1_key="process_watches",
)
