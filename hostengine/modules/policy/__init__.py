"""Policies: conditions on a group's entities, and what is done when one is violated."""

from hostengine.modules.policy.actions import Actions, require_well_formed_actions
from hostengine.modules.policy.amendment import amend_policy
from hostengine.modules.policy.destinations import is_example
from hostengine.modules.policy.evaluation import Policies
from hostengine.modules.policy.requests import parse_policy, set_policy, view
from hostengine.modules.policy.reset import Resetter
from hostengine.modules.policy.stored import POLICIES, TABLES

__all__ = [
    "POLICIES",
    "TABLES",
    "Actions",
    "Policies",
    "Resetter",
    "amend_policy",
    "is_example",
    "parse_policy",
    "require_well_formed_actions",
    "set_policy",
    "view",
]
