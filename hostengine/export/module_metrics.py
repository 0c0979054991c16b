"""The hostengine_* series of the modules."""

from collections import Counter
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from hostengine.core import problems
from hostengine.core.description import Description
from hostengine.core.entity import NVML_KINDS, Entity
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.records import LINKS
from hostengine.export.findings import findings
from hostengine.export.metrics import GPU, Metrics, of_gpu
from hostengine.export.text import Rows, true_if
from hostengine.modules import Modules, profiling
from hostengine.modules.policy import POLICIES
from hostengine.rules import Incident, all_systems

LEVELS = {"warning": 1, "failure": 2}


class Scrape(NamedTuple):
    node: Node
    modules: Modules
    now: float


METRICS = Metrics[Scrape]()


def worst_of(incidents: Iterable[Incident]) -> Incident | None:
    """Of two that are as bad, a real one goes before a drill."""
    return max(incidents, key=lambda incident: (LEVELS[incident.severity], not incident.is_injected), default=None)


@METRICS.add("1 while the node has this kind of failure, unless it is acknowledged.", "kind")
def node_problem(scrape: Scrape) -> Rows:
    standing = {problem.kind for problem in scrape.node.problems if not scrape.modules.health.is_acknowledged(problem)}
    return ((kind, int(kind in standing)) for kind in problems.KINDS)


@METRICS.add("0 healthy, 1 warning, 2 failure, in each watched system.", *GPU, "system", "injected")
def health(scrape: Scrape) -> Rows:
    """A system that is not watched, or cannot be checked, has no series."""
    health = scrape.modules.health
    for gpu in scrape.node.inventory.attached:
        watched = health.watched_systems(gpu.entity)
        if not watched:
            continue
        standing = [each for each in health.against(gpu.entity, watched) if not health.acknowledgement(each)]
        checked = watched & health.results(gpu.entity).checked
        for system in all_systems():
            worst = worst_of(incident for incident in standing if incident.system == system)
            if worst:
                yield *of_gpu(gpu), system, true_if(worst.is_injected), LEVELS[worst.severity]
            elif system in checked:
                yield *of_gpu(gpu), system, None, 0


@METRICS.add("0 healthy, 1 warning, 2 failure, for each watched entity that is no GPU.", "entity", "kind")
def entity_health(scrape: Scrape) -> Rows:
    """Drills and acknowledged incidents do not count. An entity on which nothing could be checked has no series."""
    health = scrape.modules.health
    levels: dict[Entity | None, int] = {}
    for incident in health.incidents.values():
        if not incident.is_injected and incident.group is None and not health.acknowledgement(incident):
            levels[incident.entity] = max(LEVELS[incident.severity], levels.get(incident.entity, 0))
    for entity in scrape.node.present:
        if entity.kind not in NVML_KINDS and (entity in levels or health.results(entity).checked):
            yield entity.path, entity.kind, levels.get(entity, 0)


@METRICS.add("1 for each incident.", *GPU, "system", "rule", "severity", "acknowledged", "injected", "entity", "cause")
def health_incident(scrape: Scrape) -> Rows:
    """One of the node has no `gpu` and no `UUID`. One of an entity that is no GPU has `entity` in their place.

    `cause` is the id of the incident that explains it, if there is one.
    """
    health = scrape.modules.health
    for incident in health.incidents.values():
        about = health.describe(incident)
        gpu = (about.gpu, about.uuid or "") if about and about.gpu is not None else of_gpu(None)
        entity = about.name if about and about.gpu is None else None
        flags = true_if(health.acknowledgement(incident)), true_if(incident.is_injected)
        cause = health.cause_of(incident)
        yield *gpu, incident.system, incident.rule, incident.severity, *flags, entity, cause and health.id_of(cause), 1


@METRICS.add(
    "1 for each fault that somebody should act on.", *GPU, "pci_bus_id", "severity", "rule", "advice", "entity"
)
def finding(scrape: Scrape) -> Rows:
    """The alerts are made from it. It leaves out drills, acknowledged incidents and planned work."""
    node = scrape.node
    for found in findings(node, scrape.modules.health):
        yield *(_id_and_uuid(node, found.bus_id) if found.bus_id else of_gpu(None)), *found, 1


def _id_and_uuid(node: Node, bus_id: str) -> tuple[int | None, str | None]:
    """The same from the first scrape after a restart, or an alert would be a new one."""
    awaited = (gpu for gpu in node.inventory.awaited if gpu.binding.bus_id == bus_id)
    gpu = next(awaited, None) or node.inventory.in_slot(bus_id)
    return gpu.id if gpu else None, node.occupant(bus_id)


@METRICS.add("Episodes in which the GPU violated a policy's condition.", *GPU, "entity", "condition", "injected")
def policy_violations_total(scrape: Scrape) -> Rows:
    """Each condition that a GPU has starts at 0. Any other entity has `entity` in place of `gpu` and `UUID`."""
    policies = scrape.modules.policies
    for (name, condition, is_drill), count in policies.episodes.counts.items():
        yield *_of_subject(policies.monitored[name]), condition, true_if(is_drill), count


@METRICS.add("1 for each condition that the GPU violates now.", *GPU, "entity", "condition", "injected")
def policy_violated(scrape: Scrape) -> Rows:
    rows = {
        (*_of_subject(state.description), episode.condition.label, true_if(episode.is_drill), 1)
        for episode, state in scrape.modules.policies.episodes.open.items()
        if state.description
    }
    return sorted(rows, key=lambda row: list(map(str, row)))


def _of_subject(description: Description) -> tuple[int | None, str | None, str | None]:
    """The values of the labels gpu, UUID and entity."""
    if description.gpu is None:
        return None, None, description.name
    return description.gpu, description.uuid or "", None


@METRICS.add("Actions that policies took.", "type", "outcome")
def policy_actions_total(scrape: Scrape) -> Rows:
    """The outcome is `succeeded`, `failed` for each try, `dropped` if given up, or `skipped`, as in a drill.

    Each type that a policy has starts at 0.
    """
    zeros = dict.fromkeys(product(_action_types(scrape.node), ("succeeded", "failed", "dropped")), 0)
    return ((*key, count) for key, count in (zeros | scrape.modules.actions.outcomes).items())


@METRICS.add("Actions that wait to be tried again, as their last try failed.", "type")
def policy_actions_failing(scrape: Scrape) -> Rows:
    """Drills are left out."""
    return (dict.fromkeys(_action_types(scrape.node), 0) | scrape.modules.actions.failing).items()


def _action_types(node: Node) -> list[str]:
    return sorted({action.type for policy in node.definitions.rows(POLICIES).values() for action in policy.actions})


@METRICS.add("1 while a setting differs from its target.", *GPU, "setting")
def config_drift(scrape: Scrape) -> Rows:
    for gpu, target in scrape.modules.config.targets.items():
        for setting in target.comparable:
            yield *of_gpu(gpu), setting, int(setting in target.drift)
    declared = scrape.modules.settings
    for gpu in scrape.node.inventory.attached:
        for setting in declared.of(gpu):
            yield *of_gpu(gpu), setting, int(setting in declared.differing(gpu))


@METRICS.add("NVLinks in each state, while health watches them.", *GPU, "state")
def nvlinks(scrape: Scrape) -> Rows:
    """The states are `up` and `down`."""
    for gpu in scrape.node.inventory.attached:
        links = scrape.node.record(gpu.entity, LINKS, scrape.now)
        if links and not isinstance(links, Missing):
            counts = Counter(link.is_up for link in links)
            yield *of_gpu(gpu), "up", counts[True]
            yield *of_gpu(gpu), "down", counts[False]


@METRICS.add("GPU instances on each GPU that has MIG on.", *GPU)
def mig_instances(scrape: Scrape) -> Rows:
    layouts = scrape.node.instances.layouts
    return ((*of_gpu(gpu), len(layout.slices)) for gpu, layout in layouts.items() if layout.capacity)


@METRICS.add("1 for each GPU that a diagnostic has reserved for its load.", *GPU)
def diagnostic_running(scrape: Scrape) -> Rows:
    runs = scrape.modules.diagnostics.running.values()
    return ((*of_gpu(gpu), 1) for run in runs if run.plan.has_load for gpu in run.gpus)


@METRICS.add("1 while profiling is paused.")
def profiling_paused(scrape: Scrape) -> int:
    return int(profiling.is_paused(scrape.node))


@METRICS.add("Jobs whose statistics are being recorded.")
def jobs_running(scrape: Scrape) -> int:
    return sum(job.end is None for job in scrape.modules.jobs.all)


@METRICS.add("1 while the GPU is busy for a job that makes no progress.", *GPU)
def job_stall(scrape: Scrape) -> Rows:
    """There is no series at other times."""
    return ((*of_gpu(gpu), 1) for gpu, _ in _job_warnings(scrape, "stall"))


@METRICS.add("1 while the GPU is slower than the others of its job.", *GPU, "cause")
def job_straggler(scrape: Scrape) -> Rows:
    """There is no series at other times, nor if a setting is the cause."""
    return ((*of_gpu(gpu), cause, 1) for gpu, cause in _job_warnings(scrape, "straggler"))


def _job_warnings(scrape: Scrape, kind: str) -> Iterable[tuple[Gpu, str]]:
    warnings = scrape.modules.jobs.progress.warnings
    for gpu in scrape.node.inventory.attached:
        if found := warnings.get((kind, gpu.uuid or "")):
            yield gpu, found.cause


@METRICS.add("Values that a drill replaces.")
def injected_values(scrape: Scrape) -> int:
    return sum(len(scrape.node.injected(entity, scrape.now)) for entity in scrape.node.injections)


@METRICS.add("How many reservations have the GPU. More than 1 means that they share it.", *GPU)
def gpu_reservations(scrape: Scrape) -> Rows:
    counts = Counter(uuid for each in scrape.modules.reservations.held.values() for uuid in each.uuids)
    return ((*of_gpu(gpu), counts[gpu.uuid]) for gpu in scrape.node.inventory.attached if gpu.uuid)


@METRICS.add("How many commands wait in the queue for GPUs.")
def reservations_waiting(scrape: Scrape) -> Rows:
    yield (len(scrape.modules.reservations.waiting),)
