"""The incidents that come from no rule: the node's problems, entities that do not answer, and missing data."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.node import Node
from hostengine.core.problems import Problem
from hostengine.core.remembered import MISSING
from hostengine.rules import FAILURE, WARNING, Advice, Extent, Incident, Remedy

NO_ANSWER = "no_answer"
NAMED_GAPS = 3  # In a message.

_PROBLEM_ADVICE = {
    "slot_empty": Advice(
        Remedy.SERVICE, "Reseat or replace the card. If it is gone on purpose, run `dcgmi_py set --forget-slot`"
    ),
    "too_few_gpus": Advice(
        Remedy.SERVICE, "Find the missing GPU with `dcgmi_py discovery -l -a` and lspci, and bind, reseat or replace it"
    ),
    "card_unbound": Advice(
        Remedy.REBOOT,
        "Read the kernel log, and power-cycle the node. If the card is not meant to work, acknowledge this",
    ),
    "driver_fatal": Advice(Remedy.REBOOT, "Drain the node and reboot it"),
    "driver_unusable": Advice(
        Remedy.SERVICE, "Mend the cause that is named. The engine attaches by itself once it can"
    ),
    "host_unreadable": Advice(Remedy.SERVICE, "Give the engine access to the host's sys/ and proc/"),
    "reset_unfinished": Advice(
        Remedy.REBOOT, "Look at `dcgmi_py holders` and the kernel log. If it stays so, reboot the node"
    ),
    "library_mismatch": Advice(
        Remedy.REBOOT, "Finish the upgrade: drain the node, detach the driver, load the new module and attach"
    ),
}
_SILENT_GPU = Advice(
    Remedy.RESET,
    "Drain the node, and read its XIDs with `dcgmi_py events`. If the GPU does not come back, reset it or reboot",
)
_SILENT_DEVICE = Advice(
    Remedy.REBOOT, "Drain the node, and read the kernel log. If the device does not come back, reboot the node"
)


def of_problems(node: Node) -> list[Incident]:
    return [of_problem(problem) for problem in node.problems]


def of_problem(problem: Problem) -> Incident:
    advice = _PROBLEM_ADVICE[problem.kind]
    evidence: dict[str, Value] = {"missing_gpus": problem.missing} if problem.missing else {"problem": problem.kind}
    return Incident(
        entity=None,
        name=problem.kind,
        subject=problem.bus_id,
        system="driver",
        severity=FAILURE,
        remedy=Remedy.REBOOT if problem.needs_new_module else advice.remedy,
        evidence=evidence,
        extent=Extent(FAILURE, problem.facts),
        blocks_work=problem.stops_every_gpu,
        message=problem.text,
        action=advice.text,
        clears="when it is repaired",
    )


def of_state(description: Description) -> Incident:
    """For an entity that is present, and lost or hung."""
    if description.reason == MISSING:
        return _of_missing(description)
    is_gpu = description.entity.kind == GPU
    what = "the GPU" if is_gpu else "the device"
    advice = _SILENT_GPU if is_gpu else _SILENT_DEVICE
    message = f"{what} is {description.state}"
    if description.reason:
        message += f": {description.reason}"
    return Incident(
        entity=description.entity,
        name=NO_ANSWER,
        system="driver",
        severity=FAILURE,
        remedy=advice.remedy,
        evidence={"state": description.state.value},
        extent=Extent(FAILURE, {}),
        message=message,
        action=advice.text,
        clears=f"when {what} answers again",
    )


def _of_missing(description: Description) -> Incident:
    return Incident(
        entity=description.entity,
        name=MISSING,
        system="driver",
        severity=FAILURE,
        remedy=Remedy.SERVICE,
        evidence={"state": MISSING},
        extent=Extent(FAILURE, {}),
        message="it was here, and is gone",
        action=(
            "Read the kernel log, and power-cycle the node. "
            f"If it is gone on purpose, run `dcgmi_py set --forget {shlex.quote(description.name)}`"
        ),
        clears="when it is back, or is forgotten",
    )


def of_gaps(entity: Entity, system: str, gaps: Mapping[int, Missing]) -> Incident:
    reasons = {FIELDS[field].metric: reason for field, reason in gaps.items()}
    listed = [f"{name} ({reason})" for name, reason in reasons.items()]
    action = "`dcgmi_py fields` shows what can be read. If this lasts, read the kernel log"
    if entity.kind == GPU:
        action += ", and reset the GPU"
    return Incident(
        entity=entity,
        name=_gap_name(system),
        system=system,
        severity=WARNING,
        remedy=Remedy.NONE,  # Nothing is known to be broken.
        evidence=reasons,
        extent=Extent(WARNING, dict.fromkeys(reasons, "missing")),
        is_quiet=set(gaps.values()) == {Missing.NO_SAMPLE},
        message=f"{system} cannot be judged: {', '.join(listed[:NAMED_GAPS])}",
        action=action,
        clears="when they can be read",
    )


def is_gap(incident: Incident) -> bool:
    return incident.name == _gap_name(incident.system)


def _gap_name(system: str) -> str:
    return f"no_{system}_data"


def as_drill(incident: Incident) -> Incident:
    return replace(
        incident,
        is_injected=True,
        since=None,
        message=f"{incident.message} (injected)",
        clears="when the injected value expires or is removed",
    )
