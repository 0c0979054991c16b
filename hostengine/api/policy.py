"""Routes for policies."""

from dcgmi_py import types
from hostengine.api.routing import Router
from hostengine.services import Caller, Services
from hostengine.services.policies import NewPolicy

router = Router("/v1/groups/{group}/policy", tag="policy")


@router.get("")
async def get_policy(services: Services, caller: Caller, group: int) -> types.Policy:
    """An action's URL is shown only with the token."""
    return await services.policies.get_policy(caller, group)


@router.put("", needs_token=True)
async def set_policy(services: Services, caller: Caller, group: int, body: NewPolicy) -> types.Policy:
    """Replaces the group's policy, and answers once it is armed."""
    return await services.policies.set_policy(caller, group, body)


@router.delete("", status_code=204, needs_token=True)
async def delete_policy(services: Services, caller: Caller, group: int) -> None:
    await services.policies.delete_policy(caller, group)


@router.post("/test-messages", needs_token=True)
async def send_test_messages(services: Services, caller: Caller, group: int) -> list[types.Delivery]:
    """Tries each notify action of the policy once, and answers within 30 s with what became of each."""
    return await services.policies.send_test_messages(caller, group)
