"""What a site chooses about its tenants."""

from typing import NamedTuple


class TenantSettings(NamedTuple):
    names_for_local_users: bool = False  # Everyone on the Unix socket sees everyone's names.
    names_on_metrics: bool = False  # Users, programs and plain containers. Pods and jobs are always there.
    idle_after_s: float = 1800
