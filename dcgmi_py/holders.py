"""Describes a process that holds a GPU, for `holders` and `maintenance`."""

from __future__ import annotations

from dcgmi_py import tenants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Holder


def origin(holder: Holder) -> str:
    """What the process belongs to: its pod, job or container, or else its systemd unit."""
    return tenants.origin(holder) or holder["unit"] or ""
