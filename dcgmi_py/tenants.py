"""Tenants in words, for the commands and for messages."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Event, Holder, IdleGpu, Incident, Process, Tenant

HIDDEN = "other users' names need the token, or an engine with --names-for-local-users"


def origin(tenant: Tenant | Process | Holder) -> str:
    """What it belongs to: its pod, or else its job, or else its container."""
    if tenant.get("pod"):
        return f"pod {tenant['namespace']}/{tenant['pod']}"
    if tenant.get("job"):
        return f"job {tenant['job']}"
    return f"container {tenant['container']}" if tenant.get("container") else ""


def describe(tenant: Tenant) -> str:
    """As in `alice (python) in job 7`."""
    who = tenant["user"] or tenant["program"]
    if tenant["user"] and tenant["program"]:
        who = f"{tenant['user']} ({tenant['program']})"
    return " in ".join(filter(None, [who, origin(tenant)]))


def named_in(document: Event | Incident | IdleGpu) -> str:
    """Empty if it has no tenants."""
    names = list(dict.fromkeys(map(describe, document.get("tenants", ()))))
    if hidden := document.get("hidden_tenants"):
        names.append(f"{hidden} hidden")
    return ", ".join(names)


def describe_idle(idle: IdleGpu) -> str:
    holders = named_in(idle) or "someone unknown"
    return f"GPU {idle['gpu']} has been idle for {_duration(idle['idle_s'])}, held by {holders}"


def size(memory_bytes: int | None) -> str:
    return "-" if memory_bytes is None else f"{memory_bytes / 2**20:.0f} MiB"


def _duration(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds // 3600} h"
