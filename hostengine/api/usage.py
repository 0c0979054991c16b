"""The route of the ledger."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services

router = Router("/v1", tag="usage")


@router.get("/usage")
async def get_usage(
    services: Services,
    caller: Caller,
    by: types.UsageKey = "user",
    since: float | None = None,
    until: float | None = None,
) -> list[types.Usage]:
    """Between two Unix times, or all that is kept. Names that the caller may not see are summed as `(other)`."""
    return await services.usage.get_usage(caller, by, since, until)
