"""Statistics of jobs and processes."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Annotated, cast

from pydantic import Field

from dcgmi_py import types
from hostengine.core import changes
from hostengine.core.definitions import ALL_GPUS, Definitions, Owned
from hostengine.core.entity import State
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.names import require_attached
from hostengine.core.node import Node
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.shares import NO_OWNER
from hostengine.engine.journal import tenant_view
from hostengine.modules import jobs
from hostengine.modules.tenants import idle_view
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input, SomeNames
from hostengine.services.names import hide_tenants
from hostengine.services.ownership import expiry_time, not_yours, require_own
from hostengine.services.rights import is_allowed, may_see_names, sees_all_names
from hostengine.services.service import Service

HIGHEST_UID = 2**32 - 2
PROCESSES_S = 1  # A GPU that has only just hung is not yet known to be sick, and holds up the others this long.


class NewJob(Input):
    """`gpus` can stand for a group. With `user`, a uid, only that user and admins can read the report."""

    id: str
    group: int = ALL_GPUS
    gpus: SomeNames | None = None
    user: Annotated[int, Field(ge=0, le=HIGHEST_UID)] | None = None


class NewProcessWatch(Input):
    interval_s: float = 1


class JobService(Service):
    async def list_jobs(self, caller: Caller) -> list[types.JobEntry]:
        return [jobs.entry(job) for job in self._modules.jobs.all]

    async def get_job(self, caller: Caller, job: str) -> types.Job:
        found = self._modules.jobs.job(job)
        sees_all = is_allowed(caller, "see_all_processes")
        is_own = found.user is not None and found.user == caller.uid
        if found.user is not None and not (is_own or sees_all):
            readers = "its user on the engine's Unix socket, and for the token's holder"
            raise Refusal(Code.NO_PERMISSION, f"the report of job {quoted(job)} is only for {readers}")
        # A user who starts a record can name any GPU, so only an admin's word shows whose processes these are.
        with_processes = sees_all or (is_own and found.owner is None)
        return jobs.report(self._node, found, time.monotonic(), with_processes)

    async def start_job(self, caller: Caller, new: NewJob) -> types.JobEntry:
        if new.gpus and new.group != ALL_GPUS:
            raise Refusal(Code.INVALID, "give a job either a group or gpus, not both")
        gpus = [self._find_gpu(str(name)) for name in new.gpus or ()]
        require_attached(gpus)
        return jobs.entry(await self._modules.jobs.start(new.id, new.group, caller.owner, only=gpus, user=new.user))

    async def stop_job(self, caller: Caller, job: str) -> types.JobEntry:
        return jobs.entry(await self._modules.jobs.stop(job, partial(_require_own_job, caller)))

    async def delete_job(self, caller: Caller, job: str) -> None:
        def remove(node: Node) -> Definitions:
            found = self._modules.jobs.job(job)
            _require_own_job(caller, found)
            return self._modules.jobs.remove([found])

        await self._engine.change(remove)

    async def delete_jobs(self, caller: Caller) -> None:
        """Whoever is not an admin removes only their own."""

        def remove(node: Node) -> Definitions:
            own = [job for job in self._modules.jobs.all if caller.is_admin or job.owner == caller.owner]
            return self._modules.jobs.remove(own)

        await self._engine.change(remove)

    async def watch_processes(self, caller: Caller, group: int, new: NewProcessWatch) -> None:
        await self._set_process_watch(caller, group, new.interval_s)

    async def unwatch_processes(self, caller: Caller, group: int) -> None:
        await self._set_process_watch(caller, group, None)

    async def list_processes(self, caller: Caller) -> list[types.GpuProcesses]:
        gpus = list(self._node.inventory.attached)
        lists = await asyncio.gather(*(self._read_processes(caller, gpu) for gpu in gpus))
        tenants = self._modules.tenants
        await tenants.catch_up()
        now = time.monotonic()
        idle = {each.gpu: idle_view(self._node, each, now) for each in tenants.idle(now)}
        entries = zip(gpus, lists, strict=True)
        return [
            self._processes_on(caller, gpu, found, idle.get(gpu.entity)) for gpu, found in entries if gpu.is_attached
        ]

    async def get_process(self, caller: Caller, pid: int, group: int = ALL_GPUS) -> types.Job:
        uuids = None if group == ALL_GPUS else {gpu.uuid for gpu in changes.attached_gpus(self._node, group)}
        found = self._modules.jobs.process(pid)
        if uuids is not None:
            found = replace(found, gpus={uuid: stats for uuid, stats in found.gpus.items() if uuid in uuids})
            if not found.gpus:
                raise Refusal(Code.UNKNOWN_JOB, f"process {pid} was on no GPU of group {group}")
        return jobs.report(self._node, found, time.monotonic(), with_processes=True)

    async def _set_process_watch(self, caller: Caller, group: int, interval_s: float | None) -> None:
        """A user may watch their own groups. A caller with no uid may watch any, but leaves others' watches alone."""

        def change(node: Node) -> Definitions:
            if caller.owner != NO_OWNER:
                require_own(caller, node.definitions.group(group), f"group {group}")
                return self._modules.jobs.watch_processes(group, interval_s)
            changed = self._modules.jobs.watch_processes(group, interval_s, expiry_time())
            existing = node.definitions.rows(jobs.PROCESS_WATCHES).get(group)
            if not existing or existing.expires is not None:
                return changed
            if interval_s is not None:
                return node.definitions
            raise not_yours(f"the process watch of group {group}")

        await self._budgets.ownership.change(caller, change)

    def _processes_on(
        self, caller: Caller, gpu: Gpu, found: tuple[NvmlProcess, ...] | str, idle: types.IdleGpu | None
    ) -> types.GpuProcesses:
        tenants = self._modules.tenants
        occupants = tenants.occupants(gpu.entity, () if isinstance(found, str) else found)
        shown = [each for each in occupants if may_see_names(caller, each.tenant.uid, tenants.settings)]
        processes = [
            types.Process(**tenant_view(each.tenant), pid=each.process.pid, memory_bytes=each.process.memory_bytes)
            for each in shown
            if each.process
        ]
        is_listed = not isinstance(found, str) and (processes or sees_all_names(caller, tenants.settings))
        return types.GpuProcesses(
            gpu=gpu.id,
            uuid=gpu.uuid,
            count=None if isinstance(found, str) else len(found),
            reason=found if isinstance(found, str) else None,
            processes=processes if is_listed else None,
            allocations=[tenant_view(each.tenant) for each in shown if not each.process],
            idle=idle and hide_tenants(caller, idle, tenants.settings),
            blind_spot=tenants.blind_spot if found else None,
        )

    async def _read_processes(self, caller: Caller, gpu: Gpu) -> tuple[NvmlProcess, ...] | str:
        """Or the reason why they are not known."""
        if gpu.state is not State.OK:
            return gpu.state
        read = self._budgets.reader(caller)
        try:
            async with asyncio.timeout(PROCESSES_S):
                values = await read(gpu, [PROCESSES.id])
        except TimeoutError:
            return Missing.TIMED_OUT
        except Refusal:
            return Missing.FAILED if gpu.state is State.OK else gpu.state
        return cast(tuple[NvmlProcess, ...] | Missing, values.get(PROCESSES.id, Missing.FAILED))


def _require_own_job(caller: Caller, job: jobs.Job) -> None:
    require_own(caller, Owned(owner=job.owner), "that job")
