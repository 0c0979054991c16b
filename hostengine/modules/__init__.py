"""What is managed on top of the samples. The modules are peers: each is handed what it needs of another."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dcgmi_py import types
from hostengine.core.declared import DECLARED
from hostengine.core.documents import AnyTable
from hostengine.core.entity import Entity
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Value
from hostengine.core.inventory import Gpu
from hostengine.core.logged_faults import LOGGED_FAULTS
from hostengine.core.node import Node
from hostengine.core.remedy import Remedy
from hostengine.core.tenant import Tenant
from hostengine.engine import Engine
from hostengine.modules import devices, health, jobs, ledger, policy, recorder, repair
from hostengine.modules.config import TARGETS, Config, DeclaredSettings
from hostengine.modules.config.settings import PERSISTENCE
from hostengine.modules.config_warnings import ConfigWarnings
from hostengine.modules.declared_groups import DeclaredGroups
from hostengine.modules.devices import Holders, MembershipRestorer, Operations
from hostengine.modules.devices.resets import Resets
from hostengine.modules.diagnostics import REPORTS, DiagnosticRequest, Diagnostics
from hostengine.modules.expiry import DEADLINES, Expiry
from hostengine.modules.health import Health
from hostengine.modules.health.incidents import is_gap
from hostengine.modules.jobs import Jobs
from hostengine.modules.latch import Latch
from hostengine.modules.maintenance import MAINTENANCES, Maintenances, Peers
from hostengine.modules.policy import Actions, Policies, Resetter
from hostengine.modules.profiling import PAUSED_IN_BOOT, Profiling
from hostengine.modules.reservations import RESERVATIONS, Reservations
from hostengine.modules.tenants import Tenants
from hostengine.modules.topology import Fitness, Survey
from hostengine.schedulers.scheduler import Scheduler
from hostengine.workflows.drains import DRAINS, Drains

if TYPE_CHECKING:
    from hostengine.modules.repair.repairs import Repairs

# What the modules store. Rows of any other kind are kept, and reported as unreadable.
TABLES: tuple[AnyTable, ...] = (
    *devices.TABLES,
    *health.TABLES,
    *jobs.TABLES,
    *policy.TABLES,
    *repair.TABLES,
    DEADLINES,
    DECLARED,
    DRAINS,
    LOGGED_FAULTS,
    MAINTENANCES,
    PAUSED_IN_BOOT,
    REPORTS,
    RESERVATIONS,
    TARGETS,
)


class Commands(NamedTuple):
    """The processes that modules start."""

    worker: Sequence[str]
    sysfs_write: Sequence[str]


class Modules:
    def __init__(
        self, engine: Engine, actions_dir: Path, host_root: Path, commands: Commands, scheduler: Scheduler | None = None
    ) -> None:
        node = engine.node
        self._node = node
        self.tenants = Tenants(engine)
        node.modules += [self.tenants]  # First, so that the others see who has just come.
        self.drains = Drains(engine, scheduler) if scheduler else None
        self.settings = DeclaredSettings(engine, devices.is_resetting, devices.is_persistence_paused)
        self.config = Config(engine, self.settings, devices.is_resetting)
        restorers = [self.config, MembershipRestorer(node)]
        self.latch = Latch(engine, restorers)
        self.health = Health(node, engine.about.started, self.tenants.at)
        self.health.sources.append(self.settings.incidents)
        examiner = self.health.examiner
        self.holders = Holders(node, host_root)
        self.diagnostics = Diagnostics(engine, examiner, self.holders.blind_spot, host_root, commands.worker)
        self.operations = Operations(
            engine,
            self.holders,
            commands.sysfs_write,
            self.diagnostics.user_of,
            self._is_reserved,
            restorers,
            scheduler,
        )
        self.resets = self.operations.resets
        self.daemons = self.operations.daemons
        resetter = Resetter(self.resets.obstacle, self._reset, self.operations.slots_in_reset)
        self.actions = Actions(engine, actions_dir, resetter)
        self.policies = Policies(node, self.actions.enqueue, self.health, lambda: repair.current(node.definitions))
        health_failure = partial(_health_failure, engine, self.health)
        obstacle = partial(_maintenance_obstacle, node, self.resets)
        self.maintenances = Maintenances(engine, Peers(self.latch, self.daemons, self.drains, health_failure, obstacle))
        self.jobs = Jobs(engine, self.health.worst_by_system)
        self.tenants.allocators.append(self.jobs.allocations)
        self.fitness = Fitness((*examiner.fields, PERSISTENCE), self._faults)
        node.modules += [DeclaredGroups(node), ConfigWarnings(node, time.monotonic(), self.settings.unmatched)]
        node.modules += [self.settings]
        node.modules += [self.health, self.policies, self.actions, self.config, self.jobs, self.diagnostics]
        node.modules += [self.operations, Expiry(node), Profiling(node)]
        self.reservations = Reservations(engine, partial(Survey.take, node, self.fitness))
        node.modules += [self.reservations]
        self.ledger = ledger.Ledger(engine, self._ledger_peers())
        self.recorder = recorder.Recorder(engine, self._recorder_peers())
        node.modules += [self.ledger, self.recorder]
        self.tenants.reservers.append(partial(_reservers, node, self.reservations))
        self.repairs: Repairs | None = None
        if self.drains:
            from hostengine.modules.repair import repairs

            peers = repair.Peers(
                self.health, self.resets, self.daemons, self.config, self.diagnostics, self._start_diagnostic
            )
            self.repairs = repairs.Repairs(engine, self.drains, peers)
            node.modules += [self.repairs]
        else:
            repair.abandon(node, time.time())

    def _ledger_peers(self) -> ledger.Peers:
        tenants = self.tenants
        return ledger.Peers(
            tenants.on,
            tenants.occupants,
            tenants.state_of,
            self.diagnostics.user_of,
            lambda: tenants.settings.names_on_metrics,
        )

    def _recorder_peers(self) -> recorder.Peers:
        return recorder.Peers(
            self.tenants.on,
            self.tenants.state_of,
            lambda name: next(
                (each for each in self.health.incidents.values() if self.health.id_of(each) == name), None
            ),
            is_gap,
            lambda number: self._node.definitions.rows(REPORTS).get(number),
            partial(_slots_in_repair, self._node),
        )

    async def _start_diagnostic(self, level: int, gpus: list[str]) -> types.Diagnostic:
        """A repair's. Level 1 only reads, and the others would take a GPU that its user has yet to open."""
        if level > 1:
            for entity in self._node.find(gpus):
                gpu = self._node.registry.gpus[entity]
                if self._is_reserved(gpu.uuid):
                    raise Refusal(Code.IN_USE, f"GPU {gpu.id} is reserved")
        return await self.diagnostics.start(DiagnosticRequest(level), gpus, None)

    async def _reset(self, gpu: Entity, deadline_s: float) -> None:
        await self.resets.reset([gpu.key], deadline_s)

    def _is_reserved(self, uuid: str | None) -> bool:
        return any(uuid in each.uuids for each in self.reservations.held.values())

    def _faults(self, gpu: Gpu, values: Mapping[int, Value]) -> list[str]:
        objections = self.health.examinations.objections(gpu.entity, values, time.monotonic())
        faults = [incident.named_message for incident in objections]
        user = self.diagnostics.user_of(gpu)
        if self.settings.may_lack(gpu, values):
            faults.append("its declared settings are not yet made")
        if self.config.may_lack_target(gpu, values):
            faults.append("its settings are being made again")
        if user:
            faults.append(f"it is in use by {user}")
        if self.operations.handovers.under_way(gpu.binding.bus_id):
            faults.append("it is on its way to or from a virtual machine")
        if gpu.binding.bus_id in self.operations.slots_in_reset() or self.config.awaits_target(gpu):
            faults.append("its reset or maintenance is not over")
        return faults


def _reservers(node: Node, reservations: Reservations, gpu: Entity) -> list[Tenant]:
    held = reservations.held.values()
    return [Tenant(each.uid, each.user) for each in held if node.describe(gpu).uuid in each.uuids]


def _slots_in_repair(node: Node, number: int) -> set[str]:
    found = node.definitions.rows(repair.REPAIRS).get(number)
    return {fault.bus_id for fault in found.data.faults if fault.bus_id} if found else set()


def _maintenance_obstacle(node: Node, resets: Resets) -> str | None:
    for each in node.definitions.rows(repair.REPAIRS).values():
        reboot = each.data.reboot
        if each.is_open and each.step.name == Remedy.REBOOT and reboot and reboot.boot_id == node.boot_id:
            return f"repair {each.id} is about to reboot the node"
    return f"{resets.under_way} is under way" if resets.under_way else None


async def _health_failure(engine: Engine, module: Health) -> str | None:
    """The id of a real failure that nobody has acknowledged."""
    await engine.reviewed(module.node_watch(), module)
    incidents = health.node_report(engine.node, module)["incidents"]
    return next((each["id"] for each in incidents if each["severity"] == "failure" and not each["injected"]), None)
