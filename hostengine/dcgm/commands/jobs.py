"""Statistics of jobs and processes."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import our_group
from hostengine.dcgm.job_figures import or_blank, write_figures
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import fill, read_text, require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.values import FP64_BLANK, INT32_BLANK, INT64_BLANK, blank_of
from hostengine.services.jobs import NewJob

JOB_COMMAND = {"dcgm_core_msg_job_cmd_v1": 1}
HIDDEN = blank_of(Missing.NO_PERMISSION)
HIDDEN_PROCESS = (INT32_BLANK + HIDDEN, FP64_BLANK + HIDDEN, FP64_BLANK + HIDDEN)


class Part(NamedTuple):
    info: Struct
    figures: types.Figures
    gpus: Sequence[types.JobGpu]


@command(DcgmModule.CORE, 17, JOB_COMMAND, result="jc.cmdRet")
async def start_job(session: Session, request: Request) -> None:
    asked = request.message.jc
    new = NewJob.of(id=read_text(asked, "jobId"), group=our_group(asked.groupId))
    await session.services.jobs.start_job(session.caller, new)


@command(DcgmModule.CORE, 18, JOB_COMMAND, result="jc.cmdRet")
async def stop_job(session: Session, request: Request) -> None:
    await session.services.jobs.stop_job(session.caller, read_text(request.message.jc, "jobId"))


@command(DcgmModule.CORE, 19, {"dcgm_core_msg_job_get_stats_v1": 1}, result="jc.cmdRet")
async def get_job(session: Session, request: Request) -> None:
    answer = request.message.jc.jobStats
    require_version(answer, 3)
    try:
        job = await session.services.jobs.get_job(session.caller, read_text(request.message.jc, "jobId"))
    except Refusal as refusal:
        if refusal.code is Code.NO_PERMISSION:  # DCGM's code for that says that the engine is not root.
            raise Refusal(Code.UNAUTHORIZED, str(refusal)) from None
        raise
    for info, figures, gpus in _write_job(answer, job):
        room = len(info.computePidInfo)
        if any(gpu["processes"] is None for gpu in gpus):  # Everyone may know how many there are.
            processes: Sequence[object] = [HIDDEN_PROCESS] * min(figures["process_count"] or 0, room)
        else:
            processes = [_utilisation(pid, gpus) for pid in _pids(gpus)[:room]]
        info.numComputePids = fill(info.computePidInfo, processes)


@command(DcgmModule.CORE, 20, JOB_COMMAND, result="jc.cmdRet")
async def remove_job(session: Session, request: Request) -> None:
    await session.services.jobs.delete_job(session.caller, read_text(request.message.jc, "jobId"))


@command(DcgmModule.CORE, 21, JOB_COMMAND, result="jc.cmdRet")
async def remove_jobs(session: Session, request: Request) -> None:
    await session.services.jobs.delete_jobs(session.caller)


@command(DcgmModule.CORE, 41, {"dcgm_core_msg_pid_get_info_v1": 1}, result="info.cmdRet")
async def get_process(session: Session, request: Request) -> None:
    answer = request.message.info.pidInfo
    require_version(answer, 2)
    pid = answer.pid
    job = await session.services.jobs.get_process(session.caller, pid, our_group(request.message.info.groupId))
    for info, _, gpus in _write_job(answer, job):
        if job["end"] is None:
            info.endTime = 0  # Unlike a job's, which is the present.
        peaks = [each["max_memory_bytes"] for each in _records(pid, gpus) if each["max_memory_bytes"] is not None]
        info.maxGpuMemoryUsed = or_blank(max(peaks, default=None), INT64_BLANK)
        info.processUtilization = _utilisation(pid, gpus)
        others = [other for other in _pids(gpus) if other != pid]
        info.numOtherComputePids = fill(info.otherComputePids, others[: len(info.otherComputePids)])


def _write_job(answer: Struct, job: types.Job) -> list[Part]:
    """Fills in what jobs and processes have in common. Returns the summary, and then each GPU's part."""
    gpus = job["gpus"]
    answer.numGpus = fill(answer.gpus, [(or_blank(gpu["gpu"], INT32_BLANK),) for gpu in gpus])
    answer.summary = (INT32_BLANK,)
    parts = [Part(answer.summary, job["summary"], gpus)]
    parts += [Part(info, gpu["figures"], [gpu]) for info, gpu in zip(answer.gpus, gpus, strict=False)]
    for part in parts:
        write_figures(part.info, job, part.figures, [xid for gpu in part.gpus for xid in gpu["first_xids"]])
    return parts


def _pids(gpus: Sequence[types.JobGpu]) -> list[int]:
    return list(dict.fromkeys(process["pid"] for gpu in gpus for process in gpu["processes"] or ()))


def _records(pid: int, gpus: Sequence[types.JobGpu]) -> list[types.JobProcess]:
    return [process for gpu in gpus for process in gpu["processes"] or () if process["pid"] == pid]


def _utilisation(pid: int, gpus: Sequence[types.JobGpu]) -> tuple[int, float, float]:
    records = _records(pid, gpus)
    return pid, _mean([each["sm_percent"] for each in records]), _mean([each["memory_percent"] for each in records])


def _mean(percents: Sequence[float | None]) -> float:
    known = [percent for percent in percents if percent is not None]
    return fmean(known) if known else FP64_BLANK
