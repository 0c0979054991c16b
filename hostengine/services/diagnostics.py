"""Diagnostics, and the leases of those on many nodes."""

import asyncio
from typing import Annotated
from weakref import WeakSet

from pydantic import Field

from dcgmi_py import types
from hostengine.core import limits
from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.modules.diagnostics import DiagnosticRequest, describe_tests
from hostengine.modules.diagnostics import EndedTest as EndedTest
from hostengine.services.budgets import Budgets
from hostengine.services.callers import Caller, WireProtocol
from hostengine.services.connection import Connection
from hostengine.services.inputs import Input, SomeNames
from hostengine.services.service import Service

Parameters = Annotated[dict[str, bool | float | str], Field(max_length=limits.LIST_LENGTH)]
Count = Annotated[int, Field(ge=0, le=2**32)]
GpuCount = Annotated[int, Field(ge=1, le=limits.GPUS_PER_NODE)]
GpuIdOrAll = Annotated[str, Field(pattern=r"^(\*|0|[1-9][0-9]*)$")]


class NewDiagnostic(Input):
    level: int | None = None
    tests: Annotated[list[str], Field(max_length=limits.PARAMETERS)] = Field(default=[])
    entities: SomeNames | None = None
    group: int | None = None
    parameters: Parameters = Field(default={})
    models: Annotated[dict[str, Parameters], Field(max_length=limits.LIST_LENGTH)] = Field(default={})
    force: bool = False
    fail_early: bool = False
    timeout_s: float | None = None
    ignored_errors: dict[GpuIdOrAll, list[Count]] = Field(default={})
    ignored_clock_events: Count = 0


class Stop(Input):
    reason: str = "it was stopped on request"


class NewLease(Input):
    coordinator: str
    entities: SomeNames | None = None
    parameters: Parameters = Field(default={})
    force: bool = False
    ttl_s: Annotated[float, Field(ge=1, le=limits.LEASE_S)] = 30


class Start(Input):
    node: Count
    gpus_per_node: Annotated[list[GpuCount], Field(max_length=limits.LIST_LENGTH)]
    rendezvous: Annotated[str, Field(pattern="^([0-9a-f]{2})+$", max_length=limits.RENDEZVOUS_LENGTH)] | None = None


class Verdict(Input):
    blames: Annotated[list[types.Blame], Field(max_length=limits.LIST_LENGTH)] = Field(default=[])


class DiagnosticService(Service):
    def __init__(self, engine: Engine, modules: Modules, budgets: Budgets) -> None:
        super().__init__(engine, modules, budgets)
        self._starters: dict[int, Caller] = {}  # By the id of a run. Those that have ended go at the next start.
        self._have_started: WeakSet[Connection] = WeakSet()

    async def list_diagnostic_tests(self, caller: Caller) -> list[types.DiagnosticTest]:
        return describe_tests()

    async def list_diagnostics(self, caller: Caller) -> list[types.DiagnosticEntry]:
        """A verdict is stored before it is told."""
        entries: list[types.DiagnosticEntry] = [document.copy() for document in self._modules.diagnostics.all]
        await self._engine.stored()
        return entries

    async def list_ended_tests(self, caller: Caller) -> list[EndedTest]:
        """The latest since the engine's start, oldest first."""
        return list(self._modules.diagnostics.ended_tests)

    async def start_diagnostic(self, caller: Caller, new: NewDiagnostic) -> types.Diagnostic:
        request = DiagnosticRequest(**new.model_dump(exclude={"entities", "group"}))
        await self._modules.settings.wait()  # A load must not run ahead of a power limit.
        report = await self._modules.diagnostics.start(request, new.entities, new.group)
        self._starters = {**self._running_starters(), report["id"]: caller}
        self._have_started.add(caller.connection)
        return report

    async def get_diagnostic(self, caller: Caller, diagnostic: int) -> types.Diagnostic:
        return await self._modules.diagnostics.read(diagnostic)

    async def wait_for_diagnostic(self, caller: Caller, diagnostic: int, timeout_s: float) -> types.Diagnostic:
        """Answers once it has ended, or else after the timeout."""
        await self._engine.until(lambda: diagnostic not in self._modules.diagnostics.running, timeout_s)
        return await self._modules.diagnostics.read(diagnostic)

    async def stop_diagnostic(self, caller: Caller, diagnostic: int, stop: Stop) -> types.Diagnostic:
        return await self._modules.diagnostics.stop(diagnostic, stop.reason)

    async def stop_diagnostics(self, caller: Caller, stop: Stop) -> None:
        """For a client that knows no ids: its connection's, or its caller's if that has never started one.

        dcgmi sends this after its own timeout, when its run may just have ended, and on a new connection at Ctrl-C.
        """
        starters = self._running_starters()
        if caller.connection in self._have_started:
            numbers = [number for number, starter in starters.items() if starter.connection is caller.connection]
        else:
            numbers = [number for number, starter in starters.items() if _origin(starter) == _origin(caller)]
        await asyncio.gather(*(self._modules.diagnostics.stop(number, stop.reason) for number in numbers))

    async def list_leases(self, caller: Caller) -> list[types.Lease]:
        return [lease.view() for lease in self._modules.diagnostics.leases.values()]

    async def take_lease(self, caller: Caller, new: NewLease) -> types.Lease:
        request = DiagnosticRequest(parameters=new.parameters, force=new.force)
        lease = await self._modules.diagnostics.reserve(request, new.entities, new.coordinator, new.ttl_s)
        return lease.view()

    async def renew_lease(self, caller: Caller, lease: int) -> types.Lease:
        held = self._modules.diagnostics.lease(lease)
        held.renew()
        return held.view(with_secret=True)

    async def start_lease(self, caller: Caller, lease: int, start: Start) -> types.Lease:
        held = self._modules.diagnostics.lease(lease)
        held.start(start.node, start.gpus_per_node, start.rendezvous)
        return held.view()

    async def finish_lease(self, caller: Caller, lease: int, verdict: Verdict) -> types.Diagnostic:
        self._modules.diagnostics.lease(lease).judge(verdict.blames)
        return await self._modules.diagnostics.outcome(lease)

    def _running_starters(self) -> dict[int, Caller]:
        running = self._modules.diagnostics.running
        return {number: starter for number, starter in self._starters.items() if number in running}


def _origin(caller: Caller) -> tuple[WireProtocol, int | None, str | None]:
    return caller.protocol, caller.uid, caller.address
