"""A maintenance as it is stored. It never holds the command, which the engine is not told."""

from dataclasses import dataclass
from enum import StrEnum, auto

from hostengine.core.documents import Table
from hostengine.workflows.stored import Workflow


class StepName(StrEnum):
    """In their order."""

    DRAIN = auto()
    WAIT_FOR_WORK = auto()
    DETACH = auto()
    STOP_SERVICES = auto()
    COMMAND = auto()
    START_SERVICES = auto()
    ATTACH = auto()
    CHECK = auto()
    RESUME = auto()
    KEEP_OUT = auto()


@dataclass(frozen=True)
class ProcView:
    """A /proc in which the engine has seen the client."""

    path: str
    init_started: str  # It tells one pid namespace from another, as after a restart of the engine's container.
    client_pid: int  # It counts only while that process has the mark.


@dataclass(frozen=True)
class StepFailure:
    step: StepName
    code: str
    message: str  # It may name users and their programs.


@dataclass(frozen=True)
class Maintenance:
    mark: int
    boot_id: str
    proc: ProcView | None  # None if the client's processes are out of the engine's sight.
    drains: bool
    stops_services: bool
    lease_wait_s: float
    is_latched_by_operator: bool  # A plain detach was asked for, which only a client may undo.
    # What the engine has done.
    has_detached: bool = False
    is_ready: bool = False  # The client may have started the command.
    services: tuple[str, ...] = ()
    services_obstacle: str | None = None
    restart_needs_reset: bool = False
    failures: tuple[StepFailure, ...] = ()
    trouble: str | None = None  # The first thing that went wrong, for anyone to read.
    # What the client has said.
    is_released: bool = False  # Its command is over, or will not run.
    exit_code: int | None = None


MAINTENANCES = Table[int, Workflow[Maintenance]]("maintenance", has_ids=True)
