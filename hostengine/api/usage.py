"""The route of the ledger."""

from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import TheCaller, TheServices

router = APIRouter(prefix="/v1", tags=["usage"])


@router.get("/usage")
async def get_usage(
    services: TheServices,
    caller: TheCaller,
    by: types.UsageKey = "user",
    since: float | None = None,
    until: float | None = None,
) -> list[types.Usage]:
    """Between two Unix times, or all that is kept. Names that the caller may not see are summed as `(other)`."""
    return await services.usage.get_usage(caller, by, since, until)
