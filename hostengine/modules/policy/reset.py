"""The action that resets a GPU, once nothing holds it."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity, is_path
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.modules.policy.failure import ActionFailed, NotReady, PermanentFailure
from hostengine.modules.policy.stored import LAST_RESETS, Timestamp
from hostengine.modules.policy.subjects import find_attached

PAUSE_HOURS = 6  # Between two resets of one GPU. A fault that returns sooner needs a person.
DEADLINE_S = 120


class Resetter(NamedTuple):
    obstacle: Callable[[], str | None]  # Why no reset can ever work. It may block.
    reset: Callable[[Entity, float], Awaitable[None]]  # With a deadline in seconds.
    slots_in_reset: Callable[[], list[str]]


def remember(node: Node, bus_id: str, now: Timestamp) -> None:
    """A reset of this card, by anyone, is under way or has just ended."""
    path = Entity(GPU, bus_id).path
    last = node.definitions.rows(LAST_RESETS).get(path)
    if not last or now.seconds_since(last) > DEADLINE_S:  # So that one reset is stored once.
        node.amend(lambda definitions: definitions.with_row(LAST_RESETS, path, now))


def find_target(node: Node, subject: str) -> Entity:
    if is_path(subject):
        raise PermanentFailure("only a GPU can be reset")
    attached = find_attached(node, subject)
    if attached:
        return attached.entity
    if node.supervisor.is_settled or node.definitions.is_driver_detached:
        raise PermanentFailure("the GPU was detached meanwhile")
    raise NotReady("the GPU is not attached yet")


async def run(node: Node, resetter: Resetter, entity: Entity, now: Timestamp) -> str:
    """One try."""
    last = node.definitions.rows(LAST_RESETS).get(entity.path)
    if last and now.seconds_since(last) < PAUSE_HOURS * 3600:
        raise PermanentFailure(f"this GPU was reset less than {PAUSE_HOURS} hours ago")
    try:
        await resetter.reset(entity, DEADLINE_S)
    except Refusal as refusal:
        if refusal.code is Code.IN_USE:  # The refusal names users and their programs, and anyone can read the journal.
            raise NotReady("the GPU is not idle: see `dcgmi_py holders`") from None
        if refusal.code in (Code.OPERATION_FAILED, Code.NOT_SUPPORTED):
            raise PermanentFailure(str(refusal)) from None
        raise ActionFailed(str(refusal)) from None
    return "the GPU is reset"
