"""Fires each condition once for each episode, and says when that is over."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from hostengine.core.declared import Condition, Episode, Policy
from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.states import Detail, Notice
from hostengine.modules.policy.conditions import RISES, label

INTERVAL_S = 1
QUIET_S = 60  # Errors come in bursts, so an episode of them is over only after this long without one.

Key = tuple[Episode, bool]  # With whether it is a drill, which is kept apart so that it cannot hide a real one.


@dataclass
class Course:
    policy: Policy
    violated_at: float  # Most recently, or when it could last not be told.
    gpu: Gpu | None = None  # None until the GPU of a stored episode has attached.


class Policies(Module):
    def __init__(self, node: Node, act: Callable[[Policy, Notice], None]) -> None:
        self.violations: Counter[tuple[Gpu, str, bool]] = Counter()  # By condition, and whether injected.
        self.open: dict[Key, Course] = {}
        self._node, self._act = node, act
        self._covered: dict[int, list[Gpu]] = {}  # By group.
        self._totals: dict[tuple[Gpu, int], float] = {}
        self._restored = node.definitions.episodes  # So that a restart does not fire them again.

    def follow(self) -> Iterator[LiveWatch]:
        policies = self._node.definitions.policies
        self._covered = {group: self._node.gpus_under(group) for group in policies}
        return map(self.watch_of, policies)

    def watch_of(self, group: int) -> LiveWatch:
        policy = self._node.definitions.policies.get(group)
        fields = {field for condition in (policy.conditions if policy else ()) for field in condition.fields}
        return LiveWatch(tuple(fields), INTERVAL_S, group)

    def hear(self, notice: Notice, now: float) -> None:
        self._restore(now)
        if notice.kind == "gpu_detached":
            self._totals = {key: total for key, total in self._totals.items() if key[0].id != notice.gpu}
            for key in [key for key, course in self.open.items() if course.gpu and course.gpu.id == notice.gpu]:
                self._clear(key, "detached")
        elif notice.kind == "xid":
            code = int(notice.data["xid"] or 0)
            for group, policy, gpu, condition in self._armed():
                if condition.name == "xid" and gpu.id == notice.gpu:
                    key = Episode(group, gpu.uuid or "", condition, code), bool(notice.data["injected"])
                    self._violate(key, policy, gpu, code, f"XID {code}, {notice.data['name']}", now)

    def review(self, now: float) -> None:
        self._restore(now)
        node, totals, armed = self._node, dict[tuple[Gpu, int], float](), {}
        for group, policy, gpu, condition in self._armed():
            armed[episode := Episode(group, gpu.uuid or "", condition)] = policy, gpu
            if condition.name == "xid":
                continue
            real, injected = {f: node.latest(gpu, f, now) for f in condition.fields}, node.injected(gpu, now)
            before = {f: self._totals[gpu, f] for f in real if (gpu, f) in self._totals}
            totals |= {(gpu, field): total for field, total in (before | _numbers(real)).items()}
            self._judge((episode, False), policy, gpu, real, before, now)
            if drill := {field: value for field, value in injected.items() if field in real}:
                self._judge((episode, True), policy, gpu, real | drill, dict.fromkeys(real, 0) | _numbers(real), now)
        self._totals = totals

        for key, course in list(self.open.items()):
            episode, is_drill = key
            if cover := armed.get(replace(episode, xid=None)):
                course.policy, course.gpu = cover
                quiet_s = QUIET_S if episode.condition.name in RISES and not is_drill else 0
                if now - course.violated_at > max(quiet_s, course.policy.clear_after_s):
                    self._clear(key, "cleared")
            elif course.gpu:
                self._clear(key, "removed")
            elif node.supervisor.is_settled or node.definitions.is_latched:
                self._clear(key, "detached")
        if (episodes := tuple(episode for episode, is_drill in self.open if not is_drill)) != node.definitions.episodes:
            node.amend(lambda definitions: replace(definitions, episodes=episodes))

    def _restore(self, now: float) -> None:
        policies = self._node.definitions.policies
        self.open |= {(e, False): Course(policies[e.group], now) for e in self._restored if e.group in policies}
        self._restored = ()

    def _armed(self) -> Iterator[tuple[int, Policy, Gpu, Condition]]:
        for group, gpus in self._covered.items():
            if policy := self._node.definitions.policies.get(group):
                yield from ((group, policy, gpu, condition) for gpu in gpus for condition in policy.conditions)

    def _judge(
        self, key: Key, policy: Policy, gpu: Gpu, values: Mapping[int, Value], before: Mapping[int, float], now: float
    ) -> None:
        condition, numbers = key[0].condition, _numbers(values)
        total, unit = sum(numbers.values()), FIELDS[condition.fields[0]].unit
        rise = sum(max(0, value - before.get(field, value)) for field, value in numbers.items())
        if condition.name in RISES and rise:
            self._violate(key, policy, gpu, total, f"{label(condition)} rose by {rise:.15g}, to {total:.15g}", now)
        elif numbers and condition.above is not None and total > condition.above:
            self._violate(key, policy, gpu, total, f"{_amount(total, unit)} is over {_limit(condition, unit)}", now)
        elif numbers and condition.below is not None and total < condition.below:
            self._violate(key, policy, gpu, total, f"{_amount(total, unit)} is under {_limit(condition, unit)}", now)
        elif key in self.open and any(isinstance(v, str) and v is not Missing.NOT_SUPPORTED for v in values.values()):
            self.open[key].violated_at = now  # Missing data clears nothing.

    def _violate(self, key: Key, policy: Policy, gpu: Gpu, value: float, text: str, now: float) -> None:
        if course := self.open.get(key):
            course.violated_at = now
            return
        self.open[key] = Course(policy, now, gpu)
        self.violations[gpu, label(key[0].condition), key[1]] += 1
        self._tell("policy_violation", f"violates the policy of group {key[0].group}: {text}", key, value=value)

    def _clear(self, key: Key, reason: str) -> None:
        episode = key[0]
        what = f"XID {episode.xid}" if episode.xid is not None else label(episode.condition)
        text = f"no longer violates {what} in the policy of group {episode.group} ({reason})"
        self._tell("policy_cleared", text, key, reason=reason)
        del self.open[key]

    def _tell(self, kind: str, text: str, key: Key, **more: Detail) -> None:
        (episode, is_drill), course = key, self.open[key]
        condition, text = episode.condition, f"{text}{' (injected)' * is_drill}"
        data: dict[str, Detail] = {"group": episode.group, "condition": label(condition), "xid": episode.xid}
        data |= {"above": condition.above, "below": condition.below, "injected": is_drill, **more}
        if course.gpu:
            notice = course.gpu.notice(kind, text, **data)
        else:
            notice = Notice(kind, f"{episode.uuid} {text}", uuid=episode.uuid, data=data)
        self._node.notices.append(notice)
        self._act(course.policy, notice)


def _numbers(values: Mapping[int, Value]) -> dict[int, float]:
    return {field: value for field, value in values.items() if not isinstance(value, str)}


def _amount(value: float, unit: str) -> str:
    return f"{value:.15g} {unit}".strip()


def _limit(condition: Condition, unit: str) -> str:
    return f"the limit of {_amount(condition.above or condition.below or 0, unit)} on {label(condition)}"
