"""Keeps the incidents up to date, whether or not anybody asks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf

from hostengine.core.declared import Acknowledgement, Fault, HealthWatch
from hostengine.core.definitions import ALL_GPUS, Definitions, without
from hostengine.core.errors import Code, Refusal, quoted, require_printable, require_range
from hostengine.core.fields import XID, Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module, Symptom
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import Problem
from hostengine.core.records import LINKS
from hostengine.core.states import Detail, GpuState, Notice
from hostengine.core.xids import Raised, meaning
from hostengine.modules.health import incidents
from hostengine.modules.health.evidence import WINDOW_S, Evidence, NoValue, Past
from hostengine.modules.health.faults import Faults
from hostengine.modules.health.incidents import Incident, owner
from hostengine.modules.health.rules import COUNTERS, FAILURE, RECOVERY, RULES, SYSTEMS, Rule

STANDING = HealthWatch(SYSTEMS, 5)
# The rules that need their own system watched. What the driver asks for counts under any watch.
OPTIONAL = {rule.name: rule.system for rule in RULES if rule.name != "recovery_action"}
ERROR_IDS = {rule.name: rule.error_id for rule in RULES}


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
        self._node = node
        self._standing: set[str] = set()
        self._pasts: dict[tuple[Gpu, str], Past] = {}  # By system.
        self._faults = Faults(node, started)
        self._announced: dict[str, Incident] = {}

    # What clients ask.

    def stand_by(self, reason: str, is_wanted: bool) -> None:
        """Watch every system on all GPUs while there is any reason to, whatever clients set or clear."""
        self._standing = self._standing | {reason} if is_wanted else self._standing - {reason}

    def declared(self, group: int) -> HealthWatch | None:
        standing = STANDING if self._standing and group == ALL_GPUS else None
        return self._node.definitions.health.get(self._node.definitions.group(group).id, standing)

    def required(self, group: int) -> HealthWatch:
        if not (watch := self.declared(group)):
            message = f"Health watches not enabled. Please enable watches. (`dcgmi_py health -g {group} -s a`)"
            raise Refusal(Code.NOT_CONFIGURED, message)
        return watch

    def watch_of(self, group: int) -> LiveWatch:
        watch = self.required(group)
        return LiveWatch(fields_of(watch.systems), watch.interval_s, group)

    def of(self, gpus: Sequence[Gpu | None], systems: Iterable[str] = SYSTEMS) -> list[Incident]:
        """None stands for the node. A GPU that is dead, or needs a recovery, shows under any systems."""
        found = (incident for incident in self.incidents.values() if incident.gpu in gpus)
        return [i for i in found if i.system in systems or (i.severity == FAILURE and i.rule not in OPTIONAL)]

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
        judged = (
            self._judge(gpu, rule, Evidence(values, self._pasts.get((gpu, rule.system)) or Past())) for rule in RULES
        )
        found = [*self.of([gpu]), *(incident for incident in judged if incident)]
        return [i.message for i in found if i.severity == FAILURE and not self.acknowledgement(i)]

    def examine(self, gpu: Gpu, values: Mapping[int, Value], now: float) -> tuple[list[Symptom], dict[int, Missing]]:
        """All that is really wrong, acknowledged or not, given fresh values of ALL_FIELDS; and what was unreadable."""
        found = {i.rule: i for i in self.of([gpu]) if i.rule.startswith("xid") and not i.is_injected and not i.is_quiet}
        gaps: dict[int, Missing] = {}
        for rule in RULES:
            past = self._pasts.get((gpu, rule.system)) or Past()
            past.has_switches |= rule.system == "nvlink" and self._has_switches(gpu, now)
            if incident := self._judge(gpu, rule, evidence := Evidence(values, past)):
                found[rule.name] = incident
            gaps |= evidence.gaps
        return [
            (i.rule, i.system, i.severity, i.message, i.action, ERROR_IDS.get(i.rule)) for i in found.values()
        ], gaps

    def find(self, incident_id: str) -> Incident:
        for incident in self.incidents.values():
            if incident.id.lower() == incident_id.lower():
                return incident
        message = f"there is no incident {quoted(incident_id)}: `dcgmi_py health --incidents` lists them"
        raise Refusal(Code.UNKNOWN_INCIDENT, message)

    def acknowledge(self, incident: Incident, note: str, now: float) -> Definitions:
        require_printable("note", note)
        old = self._node.definitions
        new = Acknowledgement(self._mark(incident), now + self._node.clock_offset, note)
        return replace(old, acknowledgements={**old.acknowledgements, incident.key: new})

    def notice(self, kind: str, text: str, incident: Incident, **more: Detail) -> Notice:
        data = {"incident": incident.id, "system": incident.system, "severity": incident.severity, **more}
        data |= {"action": incident.action, "injected": incident.is_injected, "since": incident.since}
        text = f"{text}: {incident.message}"
        return incident.gpu.notice(kind, text, **data) if incident.gpu else Notice(kind, f"the node {text}", data=data)

    # What the node asks.

    def follow(self) -> Iterator[LiveWatch]:
        self.systems, intervals = {}, dict[tuple[Gpu, str], float]()
        for group, watch in self._watches:
            for gpu in self._node.gpus_under(group):
                self.systems.setdefault(gpu, set()).update(watch.systems)
                intervals |= {(gpu, s): min(watch.interval_s, intervals.get((gpu, s), inf)) for s in watch.systems}
            yield LiveWatch(fields_of(watch.systems), watch.interval_s, group)
        self._pasts = {key: self._pasts.get(key) or Past() for key in intervals}
        for key, past in self._pasts.items():
            past.window_s = max(WINDOW_S, 2 * intervals[key])

    def hear(self, notice: Notice, now: float) -> None:
        node = self._node
        if notice.kind == "gpu_detached" and notice.gpu is not None and (gpu := node.inventory.gpus.get(notice.gpu)):
            self._faults.close_xids(gpu)
            self._pasts = {key: Past() if key[0] is gpu else past for key, past in self._pasts.items()}
            self.incidents = {key: incident for key, incident in self.incidents.items() if incident.gpu is not gpu}
            self._forget_acknowledgements([key for key in node.definitions.acknowledgements if owner(gpu) in key])

    def hear_xid(self, raised: Raised, now: float) -> None:
        self._faults.add_xid(raised)

    def review(self, now: float) -> None:
        node, time = self._node, now + self._node.clock_offset
        self.unchecked, self.checked = {}, {}
        self._faults.update(now)
        found = [incidents.of_problem(problem) for problem in node.problems]
        for gpu in node.inventory.attached:
            found += [*self._check(gpu, now), *self._faults.xids_of(gpu, now), *self._drilled_xid(gpu, now)]
            found += [incidents.of_sickness(gpu)] if gpu.state is not GpuState.OK else []
        for incident in found:
            self._faults.escalate(incident, time)
            old = self.incidents.get(incident.key)
            incident.since = incident.since or (old.since if old else time)
        self._faults.store()
        before, self.incidents = self.incidents, {incident.key: incident for incident in found}
        node.revision += before.keys() != self.incidents.keys()
        self._announce()
        self._forget_acknowledgements([key for key in node.definitions.acknowledgements if self._has_lapsed(key, now)])

    @property
    def _watches(self) -> list[tuple[int, HealthWatch]]:
        return [*self._node.definitions.health.items(), *[(ALL_GPUS, STANDING)] * bool(self._standing)]

    def _check(self, gpu: Gpu, now: float) -> Iterator[Incident]:
        if not (systems := self.systems.get(gpu)):
            return
        values = {field: self._node.latest(gpu, field, now) for field in fields_of(systems)}
        injected, pasts = self._node.injected(gpu, now), {system: self._pasts[gpu, system] for system in systems}
        for system, past in pasts.items():
            past.note(values, COUNTERS.get(system, ()), now)
        if "nvlink" in pasts:
            pasts["nvlink"].has_switches |= self._has_switches(gpu, now)
        gaps: dict[str, dict[int, Missing]] = {system: {} for system in SYSTEMS}
        for rule in (rule for rule in RULES if rule.system in systems or rule.name not in OPTIONAL):
            past = pasts.get(rule.system) or Past()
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
            if gpu.state is not GpuState.OK:
                continue
            if not evidence.is_void or unread:  # What is unread is an incident of its own.
                self.checked.setdefault(gpu, set()).add(rule.system)
            else:
                self.unchecked.setdefault(gpu, []).append(rule)
            # A drill is judged beside the real values, so that it cannot hide a real fault.
            if injected.keys() & rule.fields and (drill := self._judge(gpu, rule, Evidence(values, past, injected))):
                yield _as_drill(drill)
        if gpu.state is GpuState.OK:
            yield from (incidents.of_gaps(gpu, system, unread) for system, unread in gaps.items() if unread)

    def _has_switches(self, gpu: Gpu, now: float) -> bool:
        """A GPU is on the same switches as the others of its model."""
        twins = (other for other in self._node.inventory.attached if _model(other) == _model(gpu))
        found = (self._node.record(twin, LINKS, now) for twin in twins)
        return any(link.is_switched for links in found if not isinstance(links, Missing) for link in links)

    def _judge(self, gpu: Gpu, rule: Rule, evidence: Evidence, now: float = -inf) -> Incident | None:
        with suppress(NoValue):
            verdict, evidence.is_void = rule.judge(evidence), False
            if verdict:
                mark = f"{verdict.severity} {evidence.read if rule.counts else ''}"
                incident = Incident(gpu, rule.name, rule.system, *verdict, rule.clears, evidence.seen, mark)
                incident.held_until = now + rule.hold_s
                return incident
        return None

    def _drilled_xid(self, gpu: Gpu, now: float) -> Iterator[Incident]:
        node, time = self._node, now + self._node.clock_offset
        code = node.injected(gpu, now).get(XID.id)
        if code is not None and (severity := meaning(int(code)).severity) != "application":
            drill = incidents.of_xid(gpu, Fault(owner(gpu), f"xid_{code}", severity, None, time, time))
            yield _as_drill(replace(drill, since=None))

    def _announce(self) -> None:
        """Journal what a watch covers: each incident when it is raised, when it gets worse, and when it goes."""
        node = self._node
        watched = [*self.systems.items(), *([(None, SYSTEMS)] if self._watches else [])]
        current = {i.key: i for gpu, systems in watched for i in self.of([gpu], systems) if not i.is_quiet}
        for key, old in self._announced.items():
            if key not in current:
                is_gone = old.gpu and not old.gpu.is_attached
                reason = "detached" if is_gone else "cleared" if self._is_watched(old) else "unwatched"
                node.notices.append(self.notice("health_cleared", f"no longer reports ({reason})", old, reason=reason))
        for key, new in current.items():
            was = self._announced.get(key)
            is_reopened = key in node.definitions.acknowledgements and not self.acknowledgement(new)
            if (not was or was.severity != new.severity or is_reopened) and not self.acknowledgement(new):
                node.notices.append(self.notice("health_incident", f"has a health {new.severity}", new))
        self._announced = current

    def _is_watched(self, incident: Incident) -> bool:
        if not incident.gpu:
            return bool(self._watches)
        systems = self.systems.get(incident.gpu, ())
        return incident.system in systems or (bool(systems) and incident.rule not in OPTIONAL)

    def _mark(self, incident: Incident) -> str:
        return f"{self._node.stay(incident.gpu.binding)} {incident.mark}" if incident.gpu else incident.mark

    def _has_lapsed(self, key: str, now: float) -> bool:
        if incident := self.incidents.get(key):
            return not self.acknowledgement(incident)
        # After a restart or in a detach, the incident may only be yet to come back.
        node = self._node
        gpus = [gpu for gpu in node.inventory.attached if key.startswith(owner(gpu))]
        is_known = all(self._has_judged(gpu, key.split("/")[1], now) for gpu in gpus)
        return node.supervisor.is_settled and not node.definitions.is_latched and is_known

    def _has_judged(self, gpu: Gpu, rule: str, now: float) -> bool:
        systems = self.systems.get(gpu, set())
        is_watched = OPTIONAL[rule] in systems if rule in OPTIONAL else bool(systems)
        return is_watched and gpu.state is GpuState.OK and self._node.has_read([gpu], fields_of(systems), now)

    def _forget_acknowledgements(self, keys: list[str]) -> None:
        if keys:
            self._node.amend(lambda old: replace(old, acknowledgements=without(old.acknowledgements, *keys)))


def _model(gpu: Gpu) -> str | None:
    return gpu.identity.name if gpu.identity else None


def _as_drill(incident: Incident) -> Incident:
    message, clears = f"{incident.message} (injected)", "when the injected value expires or is removed"
    return replace(incident, message=message, clears=clears, is_injected=True)
