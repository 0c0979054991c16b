"""Policies."""

import time
from collections.abc import Collection, Sequence

from dcgmi_py import types
from hostengine.core.definitions import ALL_GPUS
from hostengine.modules import policy
from hostengine.modules.health.ignored import parse_any_rule
from hostengine.modules.policy.amendment import RESET
from hostengine.modules.policy.stored import Policy
from hostengine.services.callers import Caller
from hostengine.services.inputs import Input
from hostengine.services.rights import is_allowed
from hostengine.services.service import Service
from hostengine.services.streams import Stream
from hostengine.services.violations import ViolationStream

CLEAR_AFTER_S = 5


class NewPolicy(Input):
    conditions: types.Conditions
    actions: list[types.Action] = []  # noqa: RUF012  # pydantic copies defaults.
    clear_after_s: float = CLEAR_AFTER_S


def parse_policy(conditions: types.Conditions, actions: Sequence[types.Action], clear_after_s: float) -> Policy:
    """Only health knows which rules there are."""
    incidents = [each.copy() for each in conditions.get("incidents", ())]
    for each in incidents:
        if "rule" in each:
            each["rule"] = parse_any_rule(each["rule"])
    return policy.parse_policy(conditions | {"incidents": incidents}, actions, clear_after_s)


class PolicyService(Service):
    async def get_policy(self, caller: Caller, group: int) -> types.Policy:
        return policy.view(self._node, group, time.monotonic(), is_allowed(caller, "see_secrets"))

    async def set_policy(self, caller: Caller, group: int, new: NewPolicy) -> types.Policy:
        """Returns once it is armed."""
        parsed = parse_policy(new.conditions, new.actions, new.clear_after_s)
        await self._modules.actions.validate(parsed)
        await self._engine.change(lambda node: policy.set_policy(node, group, parsed))
        await self._engine.reviewed(self._modules.policies.watch_of(group), self._modules.policies)
        return await self.get_policy(caller, group)

    async def amend_policy(self, caller: Caller, group: int, conditions: types.Conditions, resets: bool) -> None:
        """Replaces only the conditions and the action that DCGM has too. Returns once it is armed."""
        parsed = parse_policy(conditions, [], CLEAR_AFTER_S).conditions if conditions else ()
        if resets:
            await self._modules.actions.validate(Policy(parsed, (RESET,), CLEAR_AFTER_S))
        await self._engine.change(lambda node: policy.amend_policy(node, group, parsed, resets, CLEAR_AFTER_S))
        await self._engine.reviewed(self._modules.policies.watch_of(group), self._modules.policies)

    async def stream_violations(self, caller: Caller, group: int, conditions: Collection[str]) -> ViolationStream:
        """Of any policy, on the GPUs that the group has now. It shows nothing that the journal does not."""
        self._node.definitions.group(group)  # Refuses one that does not exist.
        gpus = None if group == ALL_GPUS else self._node.devices(group)
        stream = caller.connection.hold(Stream(self._engine, self._budgets.quotas, caller.share))
        return ViolationStream(self._engine, stream, self._modules.policies.episodes, gpus, conditions)

    async def delete_policy(self, caller: Caller, group: int) -> None:
        await self._engine.change(lambda node: policy.set_policy(node, group, None))

    async def send_test_messages(self, caller: Caller, group: int) -> list[types.Delivery]:
        return await self._modules.actions.send_test_messages(group)
