"""What policies store, so that the next engine goes on where this one ended."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from hostengine.core.documents import Table
from hostengine.core.node import Node
from hostengine.core.notices import Detail
from hostengine.core.tenant import Tenant
from hostengine.modules.policy.conditions import THRESHOLD, Condition

VIOLATION = "policy_violation"  # The kinds of event that actions are given.
CLEARED = "policy_cleared"

ActionType = Literal["webhook", "notify", "program", "reset"]
V = TypeVar("V")


@dataclass(frozen=True)
class Action:
    type: ActionType
    target: str  # A URL, or a program's name.
    rehearse: bool = False  # A program that also runs for a drill.

    @property
    def only_informs(self) -> bool:
        """Such an action is also given each drill, and the end of each violation."""
        return self.type in ("webhook", "notify")


@dataclass(frozen=True)
class Message:
    """For people, in plain text."""

    title: str
    lines: tuple[str, ...]
    tone: str  # One of Apprise's types, which gives the colour.


@dataclass(frozen=True)
class Policy:
    conditions: tuple[Condition, ...]
    actions: tuple[Action, ...]
    clear_after_s: float


@dataclass(frozen=True)
class Episode:
    """One condition of one group's policy on one entity, from its violation to its end."""

    group: int
    subject: str  # The entity: see `subjects.py`.
    condition: Condition
    xid: int | None = None
    is_drill: bool = False  # A drill has its own episode, so that it cannot hide a real one.
    rule: str | None = None  # Each incident has its own too.


@dataclass(frozen=True)
class StoredEpisode:
    episode: Episode
    # The policy's actions that were given the violation. None, from release 0.1.0, stands for all of them.
    triggered: tuple[Action, ...] | None = None
    # Those, and any that have left the policy since. They are given the end.
    notified: tuple[Action, ...] = ()
    binding_id: str | None = None  # A rebind or a reboot ends the episode, also if no engine saw it.
    is_failure: bool = False  # Its incident has fired as one.


@dataclass(frozen=True)
class Timestamp:
    """A time on both clocks. The monotonic one cannot be set, but counts only within one boot."""

    boot: str
    monotonic: float
    unix: float

    def seconds_since(self, earlier: "Timestamp") -> float:
        if earlier.boot == self.boot:
            return max(0, self.monotonic - earlier.monotonic)
        return max(0, self.unix - earlier.unix)


@dataclass(frozen=True)
class RetryAfter:
    """A receiver has asked for no further tries for so long."""

    asked: Timestamp
    seconds: float


@dataclass(frozen=True)
class PendingAction:
    """An action that has not yet succeeded for one event."""

    action: Action
    episode: Episode
    binding_id: str | None  # Of the entity, at the event.
    since: Timestamp
    # The event.
    seq: int
    kind: str
    message: str
    gpu: int | None
    uuid: str | None
    data: Mapping[str, Detail]
    tenants: tuple[Tenant, ...] = ()  # Who was on the GPU at a violation.
    for_people: Message | None = None  # A notify action's. It tells of the time of the event, however late it is sent.
    # What came of the tries so far.
    has_failed: bool = False
    retry_after: RetryAfter | None = None

    @property
    def is_violation(self) -> bool:
        return self.kind == VIOLATION


def _check_policy(group: int, policy: Policy) -> None:
    for condition in policy.conditions:
        condition.check()


def _check_episode(index: int, row: StoredEpisode | PendingAction) -> None:
    row.episode.condition.check()


def _upgrade_condition(old: Any) -> Any:
    """Release 0.1.0 stored the field ids of every condition."""
    field = old["fields"][0] if old["name"] == THRESHOLD else None
    return {"name": old["name"], "above": old["above"], "below": old["below"], "field": field}


def _upgrade_policy(group: Any, old: Any) -> tuple[Any, Any]:
    return group, old | {"conditions": [_upgrade_condition(condition) for condition in old["conditions"]]}


def _upgrade_episode(index: Any, old: Any) -> tuple[Any, Any]:
    condition = _upgrade_condition(old["condition"])
    return index, {
        "episode": {"group": old["group"], "subject": old["uuid"], "condition": condition, "xid": old["xid"]}
    }


POLICIES = Table[int, Policy](
    "policy", check=_check_policy, group_of=lambda group, _: group, upgrades=[_upgrade_policy], format_1_key="policies"
)
# The next two are lists, by index. They outlast their group, since the end of an episode is still to be delivered.
EPISODES = Table[int, StoredEpisode](
    "policy_episode", check=_check_episode, upgrades=[_upgrade_episode], format_1_key="episodes"
)
PENDING_ACTIONS = Table[int, PendingAction]("policy_pending_action", check=_check_episode)
LAST_RESETS = Table[str, Timestamp]("policy_last_reset")  # By the entity's path.
# The uncorrected ECC errors that policies have seen, by binding id.
ECC_TOTALS = Table[str, float]("policy_ecc_total", format_1_key="ecc_errors_seen")

TABLES = (POLICIES, EPISODES, PENDING_ACTIONS, LAST_RESETS, ECC_TOTALS)


def load_list(node: Node, table: Table[int, V]) -> list[V]:
    rows = node.definitions.rows(table)
    return [rows[index] for index in sorted(rows)]


def store_list(node: Node, table: Table[int, V], items: Iterable[V]) -> None:
    rows = dict(enumerate(items))
    if rows != node.definitions.rows(table):
        node.amend(lambda definitions: definitions.with_rows(table, rows))
