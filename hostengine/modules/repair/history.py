"""The stored repairs, which are there with or without a scheduler."""

from dataclasses import replace

from hostengine.core.definitions import Definitions
from hostengine.core.node import Node
from hostengine.modules.repair.stored import OWNER, REPAIRS, Repair
from hostengine.workflows.drains import DRAINS
from hostengine.workflows.stored import Progress, Workflow


def holds_node(definitions: Definitions) -> bool:
    return OWNER in definitions.rows(DRAINS)


def current(definitions: Definitions) -> Workflow[Repair] | None:
    """The real repair that is open, or that has ended and still keeps the node or a card out."""
    for workflow in reversed(list(definitions.rows(REPAIRS).values())):
        if not workflow.data.is_dry_run:
            return workflow if workflow.is_open or workflow.data.cards or holds_node(definitions) else None
    return None


def abandon(node: Node, now: float) -> None:
    """For an engine that has no scheduler, and so can neither go on with a repair nor undo it."""
    reason = "the engine now runs without --scheduler"
    ended = {
        each.id: replace(each.with_end(Progress.CANCELLED, reason, now), data=replace(each.data, hindrance=None))
        for each in node.definitions.rows(REPAIRS).values()
        if each.is_open
    }
    if ended:
        node.amend(lambda stored: stored.with_rows(REPAIRS, {**stored.rows(REPAIRS), **ended}))
