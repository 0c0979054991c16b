"""This node's part in a diagnostic of many. A coordinator reserves it, starts it, and must keep renewing it."""

import asyncio
import time
from collections.abc import Sequence

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.engine import Engine
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.diagnostics.plan import COLLECTIVE
from hostengine.modules.diagnostics.run import Run
from hostengine.worker.catalogue import Team


class Lease:
    def __init__(self, engine: Engine, run: Run, coordinator: str, ttl_s: float) -> None:
        self.run, self.coordinator = run, coordinator
        self.phase: types.LeasePhase = "reserved"
        self.rendezvous: str | None = None
        self._engine, self._ttl_s = engine, ttl_s
        self._team: asyncio.Future[Team] = asyncio.get_running_loop().create_future()
        self._announced, self._judged = asyncio.Event(), asyncio.Event()
        self.renew()

    @property
    def id(self) -> int:
        return self.run.report.document["id"]

    def view(self, with_secret: bool = False) -> types.Lease:
        return types.Lease(
            id=self.id,
            coordinator=self.coordinator,
            gpus=[gpu.id for gpu in self.run.gpus],
            phase=self.phase,
            expires=self._expires + self._engine.node.clock_offset,
            settings=self.run.plan.settings(COLLECTIVE, None),
            rendezvous=self.rendezvous if with_secret else None,
        )

    def renew(self) -> None:
        self._expires = time.monotonic() + self._ttl_s

    def review(self, now: float) -> None:
        if now > self._expires:
            self.run.stop("lease", f"{self.coordinator} did not renew its lease for {self._ttl_s:g} s")

    def start(self, node: int, sizes: list[int], rendezvous: str | None) -> None:
        self._require("reserved")
        if node >= len(sizes) or sizes[node] != len(self.run.gpus):
            raise Refusal(Code.INVALID, f"gpus_per_node must have this node's {len(self.run.gpus)} at place {node}")
        if (rendezvous is None) != (node == 0):
            raise Refusal(Code.INVALID, "the first node makes the rendezvous, and each other one must be given it")
        self.phase = "running"
        self._team.set_result(Team(node, 0, sizes, rendezvous))
        if rendezvous:
            self._announce(rendezvous)

    def judge(self, blames: Sequence[types.Blame]) -> None:
        """Only the coordinator has every node's figures."""
        self._require("measured")
        gpus, report = {gpu.id: gpu for gpu in self.run.gpus}, self.run.report
        if strangers := [blame["gpu"] for blame in blames if blame["gpu"] not in gpus]:
            raise Refusal(Code.INVALID, f"GPU {strangers[0]} is not in this lease")
        for blame in blames:
            report.end(report.result(COLLECTIVE, gpus[blame["gpu"]]), [finding(blame["kind"], blame["message"])])
        self.phase = "judged"
        self._judged.set()

    async def perform(self) -> None:
        team, run = await self._team, self.run

        async def take_part(position: int) -> None:
            if position:
                await self._announced.wait()
            gpu, own = run.gpus[position], team._replace(position=position, rendezvous=self.rendezvous)
            await run.load(COLLECTIVE, gpu, [peer for peer in run.gpus if peer is not gpu], own, self._announce)

        async with asyncio.TaskGroup() as tasks:
            for position in range(len(run.gpus)):
                tasks.create_task(take_part(position))
        self.phase = "measured"
        await self._judged.wait()

    def _announce(self, rendezvous: str) -> None:
        self.rendezvous = rendezvous
        self._announced.set()

    def _require(self, phase: str) -> None:
        if self.phase != phase:
            raise Refusal(Code.CONFLICT, f"lease {self.id} is {self.phase}, and not {phase}")
