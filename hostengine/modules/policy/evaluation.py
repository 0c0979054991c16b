"""Evaluates each policy on its group's entities. Each is a part that fails alone."""

from collections.abc import Callable, Iterator

from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.xids import Raised
from hostengine.modules.policy import monitors
from hostengine.modules.policy.conditions import DOUBLE_BIT_ECC, REPAIR, Condition
from hostengine.modules.policy.episodes import ActionRequest, Episodes, Monitors
from hostengine.modules.policy.incidents import IncidentMonitor, IncidentSource
from hostengine.modules.policy.monitors import CounterMonitor, Monitor, XidMonitor
from hostengine.modules.policy.repairs import CurrentRepair, RepairMonitor
from hostengine.modules.policy.stored import ECC_TOTALS, POLICIES, Episode, Policy
from hostengine.modules.policy.subjects import THE_NODE, describe, subject_of
from hostengine.rules.gpu import DOUBLE_BIT

INTERVAL_S = 1


class Policies(Module):
    def __init__(
        self,
        node: Node,
        request_actions: Callable[[ActionRequest, Notice], None],
        health: IncidentSource,
        current_repair: CurrentRepair = lambda: None,
    ) -> None:
        self.episodes = Episodes(node, request_actions)
        self.monitored: dict[str, Description] = {}  # Each entity that has had a policy, by name, as last seen.
        self._node = node
        self._health = health
        self._current_repair = current_repair
        self._watches_health = False
        self._monitors: dict[int, Monitors] = {}  # By group.
        # From the last engine, so that an error while none ran still fires. They are kept until the GPUs have attached.
        self._earlier_ecc_totals = node.definitions.rows(ECC_TOTALS)
        self._update_health_watch()

    def required_watches(self) -> list[LiveWatch]:
        node = self._node
        policies = node.definitions.rows(POLICIES)
        self._update_health_watch()
        for group in self._monitors.keys() - policies.keys():
            del self._monitors[group]
            node.parts.forget(_part(group))
        watches = []
        for group, policy in policies.items():
            with node.parts.running(_part(group)) as attempt:
                watches.append(self.watch_of(group))
                self._monitors[group] = self._monitors_for(group, policy)
            if attempt.has_failed:
                self._monitors[group] = {}
                node.refresh()  # To be asked again.
        return watches

    def watch_of(self, group: int) -> LiveWatch:
        policy = self._node.definitions.rows(POLICIES).get(group)
        conditions = policy.conditions if policy else ()
        fields = {field for condition in conditions for field in condition.fields}
        return LiveWatch(tuple(fields), INTERVAL_S, group)

    def on_xid(self, raised: Raised, now: float) -> None:
        """The node evaluates straight after an XID."""
        sighting = raised.sighting
        for monitor in self._xid_monitors(raised):
            monitor.add(sighting.code, sighting.meaning, is_drill=sighting.source == "injected")

    def on_xid_details(self, raised: Raised) -> None:
        """The kernel's line can put an XID into another class than its number alone does."""
        for monitor in self._xid_monitors(raised):
            if monitor.condition.xid_classes:
                monitor.add(raised.sighting.code, raised.sighting.meaning, is_drill=False)

    def on_reset(self, gpu: Entity) -> None:
        self.episodes.end_with_reset(gpu)

    def evaluate(self, now: float) -> None:
        self.episodes.restore_once(now)
        for group, policy in self._node.definitions.rows(POLICIES).items():
            with self._node.parts.running(_part(group)) as attempt:
                self._evaluate_policy(group, policy, now)
            if attempt.has_failed:
                self.episodes.hold(group, now)
        self.episodes.end_those_without_policy()
        self.episodes.store()
        self._store_ecc_totals()

    def _evaluate_policy(self, group: int, policy: Policy, now: float) -> None:
        of_policy = self._monitors.get(group, {})
        for (subject, condition), monitor in of_policy.items():
            for violation in monitor.violations(now):
                episode = Episode(group, subject, condition, violation.xid, violation.is_drill, violation.rule)
                self.episodes.violate(episode, policy, monitor, violation, now)
            monitor.mark_reported()
        self.episodes.end_those_over(group, policy, of_policy, now)

    def _monitors_for(self, group: int, policy: Policy) -> Monitors:
        """One that the group has already is kept, with the totals that it counts from."""
        node = self._node
        old = self._monitors.get(group, {})
        new = {}
        for entity, condition in self._pairs(group, policy):
            description = describe(node, entity)
            self.monitored[description.name] = description
            subject = subject_of(node, entity)
            monitor = old.get((subject, condition))
            if not monitor or monitor.binding_id != description.binding_id:
                monitor = self._create_monitor(group, entity, condition)
            new[subject, condition] = monitor
            # Health covers so many other entities that each gets its series only once it has fired.
            if not condition.is_on_incidents or entity.kind in (GPU, THE_NODE.kind):
                self.episodes.counts.setdefault((description.name, condition.label, False), 0)
        return new

    def _pairs(self, group: int, policy: Policy) -> Iterator[tuple[Entity, Condition]]:
        for entity in self._node.devices(group):
            yield from ((entity, condition) for condition in policy.conditions if condition.applies_to(entity))
        for condition in policy.conditions:
            if condition.is_on_incidents:
                yield from ((entity, condition) for entity in (THE_NODE, *self._health.covered_by(group)))
            elif condition.name == REPAIR:
                yield THE_NODE, condition

    def _create_monitor(self, group: int, entity: Entity, condition: Condition) -> Monitor:
        if condition.is_on_incidents:
            return IncidentMonitor(self._node, entity, condition, group, self._health)
        if condition.name == REPAIR:
            return RepairMonitor(self._node, condition, self._current_repair)
        monitor = monitors.create(self._node, entity, condition)
        self._resume_ecc_total(monitor)
        return monitor

    def _update_health_watch(self) -> None:
        """A condition on incidents could never fire while nothing raises them."""
        policies = self._node.definitions.rows(POLICIES).values()
        is_wanted = any(condition.is_on_incidents for policy in policies for condition in policy.conditions)
        if is_wanted != self._watches_health:
            self._watches_health = is_wanted
            self._health.watch_all("a policy", is_wanted)
            self._node.refresh()  # Health has been asked for its watches already.

    def _xid_monitors(self, raised: Raised) -> Iterator[XidMonitor]:
        for monitor in self._all_monitors():
            if isinstance(monitor, XidMonitor) and raised.gpu and monitor.entity == raised.gpu.entity:
                yield monitor

    def _all_monitors(self) -> Iterator[Monitor]:
        for of_policy in self._monitors.values():
            yield from of_policy.values()

    def _resume_ecc_total(self, monitor: Monitor) -> None:
        total = self._earlier_ecc_totals.get(monitor.binding_id)
        if total is not None and isinstance(monitor, CounterMonitor) and monitor.condition.name == DOUBLE_BIT_ECC:
            monitor.reported_totals = {DOUBLE_BIT: total}

    def _store_ecc_totals(self) -> None:
        node = self._node
        if node.supervisor.is_settled or node.definitions.is_driver_detached:
            self._earlier_ecc_totals = {}
        totals = dict(self._earlier_ecc_totals)
        for monitor in self._all_monitors():
            if isinstance(monitor, CounterMonitor) and DOUBLE_BIT in monitor.reported_totals:
                totals[monitor.binding_id] = monitor.reported_totals[DOUBLE_BIT]
        if totals != node.definitions.rows(ECC_TOTALS):
            node.amend(lambda definitions: definitions.with_rows(ECC_TOTALS, totals))


def _part(group: int) -> str:
    return f"policy/{group}"
