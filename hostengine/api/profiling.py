"""Routes for profiling."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services

router = Router("/v1", tag="profiling")


@router.get("/profiling")
async def get_profiling(services: Services, caller: Caller) -> types.Profiling:
    return await services.profiling.get_profiling(caller)


@router.post("/profiling/pause", needs_token=True)
async def pause_profiling(services: Services, caller: Caller) -> types.Profiling:
    """Answers once the GPUs' counters are free for a profiler. It holds until a resume or a reboot."""
    return await services.profiling.pause_profiling(caller)


@router.post("/profiling/resume", needs_token=True)
async def resume_profiling(services: Services, caller: Caller) -> types.Profiling:
    return await services.profiling.resume_profiling(caller)


@router.get("/gpus/{gpu}/profiling")
async def get_gpu_profiling(services: Services, caller: Caller, gpu: str) -> types.GpuProfiling:
    return await services.profiling.get_gpu_profiling(caller, gpu)
