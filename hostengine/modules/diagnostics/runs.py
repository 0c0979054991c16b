"""Admits diagnostics, stops them when the GPUs change, and keeps their reports."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import cast

from dcgmi_py import types
from hostengine.core import limits, occupancy
from hostengine.core.changes import Names
from hostengine.core.definitions import Definitions, without
from hostengine.core.documents import Table
from hostengine.core.entity import GPU, State
from hostengine.core.errors import Code, Refusal, quoted, require_printable
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.names import require_attached
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.supervisor import KILL_S
from hostengine.core.xids import Raised
from hostengine.engine import Engine
from hostengine.modules.diagnostics.context import BlindSpot, RunContext
from hostengine.modules.diagnostics.leases import Lease
from hostengine.modules.diagnostics.plan import COLLECTIVE, DiagnosticRequest, Plan
from hostengine.modules.diagnostics.pool import WorkerPool
from hostengine.modules.diagnostics.report import IDENTITY, EndedTest, Report, close
from hostengine.modules.diagnostics.run import Run
from hostengine.modules.diagnostics.software import Values
from hostengine.rules import Examiner

ENDED_TESTS = 256  # They are kept in memory only, like samples.


def _check_report(number: int, document: types.Diagnostic) -> None:
    if document["id"] != number:
        raise ValueError(f"its id is {document['id']}")


REPORTS = Table[int, types.Diagnostic]("diagnostic", check=_check_report, has_ids=True, format_1_key="diagnostics")


class Diagnostics(Module):
    def __init__(
        self, engine: Engine, examiner: Examiner, blind_spot: BlindSpot, host_root: Path, command: Sequence[str]
    ) -> None:
        self.running: dict[int, Run] = {}
        self.leases: dict[int, Lease] = {}
        self.ended_tests: deque[EndedTest] = deque(maxlen=ENDED_TESTS)
        self._engine = engine
        self._node = engine.node
        self._admission = asyncio.Lock()
        self._pool = WorkerPool(engine, command, self.part)
        self._context = RunContext(engine, self._pool, examiner, blind_spot, host_root, self.ended_tests)
        for stored in self.all:
            if stored["state"] == "running":
                document = deepcopy(stored)
                close(document, ("engine", "the engine ended while it ran"), None)
                self._store(document)

    # What clients ask.

    @property
    def all(self) -> list[types.Diagnostic]:
        return [self.find(number) for number in sorted(self._node.definitions.rows(REPORTS))]

    def find(self, number: int) -> types.Diagnostic:
        if run := self.running.get(number):
            return run.report.document
        if number in self._node.definitions.rows(REPORTS):
            return self._stored(number)
        raise Refusal(Code.UNKNOWN_DIAGNOSTIC, f"there is no diagnostic {number}: `dcgmi_py diag --list` lists them")

    def lease(self, number: int) -> Lease:
        if number not in self.leases or self.leases[number].run.stopped.done():
            raise Refusal(Code.UNKNOWN_LEASE, f"there is no lease {number}: it is over, or never was")
        return self.leases[number]

    def user_of(self, gpu: Gpu) -> str | None:
        """The load that is on a GPU, or the lease that has the whole node."""
        if lease := self.asks_to_wait():
            return lease
        for number, run in self.running.items():
            if run.plan.has_load and gpu in run.gpus:
                return f"diagnostic {number}"
        if any(gpu in worker.gpus for worker in self._pool.workers):
            return "a diagnostic's worker"
        return None

    async def start(self, request: DiagnosticRequest, entities: Names | None, group: int | None) -> types.Diagnostic:
        run = await self._admit(Plan(request), entities, group)
        self._engine.spawn(self._supervise(run, run.perform), self.part)
        return run.report.document

    async def reserve(
        self, request: DiagnosticRequest, entities: Names | None, coordinator: str, ttl_s: float
    ) -> Lease:
        if not coordinator.isprintable() or not 0 < len(coordinator) <= limits.NAME_LENGTH:
            raise Refusal(Code.INVALID, f"coordinator must be 1 to {limits.NAME_LENGTH} printable characters")
        run = await self._admit(Plan(request, [COLLECTIVE]), entities, None)
        lease = Lease(self._engine, run, coordinator, ttl_s)
        self.leases[lease.id] = lease
        self._engine.spawn(self._supervise(run, lease.perform), self.part)
        return lease

    async def stop(self, number: int, reason: str) -> types.Diagnostic:
        """One that is over stays as it is."""
        require_printable("reason", reason)
        if run := self.running.get(number):
            run.stop("request", reason)
        return await self.outcome(number)

    async def outcome(self, number: int) -> types.Diagnostic:
        await self._engine.until(lambda: number not in self.running, KILL_S + 1)
        return await self.read(number)

    async def read(self, number: int) -> types.Diagnostic:
        """A verdict is stored before a client sees it."""
        document = self.find(number)
        if document["state"] != "running":
            await self._engine.stored()
        return document

    # What the node asks.

    def required_watches(self) -> Iterator[LiveWatch]:
        for run in self.running.values():
            yield from run.watches

    def on_event(self, notice: Notice, now: float) -> None:
        if notice.kind in ("gpu_attached", "gpu_detached"):
            reason = "the driver was detached" if self._node.is_detach_requested else notice.message
            for run in self.running.values():
                run.stop("attach" if notice.kind == "gpu_attached" else "detach", reason)

    def on_xid(self, raised: Raised, now: float) -> None:
        self.on_xid_details(raised)

    def on_xid_details(self, raised: Raised) -> None:
        for run in self.running.values():
            if raised.gpu in run.monitors and raised.sighting.source != "injected":
                run.monitors[raised.gpu].note_xid(raised.sighting)

    def evaluate(self, now: float) -> None:
        for number, run in self.running.items():
            run.evaluate(now)
            if _count_failures(run.report.document) > _count_failures(
                self._stored(number)
            ):  # A crash of the node may follow.
                self._store(run.report.document)
        for lease in self.leases.values():
            lease.evaluate(now)

    def on_stop(self) -> None:
        for run in [*self.running.values()]:
            run.stop("engine", "the engine was stopped")
            self._finish(run)

    def holds_driver(self) -> bool:
        return bool(self._pool.workers)

    def asks_to_wait(self) -> str | None:
        for lease in self.leases.values():
            if not lease.run.stopped.done():
                return f"multi-node diagnostic {lease.id} of {lease.coordinator}"
        return None

    # From a run's admission to its end.

    async def _admit(self, plan: Plan, entities: Names | None, group: int | None) -> Run:
        gpus, skipped = self._choose(entities, group)
        self._require_free(plan, gpus)
        fields = [*IDENTITY, *occupancy.FIELDS] if plan.has_load else [*IDENTITY]
        readings = await asyncio.gather(*(self._context.read(gpu, fields) for gpu in gpus))
        values = dict(zip(gpus, readings, strict=True))
        async with self._admission:
            require_attached(gpus)
            self._require_free(plan, gpus)  # Again, since another run may have started during the reading.
            if plan.has_load and not plan.request.force:
                for gpu in gpus:
                    if gpu.state is State.OK:
                        _require_idle(gpu, values[gpu])
            number = self._node.definitions.next_id(REPORTS)
            report = Report(self._engine, number, plan, values, skipped)
            if plan.is_by_name and entities is not None:  # A test that was named must not pass by omission.
                for test, gpu in product(plan.tests, skipped):
                    report.add_absent(test, gpu)
            await self._engine.change(lambda node: _with_report(node.definitions, deepcopy(report.document)))
            run = Run(self._context, plan, gpus, report, is_of_node=entities is None and not group)
            self.running[number] = run
        if not all(gpu.is_attached for gpu in gpus):
            run.stop("detach", "a GPU was detached as it started")
        ids = ", ".join(str(gpu.id) for gpu in gpus)
        self._announce("started", f"has started on GPU {ids}", report.document)
        return run

    def _choose(self, entities: Names | None, group: int | None) -> tuple[list[Gpu], list[Gpu]]:
        """The GPUs to test, and those that are skipped because they are detached."""
        node = self._node
        if entities is not None and group is not None:
            raise Refusal(Code.INVALID, "give either entities or a group")
        if entities is not None:
            named = node.find(entities)
        elif group:
            named = node.entities(group)
        else:
            named = [gpu.entity for gpu in node.inventory.gpus.values()]
        for entity in named:
            if entity.kind != GPU:
                what = "a MIG instance" if entity.root.kind == GPU else "not a GPU"
                raise Refusal(Code.NOT_SUPPORTED, f"{quoted(node.describe(entity).name)} is {what}: name whole GPUs")
        chosen = [node.registry.gpus[entity] for entity in named]
        gpus = [gpu for gpu in chosen if gpu.is_attached]
        if not gpus:
            require_attached(chosen)
            status = node.supervisor.status
            why = f": the driver is {status.state} ({status.reason})" if status.reason else ""
            where = f" in group {group}" if group else ""
            raise Refusal(Code.NO_GPUS, f"there is no attached GPU to test{where}{why}")
        return gpus, [gpu for gpu in chosen if not gpu.is_attached and gpu.reason != "replaced"]

    def _require_free(self, plan: Plan, gpus: Sequence[Gpu]) -> None:
        """Level 1 only reads, so it is in nobody's way."""
        if len(self.running) >= limits.RUNNING_DIAGNOSTICS:
            raise Refusal(Code.LIMIT, f"the limit of {limits.RUNNING_DIAGNOSTICS} running diagnostics is reached")
        if not plan.has_load:
            return
        if holder := self.asks_to_wait():
            raise Refusal(Code.IN_USE, f"the node is reserved for {holder}")
        for number, run in self.running.items():
            shared = [gpu for gpu in run.gpus if gpu in gpus or COLLECTIVE in plan.tests]  # That takes the whole node.
            if run.plan.has_load and shared:
                raise Refusal(Code.IN_USE, f"diagnostic {number} is running on GPU {shared[0].id}")
        if held := [gpu for worker in self._pool.workers for gpu in worker.gpus if gpu in gpus]:
            raise Refusal(Code.IN_USE, f"an earlier diagnostic's worker is stuck in the kernel on GPU {held[0].id}")

    async def _supervise(self, run: Run, perform: Callable[[], Coroutine[None, None, None]]) -> None:
        work = asyncio.create_task(perform())
        timeout_s = run.plan.request.timeout_s
        try:
            endings: list[asyncio.Future[object]] = [work, run.stopped]  # type: ignore[list-item]
            await asyncio.wait(endings, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                run.stop("timeout", f"it did not end within its timeout of {timeout_s or 0:g} s")
            elif error := work.exception():
                self._node.parts.fail_with(self.part, error)
                run.stop("engine", "the engine could not go on with it: see its log")
        finally:
            work.cancel()
        await asyncio.wait([work])
        await self._engine.until(lambda: all(worker.exited.is_set() for worker in run.workers.values()), KILL_S)
        self._finish(run)

    def _finish(self, run: Run) -> None:
        document = run.report.document
        if self.running.pop(document["id"], None):
            self.leases.pop(document["id"], None)
            stop = run.stopped.result() if run.stopped.done() else None
            close(document, stop, run.report.time_now())
            self._store(document)
            outcome = f"was stopped: {document['reason']}" if document["reason"] else f"has {document['state']}"
            self._announce("ended", f"{outcome} (verdict: {document['verdict']})", document)

    def _stored(self, number: int) -> types.Diagnostic:
        return self._node.definitions.rows(REPORTS)[number]

    def _store(self, document: types.Diagnostic) -> None:
        copy = deepcopy(document)
        self._node.amend(lambda old: _with_report(old, copy))

    def _announce(self, kind: str, text: str, document: types.Diagnostic) -> None:
        data = {"diagnostic": document["id"], "state": document["state"], "verdict": document["verdict"]}
        self._node.notices.append(Notice(f"diagnostic_{kind}", f"diagnostic {document['id']} {text}", data=data))
        self._engine.refresh()


def _with_report(old: Definitions, document: types.Diagnostic) -> Definitions:
    """Beyond the limit, the oldest finished ones are dropped."""
    reports = {**old.rows(REPORTS), document["id"]: document}
    finished = sorted(
        number for number, other in reports.items() if other["state"] != "running" and other is not document
    )
    excess = max(0, len(reports) - limits.DIAGNOSTICS)
    return old.with_rows(REPORTS, without(reports, *finished[:excess]))


def _count_failures(document: types.Diagnostic) -> int:
    return sum(found["status"] == "fail" for result in document["results"] for found in result["findings"])


def _require_idle(gpu: Gpu, values: Values) -> None:
    processes = cast(tuple[NvmlProcess, ...] | Missing, values[PROCESSES.id])
    if isinstance(processes, Missing):
        raise Refusal(Code.IN_USE, f"whether a CUDA job is using GPU {gpu.id} is unknown ({processes}): force the test")
    if processes:
        pids = ", ".join(str(process.pid) for process in processes[:8])
        raise Refusal(Code.IN_USE, f"a job is using GPU {gpu.id} (process {pids}): wait for it, or force the test")
    if unclaimed_mib := occupancy.unclaimed_mib(values):
        use = f"{unclaimed_mib:.0f} MiB are in use on GPU {gpu.id}, by no process that can be seen"
        raise Refusal(Code.IN_USE, f"{use}: reset it, or force the test")
