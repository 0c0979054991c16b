"""Fires each condition once for each episode, and says when that is over."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core.description import Description
from hostengine.core.entity import Entity, State, is_path
from hostengine.core.node import Node
from hostengine.core.notices import Detail, Notice
from hostengine.modules.policy.conditions import Condition
from hostengine.modules.policy.monitors import Monitor, PolicyViolation
from hostengine.modules.policy.stored import (
    CLEARED,
    EPISODES,
    POLICIES,
    VIOLATION,
    Action,
    Episode,
    Policy,
    StoredEpisode,
    load_list,
    store_list,
)
from hostengine.modules.policy.subjects import THE_NODE, describe, find_attached, find_known, is_declared

QUIET_S = 60  # Errors come in bursts, so an episode of them is over only after this long without one.
DISCOVERY_S = 60  # How long a new engine gives a collector to find the entity of a stored episode.

Monitors = Mapping[tuple[str, Condition], Monitor]  # Of one policy, by subject and condition.


class ActionRequest(NamedTuple):
    """These actions are to be given an event."""

    episode: Episode
    actions: tuple[Action, ...]
    is_added: bool = False  # They have joined the policy since the episode began, so the journal has no new event.
    violation: PolicyViolation | None = None  # None for an end.


@dataclass
class OpenEpisode:
    violated_at: float  # The latest time at which the condition was violated, or could not be checked.
    description: Description | None = None  # As last seen. None until a new engine has found the entity.
    triggered: tuple[Action, ...] = ()  # As in StoredEpisode, as are the next three.
    notified: tuple[Action, ...] = ()
    binding_id: str | None = None
    is_failure: bool = False
    is_restored: bool = False  # This engine has not seen it violated.
    latest: tuple[float, PolicyViolation] | None = None  # With the time at which it was seen.

    def was_rebound(self, monitor: Monitor) -> bool:
        return self.binding_id not in (None, monitor.binding_id)


def mark_if_drill(message: str, episode: Episode) -> str:
    """For people. Programs read `injected` in the event's data."""
    return f"{message} (injected)" if episode.is_drill else message


class Episodes:
    def __init__(self, node: Node, request_actions: Callable[[ActionRequest, Notice], None]) -> None:
        self.open: dict[Episode, OpenEpisode] = {}
        self.counts: Counter[tuple[str, str, bool]] = Counter()  # By entity's name, condition's label, and drill.
        self._node = node
        self._request_actions = request_actions
        self._restored_at: float | None = None

    def restore_once(self, now: float) -> None:
        """So that a restart neither fires an episode again nor loses its end."""
        if self._restored_at is not None:
            return
        policies = self._node.definitions.rows(POLICIES)
        for stored in load_list(self._node, EPISODES):
            if stored.triggered is None:
                policy = policies.get(stored.episode.group)
                actions = policy.actions if policy else ()
                self.open[stored.episode] = OpenEpisode(now, None, actions, actions)
            else:
                self.open[stored.episode] = OpenEpisode(
                    now, None, stored.triggered, stored.notified, stored.binding_id, stored.is_failure, is_restored=True
                )
        self._restored_at = now

    def store(self) -> None:
        rows = (
            StoredEpisode(episode, state.triggered, state.notified, state.binding_id, state.is_failure)
            for episode, state in self.open.items()
        )
        store_list(self._node, EPISODES, rows)

    def violate(
        self, episode: Episode, policy: Policy, monitor: Monitor, violation: PolicyViolation, now: float
    ) -> None:
        if episode in self.open and self.open[episode].was_rebound(monitor):
            self._end(episode, "detached")
        description = describe(self._node, monitor.entity)
        state = self.open.get(episode) or OpenEpisode(now)
        is_new = episode not in self.open or (violation.is_failure and not state.is_failure)
        if is_new:  # A warning that has become a failure is news to every action.
            state.triggered = ()
            state.is_failure = violation.is_failure
        state.is_restored = False
        state.latest = (now, violation)
        state.violated_at = now
        state.description = description
        state.binding_id = monitor.binding_id
        # An action that is added during an episode is taken too, if the violation goes on.
        untriggered = tuple(action for action in policy.actions if action not in state.triggered)
        if not is_new and not untriggered:
            return

        text = f"violates the policy of group {episode.group}: {violation.text}"
        notice = _notice(VIOLATION, text, episode, description, value=violation.value, **violation.details)
        if is_new:
            self.open[episode] = state
            self.counts[description.name, episode.condition.label, episode.is_drill] += 1
            self._node.notices.append(notice)
        self._request_actions(ActionRequest(episode, untriggered, is_added=not is_new, violation=violation), notice)
        state.triggered = policy.actions
        state.notified = tuple(dict.fromkeys(state.notified + untriggered))

    def end_those_over(self, group: int, policy: Policy, monitors: Monitors, now: float) -> None:
        for episode in self._of_group(group):
            reason = self._why_over(episode, policy, monitors, now)
            if reason:
                self._end(episode, reason)

    def end_with_reset(self, gpu: Entity) -> None:
        """What happens after a reset is news, as it is after a rebind."""
        for episode, state in list(self.open.items()):
            if episode.condition.is_event and state.description and state.description.entity == gpu:
                self._end(episode, "cleared")

    def hold(self, group: int, now: float) -> None:
        """The group's policy could not be evaluated, which clears nothing."""
        for episode in self._of_group(group):
            self.open[episode].violated_at = now

    def end_those_without_policy(self) -> None:
        policies = self._node.definitions.rows(POLICIES)
        for episode in list(self.open):
            if episode.group not in policies:
                self._end(episode, "removed")

    def _of_group(self, group: int) -> list[Episode]:
        return [episode for episode in self.open if episode.group == group]

    def _why_over(self, episode: Episode, policy: Policy, monitors: Monitors, now: float) -> str | None:
        monitor = monitors.get((episode.subject, episode.condition))
        if not monitor:
            return self._why_unmonitored(episode, now)
        state = self.open[episode]
        if state.was_rebound(monitor):
            return "detached"
        state.description = describe(self._node, monitor.entity)
        state.triggered = tuple(action for action in state.triggered if action in policy.actions)
        if state.description.state is not State.OK or (monitor.is_unknown(episode) and not episode.is_drill):
            state.violated_at = now  # Missing data clears nothing.
        if monitor.entity == THE_NODE and state.is_restored and self._is_discovering(now):
            state.violated_at = now  # The incident may rest on a collector that has not reported yet.
        wait_s = policy.clear_after_s
        if episode.condition.is_event and not episode.is_drill:
            wait_s = max(wait_s, QUIET_S)
        return "cleared" if now - state.violated_at > wait_s else None

    def _why_unmonitored(self, episode: Episode, now: float) -> str | None:
        """None while a new engine has yet to find the entity, or the MIG instance by which a GPU is in its group."""
        node = self._node
        state = self.open[episode]
        state.violated_at = now
        attached = find_attached(node, episode.subject)
        if attached:
            state.description = attached
            is_uncovered = episode.rule is not None and is_path(episode.subject)  # No GPU of the group needs it now.
            if is_uncovered and not (state.is_restored and self._is_discovering(now)):
                return "removed"
            return None if is_declared(node.definitions, episode) else "removed"
        if not is_declared(node.definitions, episode, counting_detached=True):
            return "removed"
        if state.description:
            return "removed" if self._has_other_subject(state.description) else "detached"
        return "detached" if self._is_gone(episode.subject, now) else None

    def _has_other_subject(self, last_seen: Description) -> bool:
        """As a card has that was known by its bus id, and has been opened since."""
        current = self._node.describe(last_seen.entity)
        return current.is_attached and current.name == last_seen.name

    def _is_gone(self, subject: str, now: float) -> bool:
        """For one that this engine has not seen attached."""
        node = self._node
        if find_known(node, subject):
            return True
        if is_path(subject):
            return not self._is_discovering(now)
        return node.definitions.is_driver_detached or (node.supervisor.is_settled and subject not in node.bound_uuids)

    def _is_discovering(self, now: float) -> bool:
        return now - (self._restored_at or now) <= DISCOVERY_S

    def _end(self, episode: Episode, reason: str) -> None:
        state = self.open[episode]
        what = episode.condition.label if episode.xid is None else f"XID {episode.xid}"
        if episode.rule:
            what += f" with {episode.rule}"
        text = f"no longer violates {what} in the policy of group {episode.group} ({reason})"
        description = find_known(self._node, episode.subject) or state.description
        notice = _notice(CLEARED, text, episode, description, reason=reason)
        del self.open[episode]
        self._node.notices.append(notice)
        self._request_actions(ActionRequest(episode, state.notified), notice)


def _notice(kind: str, text: str, episode: Episode, description: Description | None, **more: Detail) -> Notice:
    text = mark_if_drill(text, episode)
    data: dict[str, Detail] = {
        "group": episode.group,
        "condition": episode.condition.label,
        "xid": episode.xid,
        "above": episode.condition.above,
        "below": episode.condition.below,
        "injected": episode.is_drill,
        **more,
    }
    if episode.rule:
        data["rule"] = episode.rule
    if description:
        return description.notice(kind, text, **data)
    message = f"{episode.subject} {text}"
    if is_path(episode.subject):
        return Notice(kind, message, data=data | {"entity": episode.subject})
    return Notice(kind, message, uuid=episode.subject, data=data)
