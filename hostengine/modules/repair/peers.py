"""What a repair needs of the other modules."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from dcgmi_py import types
from hostengine.core.entity import Entity
from hostengine.modules.repair.stored import GpuSettings
from hostengine.rules import Incident, IncidentKey


class HealthPeer(Protocol):
    @property
    def part(self) -> str: ...

    @property
    def incidents(self) -> Mapping[IncidentKey, Incident]: ...

    @property
    def awaited(self) -> Sequence[Entity]: ...

    def acknowledgement(self, incident: Incident) -> object: ...

    def cause_of(self, incident: Incident) -> Incident | None: ...

    def id_of(self, incident: Incident) -> str: ...

    def has_checked(self, entity: Entity, rule: str, now: float) -> bool: ...


class ResetScope(Protocol):
    @property
    def needs_idle_node(self) -> bool: ...


class ResetsPeer(Protocol):
    async def plan(self, bus_ids: Sequence[str], whole_node: bool = False) -> ResetScope: ...

    async def reset(self, bus_ids: Sequence[str], timeout_s: float, whole_node: bool = False) -> object: ...

    def has_handed_over(self) -> bool: ...


class DaemonsPeer(Protocol):
    def service_of(self, entity: Entity) -> str | None: ...

    async def restart_service(self, name: str, timeout_s: float) -> object: ...


class ConfigPeer(Protocol):
    def saved(self) -> GpuSettings: ...

    def put_back(self, saved: GpuSettings) -> None: ...

    def lacking(self, bus_ids: Collection[str]) -> str | None: ...


class DiagnosticsPeer(Protocol):
    def find(self, number: int) -> types.Diagnostic: ...

    async def stop(self, number: int, reason: str) -> types.Diagnostic: ...


class Peers(NamedTuple):
    health: HealthPeer
    resets: ResetsPeer
    daemons: DaemonsPeer
    config: ConfigPeer
    diagnostics: DiagnosticsPeer
    start_diagnostic: Callable[[int, list[str]], Awaitable[types.Diagnostic]]  # With the level and the GPUs' names.
