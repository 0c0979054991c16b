"""The actions that have not succeeded yet: which is due, and when one is given up. It has no I/O and no clock."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from hostengine.core.entity import State
from hostengine.core.node import Node
from hostengine.modules.policy.failure import ActionFailed, NotReady
from hostengine.modules.policy.monitors import LimitMonitor
from hostengine.modules.policy.stored import (
    EPISODES,
    PENDING_ACTIONS,
    POLICIES,
    Action,
    ActionType,
    Episode,
    PendingAction,
    RetryAfter,
    Timestamp,
    load_list,
    store_list,
)
from hostengine.modules.policy.subjects import find_attached, is_declared

BACK_OFF_S = (1, 2, 4, 8, 16, 30)
WAITING_RETRY_S = 2
WAITING_S = 600  # For a GPU's jobs to end, which after a fatal fault they soon do. Any longer counts as failing.
KEPT_S = 24 * 3600  # For an event that is over as soon as it happens, such as an XID.
DRILL_KEPT_S = 300
FIRST_READING_S = 15  # How long a new engine waits to see whether a stored violation is still so.

LEFT_THE_POLICY = "it is no longer in the policy"


class ActionOutcome(StrEnum):
    SUCCEEDED = auto()
    FAILED = auto()
    WAITS = auto()
    DROPPED = auto()
    SKIPPED = auto()


@dataclass(eq=False)
class QueuedAction:
    """A pending action, with what only this engine knows of it."""

    pending: PendingAction
    due: float
    is_restored: bool = False
    tries: int = 0
    failures: int = 0
    has_raised: bool = False  # Its latest try ended in a fault of the engine.

    @property
    def was_tried(self) -> bool:
        """An earlier engine may have tried one that is restored."""
        return self.tries > 0 or self.is_restored

    @property
    def order_key(self) -> tuple[Action, Episode]:
        """Events that share it are delivered in order."""
        return self.pending.action, self.pending.episode

    @property
    def receiver(self) -> tuple[str, str]:
        """Each has one try at a time, and waits for no other."""
        return self.pending.action.type, self.pending.action.target


class ActionQueue:
    def __init__(self, node: Node, now: Timestamp) -> None:
        self._node = node
        self._started = now
        self._items = [QueuedAction(each, now.monotonic, is_restored=True) for each in load_list(node, PENDING_ACTIONS)]
        self._running: set[QueuedAction] = set()
        self._retry_after = {
            item.receiver: item.pending.retry_after for item in self._items if item.pending.retry_after
        }

    @property
    def is_empty(self) -> bool:
        return not self._items

    @property
    def failing(self) -> Counter[str]:
        pending = (item.pending for item in self._items)
        return Counter(each.action.type for each in pending if each.has_failed and not each.episode.is_drill)

    @property
    def types_that_raise(self) -> set[ActionType]:
        return {item.pending.action.type for item in self._items if item.has_raised}

    def add(self, new: Iterable[PendingAction]) -> None:
        self._items += [QueuedAction(pending, pending.since.monotonic) for pending in new]
        self._store()

    def drop_outdated(self, now: Timestamp) -> list[tuple[PendingAction, str]]:
        """Returns those that are given up, each with the reason."""
        open_episodes = {stored.episode for stored in self._node.definitions.rows(EPISODES).values()}
        newest_violation = {item.order_key: item.pending.seq for item in self._items if item.pending.is_violation}
        reasons = {}
        for item in self._items:
            if item in self._running:
                continue
            if item.pending.seq < newest_violation.get(item.order_key, 0):
                reasons[item] = "a newer violation takes its place"
            elif reason := self._why_outdated(item, open_episodes, now):
                reasons[item] = reason
        if reasons:
            self._items = [item for item in self._items if item not in reasons]
            self._store()
        return [(item.pending, reason) for item, reason in reasons.items()]

    def start_due(self, now: Timestamp) -> list[QueuedAction]:
        """Each one that is returned counts as running, until `finish` or `postpone`."""
        self._retry_after = {
            receiver: request
            for receiver, request in self._retry_after.items()
            if now.seconds_since(request.asked) < request.seconds
        }
        busy = {item.receiver for item in self._running} | self._retry_after.keys()
        started = []
        # First tries go first, so that one GPU's failures keep no other GPU's event waiting.
        for item in sorted(self._next_in_order(), key=lambda item: (item.tries > 0, item.due)):
            if item.receiver not in busy and item.due <= now.monotonic and not self._awaits_reading(item, now):
                busy.add(item.receiver)
                started.append(item)
        for item in started:
            item.tries += 1
            self._running.add(item)
        return started

    def finish(self, item: QueuedAction) -> None:
        self._running.remove(item)
        self._items.remove(item)
        self._store()

    def postpone(self, item: QueuedAction, failure: ActionFailed, now: Timestamp) -> ActionOutcome:
        self._running.remove(item)
        if isinstance(failure, NotReady) and now.seconds_since(item.pending.since) < WAITING_S:
            item.due = now.monotonic + WAITING_RETRY_S
            return ActionOutcome.WAITS
        item.due = now.monotonic + BACK_OFF_S[min(item.failures, len(BACK_OFF_S) - 1)]
        item.failures += 1
        item.pending = replace(item.pending, has_failed=True)
        if failure.retry_after_s:
            self._retry_after[item.receiver] = RetryAfter(now, failure.retry_after_s)
        self._store()
        return ActionOutcome.FAILED

    def _next_in_order(self) -> Iterator[QueuedAction]:
        seen = set()
        for item in self._items:
            if item.order_key not in seen:
                seen.add(item.order_key)
                yield item

    def _why_outdated(self, item: QueuedAction, open_episodes: Container[Episode], now: Timestamp) -> str | None:
        pending = item.pending
        episode = pending.episode
        definitions = self._node.definitions
        policy = definitions.rows(POLICIES).get(episode.group)
        is_in_policy = policy is not None and pending.action in policy.actions

        if not pending.is_violation:
            if not is_in_policy and (item.tries or pending.has_failed):  # It has had its one try at the end.
                return LEFT_THE_POLICY
            return _why_too_old(item, now)

        if not is_in_policy or not is_declared(definitions, episode, counting_detached=True):
            return LEFT_THE_POLICY
        is_open = episode in open_episodes
        if not episode.condition.is_event or episode.is_drill:
            return "the violation is over" if item.was_tried and not is_open else None
        # The harm that an XID or an error stands for outlasts its episode.
        if not pending.action.only_informs and (reason := self._why_repaired(pending)):
            return reason
        return None if is_open else _why_too_old(item, now)

    def _why_repaired(self, pending: PendingAction) -> str | None:
        attached = find_attached(self._node, pending.episode.subject)
        if attached and attached.state is State.OK and attached.binding_id != pending.binding_id:
            return "the GPU has been reset since"
        if pending.uuid and pending.uuid not in self._node.definitions.slots.values():
            return "the GPU has been replaced"
        return None

    def _awaits_reading(self, item: QueuedAction, now: Timestamp) -> bool:
        """The GPU may have cooled down, or been repaired, while no engine ran."""
        episode = item.pending.episode
        if not item.is_restored or not item.pending.is_violation:
            return False
        may_wait = now.seconds_since(self._started) < FIRST_READING_S
        attached = find_attached(self._node, episode.subject)
        if not attached or not episode.condition.is_on_fields:
            return may_wait
        if episode.condition.is_event:
            return False
        monitor = LimitMonitor(self._node, attached.entity, episode.condition)
        is_violated = any(not violation.is_drill for violation in monitor.violations(now.monotonic))
        return not is_violated if monitor.has_value else may_wait

    def _store(self) -> None:
        for item in self._items:
            retry_after = self._retry_after.get(item.receiver)
            if retry_after is not item.pending.retry_after:
                item.pending = replace(item.pending, retry_after=retry_after)
        store_list(self._node, PENDING_ACTIONS, (item.pending for item in self._items))


def _why_too_old(item: QueuedAction, now: Timestamp) -> str | None:
    kept_s = DRILL_KEPT_S if item.pending.episode.is_drill else KEPT_S
    if item.was_tried and now.seconds_since(item.pending.since) > kept_s:
        return f"it has not succeeded in {kept_s} s"
    return None
