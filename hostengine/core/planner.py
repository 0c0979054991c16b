"""Keeps the plan, and the cache's series, in step with the watches and the entities."""

from collections.abc import Iterable, Mapping

from hostengine.core.definitions import ALL_GPUS
from hostengine.core.dispatcher import Dispatcher
from hostengine.core.entity import Entity
from hostengine.core.host import Binding
from hostengine.core.messages import Orders
from hostengine.core.plan import Histories, LiveWatch, plan, plan_histories
from hostengine.core.sessions import Session
from hostengine.core.view import NodeView


class Planner:
    def __init__(self, node: NodeView, dispatcher: Dispatcher) -> None:
        self.plans = 0  # How many have been made, so that a collector need not compare them at each step.
        self.bindings: set[Binding] = set()  # Those whose readings are planned.
        self._node = node
        self._dispatcher = dispatcher
        self._intervals: dict[Entity, dict[int, float]] = {}
        self._histories: Histories = {}
        self._planned_from: object = None

    def intervals(self, entity: Entity) -> Mapping[int, float]:
        return self._intervals.get(entity, {})

    def orders(self, session: Session) -> Orders:
        cards = session.cards if session.version else {}
        return {bus_id: self.intervals(each.entity) if each in self.bindings else {} for bus_id, each in cards.items()}

    def update(self, live: Iterable[LiveWatch]) -> None:
        """`live` are the watches inside the engine that are not the modules'."""
        node = self._node
        bindings = set() if node.is_detach_requested else set(node.host.bound)
        for ended in self.bindings - bindings:
            node.cache.forget(ended.entity)
        self.bindings = bindings
        sources = node.sources
        # Streams come and go far more often than these.
        facts = (node.definitions.watches, node.definitions.groups, sources)
        if facts != self._planned_from:
            self._planned_from = facts
            self._histories = plan_histories(node.definitions, sources)
        watches = [*live, *self._dispatcher.required_watches()]
        needs = plan(self._histories, [(watch, self._reach(watch)) for watch in watches])
        node.cache.apply(needs)
        self.plans += 1
        paused = self._dispatcher.ask(lambda module: set(module.paused_fields()), if_failed=set[int]())
        node.paused_fields = {field for fields in paused for field in fields}
        self._intervals = {
            entity: {field: need.interval_s for field, need in fields.items() if not node.is_paused(field)}
            for entity, fields in needs.items()
        }

    def _reach(self, watch: LiveWatch) -> set[Entity]:
        reached = set(self._node.watched_by(watch))
        if watch.entities is None and watch.group == ALL_GPUS:
            reached.update(binding.entity for binding in self._node.host.bound)  # Also cards that have no id yet.
        return reached
