"""A job as clients see it."""

from collections import Counter
from collections.abc import Callable, Sequence

from dcgmi_py import types
from hostengine.core.fields import Missing
from hostengine.core.node import Node
from hostengine.core.records import PROCESSES
from hostengine.modules.jobs.figures import ENERGY, ERRORS, GAUGES, THROTTLES
from hostengine.modules.jobs.judge import FAULT, IDLE, JUDGED
from hostengine.modules.jobs.stored import CounterStats, Finding, GaugeStats, GpuStats, Job, ProcessStats
from hostengine.modules.jobs.timeline import clock_offset

POWER = GAUGES["power_w"]
BUSY = GAUGES["sm_percent"]
UNUSED_S = 60  # In a shorter job, the samples may have missed all of its work.


def entry(job: Job) -> types.JobEntry:
    return types.JobEntry(id=job.name, group=job.group, start=job.start, end=job.end, uuids=list(job.gpus))


def report(node: Node, job: Job, now: float, with_processes: bool) -> types.Job:
    end = job.end or now + clock_offset(node, job)
    return types.Job(
        **entry(job),
        duration_s=max(0, end - job.start),
        summary=_FigureMaker(list(job.gpus.values())).figures(),
        gpus=[_gpu(node, uuid, stats, with_processes) for uuid, stats in job.gpus.items()],
        findings=[_finding(node, job, each) for each in sorted(_findings(job), key=lambda each: each.start)],
        not_judged=dict.fromkeys(JUDGED, "not_recorded") if job.not_judged is None else dict(job.not_judged),
    )


def _findings(job: Job) -> list[Finding]:
    """Those that were recorded, and those that follow from the figures."""
    found = list(job.findings)
    for uuid, stats in job.gpus.items():
        for time, code in stats.first_xids:
            if not any((each.uuid, each.cause) == (uuid, f"xid_{code}") for each in found):
                found.append(Finding(FAULT, uuid, time, time, f"xid_{code}", f"XID {code}"))
        busy = stats.gauges.get(BUSY)
        if job.end is not None and busy and busy.high == 0 and busy.seconds >= UNUSED_S and not stats.gap_s:
            found = [each for each in found if (each.kind, each.uuid) != (IDLE, uuid)]
            found.append(Finding(IDLE, uuid, job.start, job.end, "never_used", "ran no kernel in the whole job"))
    return found


def _finding(node: Node, job: Job, finding: Finding) -> types.JobFinding:
    gpu = node.inventory.with_uuid(finding.uuid) if finding.uuid else None
    return types.JobFinding(
        kind=finding.kind,
        gpu=gpu.id if gpu else None,
        uuid=finding.uuid,
        start=finding.start,
        end=job.end if finding.end is None else finding.end,
        cause=finding.cause,
        message=finding.message,
    )


def _gpu(node: Node, uuid: str, stats: GpuStats, with_processes: bool) -> types.JobGpu:
    gpu = node.inventory.with_uuid(uuid)
    return types.JobGpu(
        gpu=gpu.id if gpu else None,
        uuid=uuid,
        figures=_FigureMaker([stats]).figures(),
        first_xids=[types.JobXid(time=time, xid=code) for time, code in stats.first_xids],
        processes=[_process(*item) for item in stats.processes.items()] if with_processes else None,
        gaps=[types.Gap(start=gap.start, end=gap.end, reason=gap.reason) for gap in stats.gaps],
        gap_s=stats.gap_s,
    )


class _FigureMaker:
    """For one GPU, or for all. A figure that some lack is that of the others, and is also named in `missing`."""

    def __init__(self, gpus: Sequence[GpuStats]) -> None:
        self._gpus = gpus
        self._missing: dict[str, str] = {}

    def figures(self) -> types.Figures:
        return types.Figures(
            energy_j=self._energy_j(),
            gauges={name: self._gauge(name, field) for name, field in GAUGES.items()},
            errors={name: self._errors(name, field) for name, field in ERRORS.items()},
            throttled_percent={name: self._throttled_percent(name, field) for name, field in THROTTLES.items()},
            xids=self._xids(),
            process_count=self._process_count(),
            more_processes=any(stats.has_more_processes for stats in self._gpus),
            health=self._health(),
            missing=self._missing,
        )

    def _having(self, name: str, field: int, has_it: Callable[[GpuStats], bool]) -> list[GpuStats]:
        """The GPUs that have a figure. If any lacks it, the first one's reason goes into `missing`."""
        lacking = [stats for stats in self._gpus if not has_it(stats)]
        if lacking:
            self._missing[name] = lacking[0].missing.get(field, Missing.NO_SAMPLE)
        return list(filter(has_it, self._gpus))

    def _gauge(self, name: str, field: int) -> types.Range | None:
        gauges = [stats.gauges[field] for stats in self._having(name, field, lambda stats: field in stats.gauges)]
        if not gauges:
            return None
        if field == POWER and len(gauges) > 1:  # The GPUs' peaks need not have come together.
            return types.Range(min=None, max=None, mean=sum(map(_mean, gauges)))
        low = min(gauge.low for gauge in gauges)
        high = max(gauge.high for gauge in gauges)
        return types.Range(min=low, max=high, mean=sum(map(_mean, gauges)) / len(gauges))

    def _counters(self, name: str, field: int) -> list[CounterStats]:
        return [stats.counters[field] for stats in self._having(name, field, lambda stats: field in stats.counters)]

    def _errors(self, name: str, field: int) -> int | None:
        counters = self._counters(name, field)
        return round(sum(counter.total for counter in counters)) if counters else None

    def _throttled_percent(self, name: str, field: int) -> float | None:
        counters = self._counters(f"throttled_percent.{name}", field)
        if not counters:
            return None
        # The driver counts nanoseconds.
        return sum(min(100, counter.total / 1e7 / counter.seconds) for counter in counters) / len(counters)

    def _energy_j(self) -> float | None:
        measured = self._having("energy_j", ENERGY, lambda stats: _energy_j(stats) is not None)
        return sum(_energy_j(stats) or 0 for stats in measured) if measured else None

    def _xids(self) -> dict[str, int]:
        counts: Counter[int] = Counter()
        for stats in self._gpus:
            counts.update(stats.xids)
        return {str(code): count for code, count in counts.items()}

    def _process_count(self) -> int | None:
        listed = self._having("process_count", PROCESSES.id, lambda stats: stats.has_seen_processes)
        return len({pid for stats in listed for pid in stats.processes}) if listed else None

    def _health(self) -> dict[str, str] | None:
        watched = [stats.health for stats in self._gpus if stats.health is not None]
        if len(watched) < len(self._gpus):
            self._missing["health"] = "not_watched"
        worst: dict[str, str] = {}
        for health in watched:
            for system, severity in health.items():
                if worst.get(system) != "failure":
                    worst[system] = severity
        return worst if watched else None


def _energy_j(stats: GpuStats) -> float | None:
    if ENERGY in stats.counters:
        return stats.counters[ENERGY].total / 1000
    power = stats.gauges.get(POWER)
    return power.area if power and power.seconds else None


def _mean(gauge: GaugeStats) -> float:
    return gauge.area / gauge.seconds if gauge.seconds else (gauge.low + gauge.high) / 2


def _process(pid: int, stats: ProcessStats) -> types.JobProcess:
    return types.JobProcess(
        pid=pid,
        first_seen=stats.first_seen,
        last_seen=stats.last_seen,
        max_memory_bytes=stats.max_memory_bytes,
        sm_percent=_mean(stats.sm_percent) if stats.sm_percent else None,
        memory_percent=_mean(stats.memory_percent) if stats.memory_percent else None,
    )
