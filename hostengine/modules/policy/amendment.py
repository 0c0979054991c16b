"""Changes the part of a policy that DCGM has too: the named limits, the counters, any XID, and a reset."""

from collections.abc import Sequence

from hostengine.core.definitions import Definitions
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.modules.policy.conditions import ANY_XID, COUNTERS, LIMITS, Condition
from hostengine.modules.policy.requests import set_policy
from hostengine.modules.policy.stored import POLICIES, Action, Policy

RESET = Action("reset", "")


def amend_policy(
    node: Node, group: int, conditions: Sequence[Condition], resets: bool, clear_after_s: float
) -> Definitions:
    """All else stays. Since each action is taken for each condition, what would change its meaning is refused.

    `clear_after_s` is for a group that has no policy yet.
    """
    definitions = node.definitions
    definitions.group(group)  # Refuses one that does not exist.
    old = definitions.rows(POLICIES).get(group, Policy((), (), clear_after_s))
    other_conditions = tuple(each for each in old.conditions if not _is_in_dcgm(each))
    other_actions = tuple(each for each in old.actions if each != RESET)
    changes_conditions = {*other_conditions, *conditions} != set(old.conditions)
    changes_reset = resets != (RESET in old.actions)

    if definitions.without_unreadable(POLICIES, group).unreadable != definitions.unreadable:
        raise _conflict(group, "cannot be read by this release, and would be lost")
    if not changes_conditions and not changes_reset:
        return definitions
    if changes_reset and other_conditions:
        raise _conflict(group, "has conditions that DCGM lacks, and those would gain or lose a reset")
    if changes_conditions and any(not action.only_informs for action in other_actions):
        raise _conflict(group, "runs a program, which would then run for other conditions")
    if Condition(ANY_XID) in conditions and any(each.name == ANY_XID for each in other_conditions):
        raise _conflict(group, "names certain XIDs, and would lose that choice")
    if conditions or other_conditions:
        actions = (*other_actions, RESET) if resets else other_actions
        return set_policy(node, group, Policy((*other_conditions, *conditions), actions, old.clear_after_s))
    if other_actions:
        raise _conflict(group, "has actions that DCGM lacks, and those would go with its last condition")
    return set_policy(node, group, None)


def _is_in_dcgm(condition: Condition) -> bool:
    return condition.name in LIMITS or condition.name in COUNTERS or condition == Condition(ANY_XID)


def _conflict(group: int, why: str) -> Refusal:
    return Refusal(Code.CONFLICT, f"the policy of group {group} {why}: use another group, or `dcgmi_py policy`")
