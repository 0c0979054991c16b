"""Policies: conditions on a group's GPUs, and what is done when one is violated."""

from hostengine.modules.policy.actions import Actions
from hostengine.modules.policy.conditions import label, parse_policy, set_policy, view
from hostengine.modules.policy.episodes import Policies

__all__ = ["Actions", "Policies", "label", "parse_policy", "set_policy", "view"]
