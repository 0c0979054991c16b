"""Routes for job and process statistics."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.jobs import NewJob, NewProcessWatch

router = Router("/v1", tag="jobs")


@router.get("/jobs")
async def list_jobs(services: Services, caller: Caller) -> list[types.JobEntry]:
    return await services.jobs.list_jobs(caller)


@router.post("/jobs", status_code=201, needs_token=True)
async def start_job(services: Services, caller: Caller, body: NewJob) -> types.JobEntry:
    """Records the GPUs that the group has now, whatever becomes of the group."""
    return await services.jobs.start_job(caller, body)


@router.post("/jobs/{job:path}/stop", needs_token=True)
async def stop_job(services: Services, caller: Caller, job: str) -> types.JobEntry:
    return await services.jobs.stop_job(caller, job)


@router.get("/jobs/{job:path}")
async def get_job(services: Services, caller: Caller, job: str) -> types.Job:
    """Its processes are listed only with the token, or to its `user`. If it has one, other users are refused."""
    return await services.jobs.get_job(caller, job)


@router.delete("/jobs", status_code=204, needs_token=True)
async def delete_jobs(services: Services, caller: Caller) -> None:
    await services.jobs.delete_jobs(caller)


@router.delete("/jobs/{job:path}", status_code=204, needs_token=True)
async def delete_job(services: Services, caller: Caller, job: str) -> None:
    await services.jobs.delete_job(caller, job)


@router.put("/groups/{group}/process-watch", status_code=204, needs_token=True)
async def watch_processes(services: Services, caller: Caller, group: int, body: NewProcessWatch) -> None:
    """From now on, each process on the group's GPUs gets a record. Jobs do not need this."""
    await services.jobs.watch_processes(caller, group, body)


@router.delete("/groups/{group}/process-watch", status_code=204, needs_token=True)
async def unwatch_processes(services: Services, caller: Caller, group: int) -> None:
    await services.jobs.unwatch_processes(caller, group)


@router.get("/processes")
async def list_processes(services: Services, caller: Caller) -> list[types.GpuProcesses]:
    """What is on each attached GPU now. Pids and their memory are listed only with the token."""
    return await services.jobs.list_processes(caller)


@router.get("/processes/{pid}", needs_token=True)
async def get_process(services: Services, caller: Caller, pid: int) -> types.Job:
    """The GPUs that a process was on, over the time that it was seen there."""
    return await services.jobs.get_process(caller, pid)
