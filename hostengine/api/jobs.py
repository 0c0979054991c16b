"""Routes for job and process statistics."""

import time

from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import CHANGE, SECRET, Body, HasToken, TheEngine, TheModules, TheUser
from hostengine.core.definitions import ALL_GPUS
from hostengine.modules import jobs

router = APIRouter(tags=["jobs"])


class NewJob(Body):
    id: str
    group: int = ALL_GPUS


class NewProcessWatch(Body):
    interval_s: float = 1


@router.get("/jobs")
async def list_jobs(modules: TheModules) -> list[types.JobEntry]:
    return [jobs.entry(job) for job in modules.jobs.all]


@router.post("/jobs", status_code=201, **CHANGE)
async def start_job(modules: TheModules, user: TheUser, body: NewJob) -> types.JobEntry:
    """Records the GPUs that the group has now, whatever becomes of the group."""
    return jobs.entry(await modules.jobs.start(body.id, body.group, user))


@router.post("/jobs/{job:path}/stop", **CHANGE)
async def stop_job(modules: TheModules, user: TheUser, job: str) -> types.JobEntry:
    return jobs.entry(await modules.jobs.stop(job, user))


@router.get("/jobs/{job:path}")
async def get_job(engine: TheEngine, modules: TheModules, job: str, has_token: HasToken) -> types.Job:
    """Its processes are listed only with the token."""
    return jobs.report(engine.node, modules.jobs.job(job), time.monotonic(), has_token)


@router.delete("/jobs", status_code=204, **CHANGE)
async def delete_jobs(engine: TheEngine, modules: TheModules) -> None:
    await engine.change(lambda node: modules.jobs.remove(None))


@router.delete("/jobs/{job:path}", status_code=204, **CHANGE)
async def delete_job(engine: TheEngine, modules: TheModules, user: TheUser, job: str) -> None:
    await engine.change(lambda node: modules.jobs.remove(job, user))


@router.put("/groups/{group}/process-watch", status_code=204, **CHANGE)
async def watch_processes(
    engine: TheEngine, modules: TheModules, user: TheUser, group: int, body: NewProcessWatch
) -> None:
    """From now on, each process on the group's GPUs gets a record. Jobs do not need this."""
    await engine.change(lambda node: modules.jobs.watch_processes(group, body.interval_s, user))


@router.delete("/groups/{group}/process-watch", status_code=204, **CHANGE)
async def unwatch_processes(engine: TheEngine, modules: TheModules, user: TheUser, group: int) -> None:
    await engine.change(lambda node: modules.jobs.watch_processes(group, None, user))


@router.get("/processes/{pid}", **SECRET)
async def get_process(engine: TheEngine, modules: TheModules, pid: int) -> types.Job:
    """The GPUs that a process was on, over the time that it was seen there."""
    return jobs.report(engine.node, modules.jobs.process(pid), time.monotonic(), with_processes=True)
