"""Routes for policies."""

from fastapi import APIRouter

from dcgmi_py import types
from hostengine.api.inputs import NEEDS_TOKEN, TheCaller, TheServices
from hostengine.services.policies import NewPolicy

router = APIRouter(prefix="/v1/groups/{group}/policy", tags=["policy"])


@router.get("")
async def get_policy(services: TheServices, caller: TheCaller, group: int) -> types.Policy:
    """An action's URL is shown only with the token."""
    return await services.policies.get_policy(caller, group)


@router.put("", **NEEDS_TOKEN)
async def set_policy(services: TheServices, caller: TheCaller, group: int, body: NewPolicy) -> types.Policy:
    """Replaces the group's policy, and answers once it is armed."""
    return await services.policies.set_policy(caller, group, body)


@router.delete("", status_code=204, **NEEDS_TOKEN)
async def delete_policy(services: TheServices, caller: TheCaller, group: int) -> None:
    await services.policies.delete_policy(caller, group)


@router.post("/test-messages", **NEEDS_TOKEN)
async def send_test_messages(services: TheServices, caller: TheCaller, group: int) -> list[types.Delivery]:
    """Tries each notify action of the policy once, and answers within 30 s with what became of each."""
    return await services.policies.send_test_messages(caller, group)
