"""What a repair does next. Nothing here has a clock or asks anything."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hostengine.core.entity import GPU, NVSWITCH
from hostengine.core.remedy import Remedy
from hostengine.modules.repair.faults import causes, strength, summary
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.modules.repair.stored import Attempt, Cure, Fault, Hindrance, Repair
from hostengine.schedulers.scheduler import Cluster, NodeState
from hostengine.workflows.stored import Workflow

DAY_S = 86_400
MOST_ATTEMPTS = 5  # With those that a kill or a crash has cut short.
MOST_TESTS = 5
LEVELS = {Remedy.RESTART_SERVICE: Level.RESET, Remedy.RESET: Level.RESET, Remedy.REBOOT: Level.REBOOT}
WORDS = {Remedy.RESTART_SERVICE: "a restart of a service", Remedy.RESET: "a reset", Remedy.REBOOT: "a reboot"}


class Observation(NamedTuple):
    """The node's health, as far as it is known."""

    faults: Sequence[Fault] = ()
    doubt: str | None = None  # Why a lack of faults would prove nothing.
    pause: str | None = None  # Why nothing may be done now, whatever the faults are.
    steady_s: float = 0  # Since the last remedy, and the last change of the above.


class Hold(NamedTuple):
    reason: str
    hindrance: Hindrance | None = None


class Apply(NamedTuple):
    remedy: Remedy
    targets: tuple[str, ...]
    cures: tuple[Cure, ...]


class Diagnose(NamedTuple):
    level: int


class Resume(NamedTuple):
    note: str


class Fail(NamedTuple):
    reason: str


Decision = Hold | Apply | Diagnose | Resume | Fail


def decide(repair: Repair, seen: Observation, level: Level, settings: RepairSettings) -> Decision:
    """For a repair that has taken the node, or its cards, out."""
    if repair.is_over_limit and Hindrance.LIMIT not in repair.approved:
        count = f"{settings.max_repairs} repairs in {settings.window_days:g} days"
        return Hold(f"the node has had its {count}, so this one needs an approval", Hindrance.LIMIT)
    if seen.pause:
        return Hold(seen.pause)
    standing = causes(seen.faults)
    wanted = _next_remedy(repair, standing)
    needs_service = bool(standing) and standing[0].cure.remedy is Remedy.SERVICE
    if wanted and level.includes(LEVELS[wanted.remedy]) and not needs_service:
        if len(repair.attempts) >= MOST_ATTEMPTS:
            return Fail(f"it has begun {MOST_ATTEMPTS} remedies, and still needs {WORDS[wanted.remedy]}")
        if repair.attempts and seen.steady_s < settings.settle_s:  # A remedy leaves faults that pass by themselves.
            return Hold("the node has yet to settle")
        return wanted
    if failed := _failed_attempt(repair):
        return Fail(f"{WORDS[failed.remedy]} has failed: {failed.error}")
    if needs_service:
        return Hold(f"a person has to mend this: {standing[0].message}", Hindrance.SERVICE)
    if wanted:
        return Hold(f"it needs {WORDS[wanted.remedy]}, and --repair is {level}", Hindrance.LEVEL)
    return _after_remedies(repair, seen, settings)


def _after_remedies(repair: Repair, seen: Observation, settings: RepairSettings) -> Decision:
    treated = [fault for fault in causes(seen.faults) if fault.cure.remedy is not Remedy.NONE]
    is_overdue = bool(repair.attempts) and seen.steady_s >= settings.recovery_timeout_s
    if treated and is_overdue:
        return Fail(f"{WORDS[repair.attempts[-1].remedy]} has not cured this: {summary(treated)}")
    if seen.faults:
        return Hold(f"this has yet to clear: {seen.faults[0].message}")
    if seen.doubt and is_overdue:
        return Fail(f"the node's health is unknown after {WORDS[repair.attempts[-1].remedy]}: {seen.doubt}")
    if seen.doubt:
        return Hold(f"the node is not known to be well: {seen.doubt}")
    if seen.steady_s < settings.settle_s:
        return Hold("the node has yet to settle")
    if repair.is_of_checks:
        return Resume("the site's checks no longer fail")
    if repair.is_tested:
        return Resume(f"diagnostic {repair.diagnostic}, of level {diagnostic_level(repair, settings)}, has passed")
    if repair.tests >= MOST_TESTS:
        return Fail(f"its {MOST_TESTS} diagnostics were all cut short, or followed by a fault")
    return Diagnose(diagnostic_level(repair, settings))


def _next_remedy(repair: Repair, standing: Sequence[Fault]) -> Apply | None:
    """The least that covers what the faults name. None is applied twice to the same target."""
    tried = {cure for attempt in repair.attempts if attempt.is_over for cure in attempt.cures}
    cures = [fault.cure for fault in standing if fault.cure.remedy in LEVELS]
    # Half a reset can hide the incident, and has cured nothing.
    cures += [cure for attempt in repair.attempts if not attempt.is_over for cure in attempt.cures]
    untried = sorted(set(cures) - tried)
    if not untried:
        return None
    remedy = max((cure.remedy for cure in untried), key=strength)
    own = [cure for cure in untried if cure.remedy is remedy]
    return Apply(remedy, tuple(cure.target for cure in own), tuple(untried if remedy is Remedy.REBOOT else own))


def _failed_attempt(repair: Repair) -> Attempt | None:
    """A reboot makes up for what has failed before it."""
    for attempt in reversed(repair.attempts):
        if attempt.error:
            return attempt
        if attempt.remedy is Remedy.REBOOT:
            break
    return None


def diagnostic_level(repair: Repair, settings: RepairSettings) -> int:
    """A load says nothing of a port or a DIMM, and would have to wait for the running work."""
    is_about_gpus = any(not fault.entity or fault.entity.kind in (GPU, NVSWITCH) for fault in repair.faults)
    return settings.diagnostic_level if is_about_gpus or repair.attempts else 1


def work_in_the_way(decision: Decision, state: NodeState) -> Sequence[str]:
    """On a drained node."""
    if isinstance(decision, Apply) and decision.remedy is Remedy.REBOOT:
        return [*state.work, *state.other_work]
    has_load = isinstance(decision, Diagnose) and decision.level > 1
    return state.work if has_load or isinstance(decision, Apply) else ()


def should_evict(repair: Repair, decision: Decision, settings: RepairSettings, now: float) -> bool:
    """Never for a site's check, nor for a fault that has gone, nor before an approval."""
    if settings.evict_after_s is None or repair.out_since is None or not repair.is_of_node:
        return False
    is_broken = isinstance(decision, Hold) and decision.hindrance in (Hindrance.SERVICE, Hindrance.LEVEL)
    return (is_broken or isinstance(decision, Apply)) and now - repair.out_since >= settings.evict_after_s


def is_over_limit(earlier: Iterable[Workflow[Repair]], is_dry_run: bool, settings: RepairSettings, now: float) -> bool:
    """Each that took the node or a card out counts, however it ended. So a fault that comes and goes ends here too."""
    since = (each.data.out_since for each in earlier if each.data.is_dry_run == is_dry_run)
    recent = sum(time is not None and now - time < settings.window_days * DAY_S for time in since)
    return recent >= settings.max_repairs


def breaker_objection(cluster: Cluster, node_name: str, settings: RepairSettings) -> str | None:
    """Only the nodes that went before this one count, so of those that drain at once the later ones back out."""
    ahead = cluster.drained.index(node_name) if node_name in cluster.drained else len(cluster.drained)
    if _has_room(ahead, cluster.nodes, settings):
        return None
    return (
        f"the breaker is open: {ahead} of {cluster.nodes} nodes are out, and it opens at {settings.breaker_percent:g}%"
    )


def can_isolate(
    faults: Sequence[Fault], slots: Iterable[str], gpus: int, level: Level, settings: RepairSettings
) -> bool:
    """`slots` are already out. The breaker counts no cards, so its share holds for each node's cards."""
    standing = causes(faults)
    if not settings.isolate_gpus or not all(fault.bus_id for fault in standing):
        return False
    remedies = {fault.cure.remedy for fault in standing}
    if any(level.includes(LEVELS[remedy]) for remedy in remedies & {Remedy.RESTART_SERVICE, Remedy.REBOOT}):
        return False
    out = len({*slots, *(fault.bus_id for fault in standing)})
    return out < gpus and _has_room(out - 1, gpus, settings)


def _has_room(out: int, total: int, settings: RepairSettings) -> bool:
    return out <= 0 or out * 100 < total * settings.breaker_percent
