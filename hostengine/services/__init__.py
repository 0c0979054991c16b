"""Every operation that a client can ask for, with its limits and its rights. The front ends only translate.

A front end makes a `Connection` and a `Caller` for each client, awaits `take_turn` before it works on a request, and
calls one operation. An operation returns its answer, or raises a `Refusal`.
"""

from hostengine.engine import Engine
from hostengine.modules import Modules
from hostengine.services.budgets import Budgets
from hostengine.services.callers import Caller, TokenCheck, WireProtocol
from hostengine.services.config import ConfigService
from hostengine.services.connection import Connection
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
from hostengine.services.turns import Turns
from hostengine.services.usage import UsageService
from hostengine.services.values import ValueService
from hostengine.services.watches import WatchService

__all__ = ["Caller", "Connection", "Services", "TokenCheck", "WireProtocol"]


class Services:
    def __init__(self, engine: Engine, modules: Modules) -> None:
        budgets = Budgets(engine)
        self.config = ConfigService(engine, modules, budgets)
        self.devices = DeviceService(engine, modules, budgets)
        self.diagnostics = DiagnosticService(engine, modules, budgets)
        self.events = EventService(engine, modules, budgets)
        self.expectations = ExpectationService(engine, modules, budgets)
        self.groups = GroupService(engine, modules, budgets)
        self.health = HealthService(engine, modules, budgets)
        self.jobs = JobService(engine, modules, budgets)
        self.maintenances = MaintenanceService(engine, modules, budgets)
        self.node = NodeService(engine, modules, budgets)
        self.policies = PolicyService(engine, modules, budgets)
        self.process = ProcessService(engine, modules, budgets)
        self.profiling = ProfilingService(engine, modules, budgets)
        self.recordings = RecordingService(engine, modules, budgets)
        self.repairs = RepairService(engine, modules, budgets)
        self.reservations = ReservationService(engine, modules, budgets)
        self.samples = SampleService(engine, modules, budgets)
        self.topology = TopologyService(engine, modules, budgets)
        self.usage = UsageService(engine, modules, budgets)
        self.values = ValueService(engine, modules, budgets)
        self.watches = WatchService(engine, modules, budgets)
        self._turns = Turns()

    async def take_turn(self, caller: Caller, is_change: bool = False) -> bool:
        """Wait for the caller's share of the loop. Returns False if its request is to be dropped, as it has left.

        This is apart from the operations, so that the time for parsing a request is shared too.
        """
        if is_change and caller.is_admin:
            return True
        await self._turns.take(caller.share, lambda: caller.connection.is_closed)
        return not caller.connection.is_closed
