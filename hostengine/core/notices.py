"""What has happened."""

from collections.abc import Mapping
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.tenant import Tenant

# These are logged as warnings, and the other kinds as information.
WARNING_KINDS = frozenset(
    {
        "attach_waiting",
        "config_drift",
        "config_failed",
        "counters_refused",
        "daemon_start_failed",
        "detach_waiting",
        "driver_crashed",
        "driver_hung",
        "driver_waiting",
        "engine_paused",
        "gpu_bind_failed",
        "gpu_hand_over_failed",
        "gpu_hung",
        "gpu_lost",
        "gpu_reset_failed",
        "gpu_take_back_failed",
        "gpu_unbind_failed",
        "health_incident",
        "job_stall",
        "job_straggler",
        "kernel_error",
        "kernel_fault",
        "kernel_fault_repeated",
        "kernel_log_gap",
        "node_problem",
        "part_failed",
        "policy_violation",
        "recorder_failed",
        "reload_partial",
        "reload_refused",
        "repair_failed",
        "repair_needs_person",
        "repair_started",
        "scheduler_failed",
        "store_damaged",
        "store_unreadable",
        "xid",
        "xid_repeated",
    }
)

Detail = str | bool | int | float | None


class Notice(NamedTuple):
    """An event, before the journal gives it a number and a time."""

    kind: str
    message: str
    gpu: int | None = None
    uuid: str | None = None
    data: Mapping[str, Detail] = {}
    entity: Entity | None = None
    tenants: tuple[Tenant, ...] = ()  # Never in the message, which anyone may read.
