"""Which profiling fields a GPU has, and handing its counters over to a profiler."""

from hostengine.core.fields import PUBLIC_FIELDS, Missing
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.members import fill
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status

STATUS_OF_REASON: dict[str | None, Status] = {
    "no_gpm": Status.PROFILING_NOT_SUPPORTED,
    Missing.NOT_SUPPORTED: Status.PROFILING_NOT_SUPPORTED,
    Missing.NO_PERMISSION: Status.REQUIRES_ROOT,
    Missing.LOST: Status.GPU_IS_LOST,
    Missing.HUNG: Status.GPU_IS_LOST,
}


@command(DcgmModule.CORE, 51, {"dcgm_core_msg_get_metric_groups_v1": 1})
async def list_metric_groups(session: Session, request: Request) -> None:
    """Groups with different major ids can be watched together, which holds for all our fields."""
    answer = request.message.metricGroups
    offer = await session.services.profiling.get_gpu_profiling(session.caller, str(answer.gpuId))
    fields = offer["fields"]
    if offer["reason"] == Missing.PAUSED:  # A client that asks only at its start must not lose them for good.
        fields = [field.id for field in PUBLIC_FIELDS if field.is_profiling]
    if not fields:
        raise Failure(STATUS_OF_REASON.get(offer["reason"], Status.NO_DATA))
    size = len(answer.metricGroups[0].fieldIds)
    parts = [tuple(fields[start : start + size]) for start in range(0, len(fields), size)]
    groups = [(major, 0, len(part), part) for major, part in enumerate(parts)]
    answer.numMetricGroups = fill(answer.metricGroups, groups)


@command(DcgmModule.PROFILING, 4, {"dcgm_core_msg_pause_resume_v1": 1})
async def pause_or_resume(session: Session, request: Request) -> None:
    if request.message.pause:
        await session.services.profiling.pause_profiling(session.caller)
    else:
        await session.services.profiling.resume_profiling(session.caller)
