"""Who may do what. An operation that has no row here is refused, whoever asks."""

from enum import Enum, auto
from typing import NamedTuple

from hostengine.core.errors import Code, Refusal
from hostengine.core.tenant import UNKNOWN, Tenant
from hostengine.modules.tenants import TenantSettings
from hostengine.services.callers import Caller, TokenCheck, WireProtocol


class Role(Enum):
    """A caller can have several. An admin may do everything in the table, and needs none."""

    ANYONE = auto()
    SOCKET_USER = auto()
    DCGM_CLIENT = auto()
    LOOPBACK_DCGM_CLIENT = auto()  # A trusted one has this role too.
    TRUSTED_DCGM_CLIENT = auto()


class Right(NamedTuple):
    is_change: bool
    roles: frozenset[Role]


def read_by(*roles: Role) -> Right:
    return Right(is_change=False, roles=frozenset(roles))


def change_by(*roles: Role) -> Right:
    """Whoever is not an admin has a quota, and can change only what is their own: see ownership.py."""
    return Right(is_change=True, roles=frozenset(roles))


READ = read_by(Role.ANYONE)
ADMIN_READ = read_by()
ADMIN_CHANGE = change_by()
TRUSTED_CHANGE = change_by(Role.TRUSTED_DCGM_CLIENT)
OWN_GROUP = change_by(Role.SOCKET_USER, Role.DCGM_CLIENT)
OWN_WATCH = change_by(Role.DCGM_CLIENT)
OWN_JOB = change_by(Role.SOCKET_USER, Role.LOOPBACK_DCGM_CLIENT)

RIGHTS = {
    # The node.
    "get_node": READ,
    "get_driver": READ,
    "get_expectation": READ,
    "list_entities": READ,
    "list_gpus": READ,
    "get_gpu": READ,
    "list_instances": READ,
    "list_slots": READ,
    "detach_driver": TRUSTED_CHANGE,
    "attach_driver": TRUSTED_CHANGE,
    "forget_entity": ADMIN_CHANGE,
    "forget_slot": ADMIN_CHANGE,
    # The engine's own process.
    "get_engine_memory": READ,
    "get_engine_cpu": READ,
    "set_debug_log": ADMIN_CHANGE,
    # Maintenances.
    "get_maintenance": ADMIN_READ,
    "begin_maintenance": ADMIN_CHANGE,
    "release_maintenance": ADMIN_CHANGE,
    "finish_maintenance": ADMIN_CHANGE,
    # Groups.
    "list_groups": READ,
    "get_group": READ,
    "create_group": OWN_GROUP,
    "delete_group": OWN_GROUP,
    "add_to_group": OWN_GROUP,
    "remove_from_group": OWN_GROUP,
    # Fields and watches.
    "list_fields": READ,
    "get_field": READ,
    "list_field_groups": READ,
    "get_field_group": READ,
    "list_watches": READ,
    "get_watch": READ,
    "create_field_group": OWN_WATCH,
    "create_dcgm_field_group": OWN_WATCH,
    "delete_field_group": OWN_WATCH,
    "create_watch": OWN_WATCH,
    "delete_watch": OWN_WATCH,
    "watch_fields": OWN_WATCH,
    "unwatch_fields": OWN_WATCH,
    "get_first_readings": READ,
    # Samples and events.
    "list_samples": READ,
    "list_entity_samples": READ,
    "stream_samples": READ,
    "get_readings": READ,
    "get_entity_readings": READ,
    "get_latest": READ,
    "get_sampling": READ,
    "list_values": READ,
    "list_injections": READ,
    "list_events": READ,
    "stream_events": READ,
    "inject": TRUSTED_CHANGE,
    "remove_injections": ADMIN_CHANGE,
    # Health and policies.
    "get_health": READ,
    "get_node_health": READ,
    "get_health_watch": READ,
    "list_incidents": READ,
    "get_policy": READ,
    "stream_violations": READ,
    "set_health_watch": OWN_WATCH,
    "acknowledge": ADMIN_CHANGE,
    "set_policy": TRUSTED_CHANGE,
    "delete_policy": TRUSTED_CHANGE,
    "amend_policy": TRUSTED_CHANGE,
    "send_test_messages": ADMIN_CHANGE,
    # Configuration.
    "get_config": READ,
    "get_group_config": READ,
    "list_config_targets": READ,
    "set_config": TRUSTED_CHANGE,
    "enforce_config": TRUSTED_CHANGE,
    "forget_config": ADMIN_CHANGE,
    # Topology and profiling.
    "get_topology": READ,
    "get_group_topology": READ,
    "list_topologies": READ,
    "get_peer_access": READ,
    "get_nvlinks": READ,
    "list_nvlink_counts": READ,
    "get_selection": READ,
    "get_profiling": READ,
    "get_gpu_profiling": READ,
    "select": ADMIN_CHANGE,
    "pause_profiling": TRUSTED_CHANGE,
    "resume_profiling": TRUSTED_CHANGE,
    # Reservations.
    "list_reservations": READ,
    "get_reservation": READ,
    "reserve": change_by(Role.SOCKET_USER),
    "end_reservation": change_by(Role.SOCKET_USER),
    # Jobs and processes.
    "list_jobs": READ,
    "get_job": READ,
    "list_processes": READ,
    "get_usage": READ,
    "list_recordings": READ,
    "get_recording": READ,
    "list_cards": READ,
    "get_card": READ,
    "get_process": ADMIN_READ,
    "start_job": OWN_JOB,
    "stop_job": OWN_JOB,
    "delete_job": OWN_JOB,
    "watch_processes": OWN_JOB,
    "unwatch_processes": OWN_JOB,
    "delete_jobs": change_by(Role.LOOPBACK_DCGM_CLIENT),
    # Diagnostics.
    "list_diagnostic_tests": READ,
    "list_diagnostics": READ,
    "list_ended_tests": READ,
    "get_diagnostic": READ,
    "wait_for_diagnostic": READ,
    "list_leases": READ,
    "start_diagnostic": TRUSTED_CHANGE,
    "stop_diagnostic": TRUSTED_CHANGE,
    "stop_diagnostics": TRUSTED_CHANGE,
    "take_lease": ADMIN_CHANGE,
    "renew_lease": ADMIN_CHANGE,
    "start_lease": ADMIN_CHANGE,
    "finish_lease": ADMIN_CHANGE,
    # Repairs.
    "list_repairs": READ,
    "get_repair": READ,
    "approve_repair": ADMIN_CHANGE,
    "cancel_repair": ADMIN_CHANGE,
    # Devices.
    "get_holders": READ,
    "list_gpu_holders": READ,
    "unbind": ADMIN_CHANGE,
    "bind": ADMIN_CHANGE,
    "reset": ADMIN_CHANGE,
    "hand_over": ADMIN_CHANGE,
    "take_back": ADMIN_CHANGE,
    # These are parts of the operations above: to make something that outlasts the connection, and to be shown secrets.
    "keep_group": change_by(Role.SOCKET_USER, Role.LOOPBACK_DCGM_CLIENT),
    "keep_field_group": change_by(Role.LOOPBACK_DCGM_CLIENT),
    "keep_watch": change_by(Role.LOOPBACK_DCGM_CLIENT),
    "keep_health_watch": change_by(Role.LOOPBACK_DCGM_CLIENT),
    "see_secrets": ADMIN_READ,
    "see_all_processes": ADMIN_READ,
}


def is_allowed(caller: Caller, operation: str) -> bool:
    right = RIGHTS.get(operation)
    if right is None:
        return False
    return caller.is_admin or Role.ANYONE in right.roles or not right.roles.isdisjoint(_roles_of(caller))


def authorize(caller: Caller, operation: str) -> Right:
    if operation not in RIGHTS:
        raise Refusal(Code.NO_PERMISSION, f"{operation} is not in the table of rights, so nobody may do it")
    if not is_allowed(caller, operation):
        raise Refusal(Code.UNAUTHORIZED, f"{operation} needs the token, or root on the engine's Unix socket")
    return RIGHTS[operation]


def sees_all_names(caller: Caller, settings: TenantSettings) -> bool:
    if settings.names_for_local_users and Role.SOCKET_USER in _roles_of(caller):
        return True
    return is_allowed(caller, "see_all_processes")


def may_see_names(caller: Caller, uid: object, settings: TenantSettings) -> bool:
    """Whether the caller may know who this user's tenants are: the user, program, job, container, pod and namespace."""
    is_own = caller.uid is not None and caller.uid == uid
    return is_own or sees_all_names(caller, settings)


def as_seen_by(caller: Caller, tenant: Tenant, settings: TenantSettings) -> Tenant:
    return tenant if may_see_names(caller, tenant.uid, settings) else UNKNOWN


def _roles_of(caller: Caller) -> set[Role]:
    roles: set[Role] = set()
    if caller.token is TokenCheck.WRONG:
        return roles
    if caller.uid is not None:
        roles.add(Role.SOCKET_USER)
    if caller.protocol is WireProtocol.DCGM:
        roles.add(Role.DCGM_CLIENT)
        if caller.is_loopback or caller.is_trusted:
            roles.add(Role.LOOPBACK_DCGM_CLIENT)
        if caller.is_trusted:
            roles.add(Role.TRUSTED_DCGM_CLIENT)
    return roles
