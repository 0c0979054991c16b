"""The hostengine_* series of the modules."""

from collections import Counter
from collections.abc import Iterator

from hostengine.core import problems
from hostengine.core.fields import Missing
from hostengine.core.node import Node
from hostengine.core.records import LINKS
from hostengine.export.text import Samples, family, labels, of_gpu
from hostengine.modules import Modules
from hostengine.modules.health import SYSTEMS, Health
from hostengine.modules.policy import label

LEVELS = {"warning": 1, "failure": 2}
LINK_STATES = {True: "up", False: "down"}


def render(node: Node, modules: Modules, now: float) -> Iterator[str]:
    health, policies = modules.health, modules.policies
    standing = [problem.kind for problem in node.problems if not health.is_acknowledged(problem)]
    violated = {(c.gpu, label(episode.condition), drill) for (episode, drill), c in policies.open.items() if c.gpu}
    yield family(
        "hostengine_node_problem",
        "gauge",
        "1 while the node has this kind of failure, unless it is acknowledged.",
        ((labels(kind=kind), int(kind in standing)) for kind in problems.KINDS),
    )
    yield family(
        "hostengine_health", "gauge", "0 healthy, 1 warning, 2 failure, in each watched system.", _levels(health)
    )
    yield family("hostengine_health_incident", "gauge", "1 for each incident.", _incidents(health))
    yield family(
        "hostengine_policy_violations_total",
        "counter",
        "Episodes in which the GPU violated a policy's condition.",
        ((of_gpu(g, condition=name, injected=_flag(drill)), n) for (g, name, drill), n in policies.violations.items()),
    )
    yield family(
        "hostengine_policy_violated",
        "gauge",
        "1 for each condition that the GPU violates now.",
        sorted((of_gpu(gpu, condition=name, injected=_flag(drill)), 1) for gpu, name, drill in violated),
    )
    yield family(
        "hostengine_policy_actions_total",
        "counter",
        "Actions that policies took.",
        ((labels(type=kind, outcome=outcome), count) for (kind, outcome), count in modules.actions.outcomes.items()),
    )
    yield family(
        "hostengine_config_drift",
        "gauge",
        "1 while a setting differs from its target.",
        (
            (of_gpu(gpu, setting=name), int(name in target.drift))
            for gpu, target in modules.config.targets.items()
            for name in target.comparable
        ),
    )
    yield family("hostengine_nvlinks", "gauge", "NVLinks in each state, while health watches them.", _links(node, now))
    yield family(
        "hostengine_mig_instances",
        "gauge",
        "GPU instances on each GPU that has MIG on.",
        ((of_gpu(gpu), len(layout.slices)) for gpu, layout in node.instances.layouts.items() if layout.capacity),
    )
    yield family(
        "hostengine_diagnostic_running",
        "gauge",
        "1 for each GPU that a diagnostic has reserved for its load.",
        ((of_gpu(gpu), 1) for run in modules.diagnostics.running.values() if run.plan.has_load for gpu in run.gpus),
    )
    for name, help, value in (
        ("profiling_paused", "1 while profiling is paused.", int(node.is_profiling_paused)),
        ("jobs_running", "Jobs whose statistics are being recorded.", sum(j.end is None for j in modules.jobs.all)),
        ("injected_values", "Values that a drill replaces.", sum(len(node.injected(g, now)) for g in node.injections)),
    ):
        yield family(f"hostengine_{name}", "gauge", help, [("", value)])


def _flag(is_set: bool) -> str | None:
    return "true" if is_set else None


def _levels(health: Health) -> Samples:
    for gpu, watched in health.systems.items():
        standing = [incident for incident in health.of([gpu], watched) if not health.acknowledgement(incident)]
        for system in SYSTEMS:
            found = [incident for incident in standing if incident.system == system]
            if found or system in watched & health.checked.get(gpu, set()):
                worst = max(found, key=lambda i: (LEVELS[i.severity], not i.is_injected), default=None)
                is_injected = bool(worst and worst.is_injected)
                yield of_gpu(gpu, system=system, injected=_flag(is_injected)), LEVELS[worst.severity] if worst else 0


def _incidents(health: Health) -> Samples:
    for incident in health.incidents.values():
        marks = {"acknowledged": _flag(bool(health.acknowledgement(incident))), "injected": _flag(incident.is_injected)}
        yield of_gpu(incident.gpu, system=incident.system, rule=incident.rule, severity=incident.severity, **marks), 1


def _links(node: Node, now: float) -> Samples:
    for gpu in node.inventory.attached:
        if not isinstance(links := node.record(gpu, LINKS, now), Missing) and links:
            counts = Counter(link.is_up for link in links)
            yield from ((of_gpu(gpu, state=state), counts[is_up]) for is_up, state in LINK_STATES.items())
