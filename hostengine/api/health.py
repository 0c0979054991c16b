"""Routes for health."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.health import NewAcknowledgement, NewHealthWatch

router = Router("/v1", tag="health")


@router.put("/groups/{group}/health", needs_token=True)
async def set_health_watch(services: Services, caller: Caller, group: int, body: NewHealthWatch) -> types.HealthWatch:
    """Replaces the group's watch. With no systems, it ends the watch and its sampling."""
    return await services.health.set_health_watch(caller, group, body)


@router.get("/groups/{group}/health/watch")
async def get_health_watch(services: Services, caller: Caller, group: int) -> types.HealthWatch:
    return await services.health.get_health_watch(caller, group)


@router.get("/groups/{group}/health")
async def get_health(services: Services, caller: Caller, group: int) -> types.Health:
    """The verdict on the group's GPUs and on the node. The group needs a health watch."""
    return await services.health.get_health(caller, group)


@router.get("/health")
async def get_node_health(services: Services, caller: Caller) -> types.Health:
    """The verdict on the node and on every entity. A GPU that no health watch covers makes it a warning."""
    return await services.health.get_node_health(caller)


@router.get("/incidents")
async def list_incidents(services: Services, caller: Caller) -> list[types.Incident]:
    """All that are known. Those of the node, of XIDs and of GPUs that do not answer need no watch."""
    return await services.health.list_incidents(caller)


@router.post("/incidents/{incident:path}/acknowledgement", needs_token=True)
async def acknowledge(
    services: Services, caller: Caller, incident: str, body: NewAcknowledgement | None = None
) -> types.Incident:
    """The incident no longer counts, until it clears or a new fault raises it again."""
    return await services.health.acknowledge(caller, incident, body or NewAcknowledgement())
