"""Keeps the incidents up to date, whether or not anybody asks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from hostengine.core import limits
from hostengine.core.declared import Acknowledgement, Fault, HealthWatch
from hostengine.core.definitions import Definitions, without
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.core.fields import XID, Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import Problem
from hostengine.core.states import Detail, GpuState, Notice
from hostengine.core.xids import meaning
from hostengine.modules.health import faults, incidents
from hostengine.modules.health.evidence import WINDOW_S, Evidence, NoValue, Past
from hostengine.modules.health.incidents import XID_WARNING_S, Incident, owner
from hostengine.modules.health.rules import COUNTERS, FAILURE, RECOVERY, RULES, SYSTEMS, WARNING, Rule

ESCALATING = ("double_bit_ecc", "recovery_action")  # With the XIDs, these are what a reset should cure.
INSPECT = "Take the GPU out of use and inspect the hardware: resets have not cured this"


def fields_of(systems: Iterable[str]) -> tuple[int, ...]:
    return tuple({RECOVERY, *(field for rule in RULES if rule.system in systems for field in rule.fields)})


def set_watch(node: Node, group: int, systems: Sequence[str], interval_s: float) -> Definitions:
    """No systems is no watch."""
    old = node.definitions
    old.group(group)
    require_range("interval_s", interval_s, 1, 3600)
    if unknown := [system for system in systems if system not in ("all", *SYSTEMS)]:
        raise Refusal(Code.INVALID, f"{quoted(unknown[0])} is not a system: give all, or some of {', '.join(SYSTEMS)}")
    chosen = tuple(system for system in SYSTEMS if system in systems or "all" in systems)
    watches = {**old.health, group: HealthWatch(chosen, interval_s)} if chosen else without(old.health, group)
    return replace(old, health=watches)


class Health(Module):
    ALL_FIELDS = fields_of(SYSTEMS)

    def __init__(self, node: Node, started: float) -> None:
        self.systems: dict[Gpu, set[str]] = {}  # Of each watched GPU.
        self.incidents: dict[str, Incident] = {}  # By key.
        self.unchecked: dict[Gpu, list[Rule]] = {}  # What the GPU does not support.
        self.checked: dict[Gpu, set[str]] = {}  # The systems in which some rule could be judged.
        self._node, self._started = node, started
        self._pasts: dict[Gpu, Past] = {}
        self._faults = node.definitions.faults
        self._announced: dict[str, Incident] = {}

    # What clients ask.

    def watch_of(self, group: int) -> LiveWatch:
        if not (watch := self._node.definitions.health.get(self._node.definitions.group(group).id)):
            message = f"Health watches not enabled. Please enable watches. (`dcgmi_py health -g {group} -s a`)"
            raise Refusal(Code.NOT_CONFIGURED, message)
        return LiveWatch(fields_of(watch.systems), watch.interval_s, group)

    def of(self, gpus: Sequence[Gpu | None], systems: Iterable[str] = SYSTEMS) -> list[Incident]:
        """None stands for the node. A GPU that is dead or has raised a fatal XID shows under any systems."""
        found = (incident for incident in self.incidents.values() if incident.gpu in gpus)
        return [i for i in found if i.system in systems or (i.severity == FAILURE and not _is_of_a_rule(i))]

    def acknowledgement(self, incident: Incident) -> Acknowledgement | None:
        found = self._node.definitions.acknowledgements.get(incident.key)
        return found if found and found.mark == self._mark(incident) else None

    def is_acknowledged(self, problem: Problem) -> bool:
        return bool(self.acknowledgement(incidents.of_problem(problem)))

    def worst_by_system(self, gpu: Gpu) -> dict[str, str] | None:
        """Of the real incidents, acknowledged or not. None if the GPU is not watched."""
        if gpu not in self.systems:
            return None
        found = (i for i in self.of([gpu], self.systems[gpu]) if not i.is_injected and not i.is_quiet)
        return {i.system: i.severity for i in sorted(found, key=lambda incident: incident.severity == FAILURE)}

    def failures(self, gpu: Gpu, values: Mapping[int, Value]) -> list[str]:
        """What counts against using a GPU, watched or not, given fresh values of ALL_FIELDS."""
        judged = (self._judge(gpu, rule, Evidence(values, self._pasts.get(gpu) or Past())) for rule in RULES)
        found = [*self.of([gpu]), *(incident for incident in judged if incident)]
        return [i.message for i in found if i.severity == FAILURE and not self.acknowledgement(i)]

    def find(self, incident_id: str) -> Incident:
        for incident in self.incidents.values():
            if incident.id.lower() == incident_id.lower():
                return incident
        message = f"there is no incident {quoted(incident_id)}: `dcgmi_py health --incidents` lists them"
        raise Refusal(Code.UNKNOWN_INCIDENT, message)

    def acknowledge(self, incident: Incident, note: str, now: float) -> Definitions:
        if not note.isprintable() or len(note) > limits.NAME_LENGTH:
            raise Refusal(Code.INVALID, f"note must be at most {limits.NAME_LENGTH} printable characters")
        old = self._node.definitions
        new = Acknowledgement(self._mark(incident), now + self._node.clock_offset, note)
        return replace(old, acknowledgements={**old.acknowledgements, incident.key: new})

    def notice(self, kind: str, text: str, incident: Incident, **more: Detail) -> Notice:
        data = {"incident": incident.id, "system": incident.system, "severity": incident.severity, **more}
        data |= {"action": incident.action, "injected": incident.is_injected}
        text = f"{text}: {incident.message}"
        return incident.gpu.notice(kind, text, **data) if incident.gpu else Notice(kind, f"the node {text}", data=data)

    # What the node asks.

    def follow(self) -> Iterator[LiveWatch]:
        self.systems, intervals = {}, dict[Gpu, float]()
        for group, watch in self._node.definitions.health.items():
            for gpu in self._node.gpus_under(group):
                self.systems.setdefault(gpu, set()).update(watch.systems)
                intervals[gpu] = max(watch.interval_s, intervals.get(gpu, 0))
            yield self.watch_of(group)
        self._pasts = {gpu: self._pasts.get(gpu) or Past() for gpu in self.systems}
        for gpu, past in self._pasts.items():
            past.window_s = max(WINDOW_S, 2 * intervals[gpu])

    def hear(self, notice: Notice, now: float) -> None:
        node, data = self._node, notice.data
        time = now + node.clock_offset
        if notice.gpu is None or not (gpu := node.inventory.gpus.get(notice.gpu)):
            return
        if notice.kind == "gpu_detached":
            # What a value shows is still there after a mere detach, and is the same fault.
            self._faults = faults.close(self._faults, lambda f: f.uuid == gpu.uuid and f.rule not in ESCALATING, time)
            self._pasts.pop(gpu, None)
            self.incidents = {key: incident for key, incident in self.incidents.items() if incident.gpu is not gpu}
            self._forget_acknowledgements([key for key in node.definitions.acknowledgements if owner(gpu) in key])
        elif notice.kind == "xid" and gpu.is_attached and data["severity"] != "application" and not data["injected"]:
            time -= float(data["age_s"] or 0)
            fault = Fault(owner(gpu), f"xid_{data['xid']}", str(data["severity"]), node.stay(gpu), time, time)
            self._faults = faults.add(self._faults, fault)

    def review(self, now: float) -> None:
        node, time = self._node, now + self._node.clock_offset
        self.unchecked, self.checked = {}, {}
        found = [incidents.of_problem(problem) for problem in node.problems]
        for gpu in node.inventory.attached:
            found += [*self._check(gpu, now), *self._of_xids(gpu, now)]
            found += [incidents.of_sickness(gpu)] if gpu.state is not GpuState.OK else []
        self._update_faults(found, time)
        for incident in found:
            old = self.incidents.get(incident.key)
            incident.since = incident.since or (old.since if old else time)
        before, self.incidents = self.incidents, {incident.key: incident for incident in found}
        node.revision += before.keys() != self.incidents.keys()
        self._announce()
        self._forget_acknowledgements([key for key in node.definitions.acknowledgements if self._has_lapsed(key, now)])

    def _check(self, gpu: Gpu, now: float) -> Iterator[Incident]:
        if not (systems := self.systems.get(gpu)):
            return
        values = {field: self._node.latest(gpu, field, now) for field in fields_of(systems)}
        past, injected = self._pasts.setdefault(gpu, Past()), self._node.injected(gpu, now)
        past.note(values, COUNTERS, now)
        gaps: dict[str, dict[int, Missing]] = {system: {} for system in SYSTEMS}
        for rule in (rule for rule in RULES if rule.system in systems):
            incident = self._judge(gpu, rule, evidence := Evidence(values, past), now)
            unread = {field: why for field, why in evidence.gaps.items() if why is not Missing.NOT_SUPPORTED}
            gaps[rule.system] |= unread
            # Missing data clears nothing, and a failure does not fade to a warning while it is held.
            old = self.incidents.get(f"{owner(gpu)}/{rule.name}")
            if old and not incident and (unread or now < old.held_until):
                incident = old
            elif old and incident and old.severity == FAILURE != incident.severity and now < old.held_until:
                incident = replace(incident, severity=FAILURE)
            if incident:
                yield incident
            if not evidence.is_void or unread:  # What is unread is an incident of its own.
                self.checked.setdefault(gpu, set()).add(rule.system)
            else:
                self.unchecked.setdefault(gpu, []).append(rule)
            # A drill is judged beside the real values, so that it cannot hide a real fault.
            if injected.keys() & rule.fields and (drill := self._judge(gpu, rule, Evidence(values, past, injected))):
                yield _as_drill(drill)
        if gpu.state is GpuState.OK:
            yield from (incidents.of_gaps(gpu, system, unread) for system, unread in gaps.items() if unread)

    def _judge(self, gpu: Gpu, rule: Rule, evidence: Evidence, now: float = -inf) -> Incident | None:
        with suppress(NoValue):
            verdict, evidence.is_void = rule.judge(evidence), False
            if verdict:
                mark = f"{verdict.severity} {evidence.seen if rule.counts else ''}"
                incident = Incident(gpu, rule.name, rule.system, *verdict, rule.clears, evidence.seen, mark)
                incident.held_until = now + rule.hold_s
                return incident
        return None

    def _of_xids(self, gpu: Gpu, now: float) -> Iterator[Incident]:
        node, time = self._node, now + self._node.clock_offset
        for fault in self._faults:
            if (fault.uuid, fault.stay) == (owner(gpu), node.stay(gpu)) and fault.rule.startswith("xid_"):
                # The GPU may have been reset while no engine was there to see it.
                may_be_cured = fault.last < self._started and node.latest(gpu, RECOVERY, now) == 0
                yield incidents.of_xid(gpu, fault, may_be_cured)
        code = node.injected(gpu, now).get(XID.id)
        if code is not None and (severity := meaning(int(code)).severity) != "application":
            drill = incidents.of_xid(gpu, Fault(owner(gpu), f"xid_{code}", severity, None, time, time))
            yield _as_drill(replace(drill, since=None))

    def _update_faults(self, found: list[Incident], time: float) -> None:
        node = self._node
        fatal = {(i.gpu, i.rule): i for i in found if i.gpu and i.severity == FAILURE and not i.is_injected}
        gpus = {owner(gpu): gpu for gpu in node.inventory.attached}

        def is_over(fault: Fault) -> bool:
            if not (gpu := gpus.get(fault.uuid)):
                return time - fault.last > faults.REMEMBERED_S
            if fault.rule in ESCALATING:
                (field,) = next(rule.fields for rule in RULES if rule.name == fault.rule)
                has_faded = node.latest(gpu, field, time - node.clock_offset) == 0
            else:
                has_faded = fault.severity == WARNING and time - fault.last > XID_WARNING_S
            return has_faded or fault.stay != node.stay(gpu)

        self._faults = faults.close(self._faults, is_over, time)
        for (gpu, rule), incident in fatal.items():
            fault = faults.find_open(self._faults, owner(gpu), rule)
            if not fault and rule in ESCALATING:
                self._faults = faults.add(self._faults, Fault(owner(gpu), rule, FAILURE, node.stay(gpu), time, time))
            incident.since = fault.since if fault else incident.since
            if (returns := faults.returns(self._faults, owner(gpu), rule)) >= faults.RETURNS_TO_ESCALATE:
                incident.action, incident.evidence = INSPECT, {**incident.evidence, "returns": returns}
        if (stored := self._faults) != node.definitions.faults:
            node.amend(lambda definitions: replace(definitions, faults=stored))

    def _announce(self) -> None:
        """Journal what a watch covers: each incident when it is raised, when it gets worse, and when it goes."""
        node, watched = (
            self._node,
            [*self.systems.items(), *([(None, SYSTEMS)] if self._node.definitions.health else [])],
        )
        current = {i.key: i for gpu, systems in watched for i in self.of([gpu], systems) if not i.is_quiet}
        for key, old in self._announced.items():
            if key not in current:
                is_gone = old.gpu and not old.gpu.is_attached
                reason = "detached" if is_gone else "cleared" if self._is_watched(old) else "unwatched"
                node.notices.append(self.notice("health_cleared", f"no longer reports ({reason})", old, reason=reason))
        for key, new in current.items():
            was = self._announced.get(key)
            is_reopened = key in node.definitions.acknowledgements and not self.acknowledgement(new)
            if not was or was.severity != new.severity or is_reopened:
                node.notices.append(self.notice("health_incident", f"has a health {new.severity}", new))
        self._announced = current

    def _is_watched(self, incident: Incident) -> bool:
        if not incident.gpu:
            return bool(self._node.definitions.health)
        systems = self.systems.get(incident.gpu, ())
        return incident.system in systems or (bool(systems) and not _is_of_a_rule(incident))

    def _mark(self, incident: Incident) -> str:
        return f"{self._node.stay(incident.gpu)} {incident.mark}" if incident.gpu else incident.mark

    def _has_lapsed(self, key: str, now: float) -> bool:
        if incident := self.incidents.get(key):
            return not self.acknowledgement(incident)
        # After a restart or in a detach, the incident may only be yet to come back.
        node = self._node
        gpus = [gpu for gpu in node.inventory.attached if key.startswith(owner(gpu))]
        is_known = all(g.state is GpuState.OK and node.has_read([g], self._watched_fields(g), now) for g in gpus)
        return node.supervisor.is_settled and not node.definitions.is_latched and is_known

    def _watched_fields(self, gpu: Gpu) -> tuple[int, ...]:
        return fields_of(self.systems[gpu]) if gpu in self.systems else ()

    def _forget_acknowledgements(self, keys: list[str]) -> None:
        if keys:
            self._node.amend(lambda old: replace(old, acknowledgements=without(old.acknowledgements, *keys)))


def _is_of_a_rule(incident: Incident) -> bool:
    return any(rule.name == incident.rule for rule in RULES)


def _as_drill(incident: Incident) -> Incident:
    message, clears = f"{incident.message} (injected)", "when the injected value expires or is removed"
    return replace(incident, message=message, clears=clears, is_injected=True)
