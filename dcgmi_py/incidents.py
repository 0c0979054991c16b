"""What the commands that show incidents have in common."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Incident


def owner_of(incident: Incident) -> str:
    if incident["gpu"] is not None:
        return f"GPU {incident['gpu']}"
    return incident.get("entity") or "Node"


def roots_of(incidents: list[Incident]) -> list[Incident]:
    """Those whose cause is not among them, the worst first."""
    ids = {incident["id"] for incident in incidents}
    roots = [incident for incident in incidents if incident.get("cause") not in ids]
    return sorted(roots, key=_rank)


def _rank(root: Incident) -> tuple[bool, bool, bool]:
    """An XID tells more than the reset that the driver asks for with it, whichever was seen first."""
    return bool(root["acknowledged"]), root["severity"] != "failure", not root["rule"].startswith("xid_")


def effects_of(cause: Incident, incidents: list[Incident]) -> list[Incident]:
    return [incident for incident in incidents if incident.get("cause") == cause["id"]]
