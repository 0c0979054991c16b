"""Single looks at an entity, for a diagnostic or a selection."""

from collections.abc import Mapping, Sequence

from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import Value
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.modules.health import expected, incidents, watches
from hostengine.modules.health.evaluator import Evaluator
from hostengine.modules.health.faults import Faults
from hostengine.modules.health.ignored import is_ignored
from hostengine.modules.health.view import HealthView
from hostengine.modules.health.watches import DEFAULT_WATCH
from hostengine.rules import FAILURE, RULES, Examination, Examiner, Incident


class Examinations:
    def __init__(self, node: Node, health: HealthView, evaluator: Evaluator, faults: Faults) -> None:
        self._node = node
        self._health = health
        self._evaluator = evaluator
        self._faults = faults

    @property
    def examiner(self) -> Examiner:
        fields = watches.fields_of(rule for rule in RULES.values() if rule.kind == GPU)
        return Examiner(fields, self.examine, self.watch_others, self.examine_others)

    def examine(self, entity: Entity, values: Mapping[int, Value], now: float) -> Examination:
        """Given fresh values of the examiner's fields. The entity need not be watched."""
        by_rules = self._evaluator.examine(entity, values, now)
        found = [*self._faults.incidents_of(entity, now), *by_rules.incidents]
        found += [incident for incident in self._health.of([entity]) if incident.name in expected.NAMES]
        return self._without_ignored(by_rules._replace(incidents=found))

    def watch_others(self, gpus: Sequence[Entity] | None) -> LiveWatch:
        fields = watches.fields_of(rule for rule in RULES.values() if rule.kind != GPU)
        return LiveWatch(fields, DEFAULT_WATCH.interval_s, entities=tuple(watches.others(self._node, gpus)))

    def examine_others(self, gpus: Sequence[Entity] | None, now: float) -> dict[Entity | None, Examination]:
        """Their open incidents, and a single look for what no watch covers. None stands for the node."""
        found: dict[Entity | None, Examination] = {}
        for entity in watches.others(self._node, gpus):
            look = self._evaluator.examine_unwatched(entity, now)
            real = (each for each in self._health.of([entity]) if not each.is_injected)
            standing = [each for each in real if not incidents.is_gap(each)]
            found[entity] = self._without_ignored(look._replace(incidents=[*standing, *look.incidents]))
        if gpus is None:
            # The rest of the system "driver" are the blind spots, and the problems that each GPU's examination has.
            own = [each for each in self._health.of([None]) if each.system != "driver" or each.name in expected.NAMES]
            found[None] = Examination(own, [], {}, [])
        return found

    def objections(self, entity: Entity, values: Mapping[int, Value], now: float) -> list[Incident]:
        """What counts against giving the entity work, given the same values."""
        examination = self._without_ignored(self._evaluator.examine(entity, values, now))
        found = [incident for incident in examination.of_node if incident.blocks_work]
        found += [incident for incident in self._health.against(entity) if self._is_standing_failure(incident)]
        found += [each for each in examination.incidents if each.blocks_work or self._is_standing_failure(each)]
        unjudged = {RULES[name].part for name in examination.failed_rules}
        failed = (each for each in self._health.of([None]) if each.subject in unjudged)
        found += [each for each in failed if not self._health.acknowledgement(each)]
        return found

    def _without_ignored(self, examination: Examination) -> Examination:
        return examination._replace(
            incidents=[each for each in examination.incidents if not is_ignored(self._node, each)],
            of_node=[each for each in examination.of_node if not is_ignored(self._node, each)],
        )

    def _is_standing_failure(self, incident: Incident) -> bool:
        return incident.severity is FAILURE and not incident.is_injected and not self._health.acknowledgement(incident)
