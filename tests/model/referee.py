"""Holds the engine against the model: after each step of the core, at each poll, and after each rule."""

from hostengine.core.entity import GPU
from hostengine.modules.devices.stored import RESETS
from hostengine.modules.health.incidents import is_gap
from hostengine.modules.policy.stored import EPISODES
from hostengine.modules.repair.stored import DISMISSED, REPAIRS
from hostengine.modules.reservations import RESERVATIONS
from hostengine.workflows.drains import DRAINS
from tests.core.bench import TEMP, bus
from tests.model import comparison
from tests.model.bounds import Bounds
from tests.model.model.gpus import FATAL_XIDS
from tests.model.model.repairs import Repair
from tests.model.model.reservations import SILENCE_S
from tests.model.world import COOL


class Referee:
    def __init__(self, rig, requests, alarms):
        self._rig, self._model, self._requests, self._alarms = rig, rig.model, requests, alarms
        self._bounds = Bounds(rig, rig.model)
        self.is_detach_asked = self.is_attach_asked = False  # At this moment.
        self.attaches = []  # The tasks of those that were asked for earlier.
        self._repair_rows = self._reservation_rows = None

    def after_step(self):
        """So that nothing can be wrong for just a moment."""
        rig, model = self._rig, self._model
        node, supervisor, stored = rig.node, rig.supervisor, rig.node.definitions
        self._follow_latch(stored.is_driver_detached, node.is_attaching)
        states = {gpu.binding.bus_id: gpu.state for gpu in rig.gpus.values() if gpu.is_attached}
        tried = {binding.bus_id for binding, finding in supervisor.card_statuses.items() if finding.state}
        driver, sessions = rig.driver, supervisor.sessions
        model.follow(driver, states, tried, stored.rows(RESETS).keys())
        assert rig.states == {gpu.id: gpu.state for gpu in model.gpus.values()}
        if model.is_detach_requested or node.host.module_state != "live":
            assert all(process.stopped_at for process in sessions), "NVML is used when it must not be"
        assert (driver == "detached") == (model.is_detach_requested and not sessions)
        rows = stored.rows(EPISODES).values()
        episodes = {(row.episode.group, row.episode.subject, row.episode.xid): row.binding_id for row in rows}
        self._alarms.follow(episodes, rig.take_events(), rig.now)
        if rig.scheduler:
            self._follow_repairs(stored.rows(REPAIRS), stored.rows(DRAINS))
        self._follow_reservations(stored.rows(RESERVATIONS))

    def after_poll(self):
        rig, model = self._rig, self._model
        comparison.compare_gpus(rig, model)
        comparison.compare_latest(rig, model, [TEMP])
        incidents = [each for each in rig.health.incidents.values() if each.entity and not is_gap(each)]
        overheated = {rig.health.describe(each).gpu for each in incidents if each.rule == "gpu_overheated"}
        of_others = {(i.entity.path, i.rule, i.severity.value) for i in incidents if i.entity.kind != GPU}
        lapses = [
            *self._alarms.lapses(overheated, rig.now),
            *model.entities.lapses(of_others, model.is_all_watched, model.module == "live", rig.now),
        ]
        if rig.reservations.all:
            has_silence = rig.now - rig.unanswered_at < 3 * SILENCE_S or not rig.is_sampling
            lapses += rig.reservations.lapses(self.sound_gpus(), has_silence, rig.now)
        if rig.scheduler:
            lapses += self._lapses_of_repairs()
        self._bounds.check(lapses)

    def after_rule(self):
        rig, model = self._rig, self._model
        assert rig.node.definitions.field_groups.keys() == self._requests.field_groups.keys()
        comparison.compare_declarations(rig, model)
        comparison.compare_entities(rig, model)
        comparison.compare_values(rig, model)
        comparison.compare_health(rig, model)

    def sound_gpus(self):
        """The UUIDs of those against which nothing could speak."""
        rig, model = self._rig, self._model
        main = rig.supervisor.main
        is_answering = rig.is_sampling and rig.now - rig.unanswered_at > SILENCE_S
        repair = rig.repairs.current
        is_in_repair = model.resets or (repair and repair.step in ("reset", "diagnose"))
        if not is_answering or main in rig.silent or is_in_repair or not model.entities.are_well:
            return set()
        troubled = {each.entity and each.entity.key for each in rig.health.incidents.values()}
        return {
            gpu.uuid
            for slot, card in rig.cards.items()
            if (gpu := model.in_slot(bus(slot))) and (gpu.state, gpu.stay) == ("ok", card.inode)
            if gpu.slot in main.cards and gpu.slot not in troubled and not card.fault and card.values[TEMP] == COOL
        }

    def _lapses_of_repairs(self):
        rig, model, scheduler = self._rig, self._model, self._rig.scheduler
        if scheduler.trouble not in (None, "slow") or scheduler.is_breaker_open or model.is_driver_detached:
            return ()
        is_due = rig.failures and not rig.node.definitions.value(DISMISSED)
        is_whole = len(self.sound_gpus()) == len(model.remembered) and model.entities.are_well
        is_well = is_whole and not rig.health.incidents and not scheduler.work and not rig.jobs
        return rig.repairs.lapses(scheduler.drained_by, is_due, is_well, (scheduler.changes, rig.killed_at))

    def _follow_latch(self, is_latched, is_attaching):
        """When an attach ends is left open."""
        model = self._model
        if is_latched != model.is_driver_detached:
            assert self.is_detach_asked if is_latched else model.is_attaching and model.is_settled, "the latch moves"
        if is_attaching:
            assert self.is_attach_asked or not all(each.done() for each in self.attaches), "it attaches unasked"
        model.is_driver_detached, model.is_attaching = is_latched, is_attaching

    def _follow_repairs(self, workflows, drains):
        rig = self._rig
        shown = rig.repairs.all
        if (workflows, drains) != self._repair_rows:
            self._repair_rows = (workflows, drains)
            real = [each for each in workflows.values() if not each.data.is_dry_run]
            shown = {each.id: _shown(each, each is real[-1] and bool(drains)) for each in real}
        rig.repairs.follow(shown, rig.failures, rig.scheduler.drained_by)

    def _follow_reservations(self, rows):
        rig, model = self._rig, self._model
        if rows != self._reservation_rows or rows.keys() != rig.reservations.all.keys():
            self._reservation_rows = rows
            fatal = {stay for stay, code in model.xids if code in FATAL_XIDS}
            possible = {gpu.uuid for gpu in model.attached if gpu.state == "ok" and gpu.stay not in fatal}
            shown = {number: frozenset(each.uuids) for number, each in rows.items()}
            rig.reservations.follow(shown, self.sound_gpus(), possible, rig.now)


def _shown(workflow, holds_node):
    done = [step.name for step in workflow.steps if step.state == "done"]
    is_tested = [name for name in done if name in ("reset", "reboot", "diagnose")][-1:] == ["diagnose"]
    needs_person = workflow.data.hindrance if workflow.is_open else None
    return Repair(workflow.id, workflow.state, workflow.step.name, needs_person, holds_node, is_tested)
