"""Every operation that a client can ask for, with its limits and its rights. The front ends only translate.

A front end makes a `Connection` and a `Caller` for each client, awaits `take_turn` before it works on a request, and
calls one operation. An operation returns its answer, or raises a `Refusal`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.services.budgets import Budgets
from hostengine.services.callers import Caller, TokenCheck, WireProtocol
from hostengine.services.connection import Connection
from hostengine.services.turns import Turns

if TYPE_CHECKING:
    from hostengine.services.config import ConfigService
    from hostengine.services.devices import DeviceService
    from hostengine.services.diagnostics import DiagnosticService
    from hostengine.services.events import EventService
    from hostengine.services.expectations import ExpectationService
    from hostengine.services.groups import GroupService
    from hostengine.services.health import HealthService
    from hostengine.services.jobs import JobService
    from hostengine.services.maintenances import MaintenanceService
    from hostengine.services.node import NodeService
    from hostengine.services.policies import PolicyService
    from hostengine.services.process import ProcessService
    from hostengine.services.profiling import ProfilingService
    from hostengine.services.recordings import RecordingService
    from hostengine.services.repairs import RepairService
    from hostengine.services.reservations import ReservationService
    from hostengine.services.samples import SampleService
    from hostengine.services.topology import TopologyService
    from hostengine.services.usage import UsageService
    from hostengine.services.values import ValueService
    from hostengine.services.watches import WatchService

__all__ = ["Caller", "Connection", "Services", "TokenCheck", "WireProtocol"]


class Services:
    """Each is made at its first use, from the file that has the attribute's name."""

    config: ConfigService
    devices: DeviceService
    diagnostics: DiagnosticService
    events: EventService
    expectations: ExpectationService
    groups: GroupService
    health: HealthService
    jobs: JobService
    maintenances: MaintenanceService
    node: NodeService
    policies: PolicyService
    process: ProcessService
    profiling: ProfilingService
    recordings: RecordingService
    repairs: RepairService
    reservations: ReservationService
    samples: SampleService
    topology: TopologyService
    usage: UsageService
    values: ValueService
    watches: WatchService

    def __init__(self, engine: Engine, modules: Modules) -> None:
        self._arguments = (engine, modules, Budgets(engine))
        self._turns = Turns()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in Services.__annotations__:
                raise AttributeError(f"there is no service {name!r}")
            kind = getattr(import_module(f"{__name__}.{name}"), Services.__annotations__[name])
            service = kind(*self._arguments)
            setattr(self, name, service)
            return service

    async def take_turn(self, caller: Caller, is_change: bool = False) -> bool:
        """Wait for the caller's share of the loop. Returns False if its request is to be dropped, as it has left.

        This is apart from the operations, so that the time for parsing a request is shared too.
        """
        if is_change and caller.is_admin:
            return True
        await self._turns.take(caller.share, lambda: caller.connection.is_closed)
        return not caller.connection.is_closed
