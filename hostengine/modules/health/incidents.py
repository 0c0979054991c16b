"""An incident, and those that do not come from a rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hostengine.core.declared import Fault
from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.inventory import Gpu
from hostengine.core.problems import Problem
from hostengine.core.xids import meaning
from hostengine.modules.health.rules import FAILURE, WARNING

XID_WARNING_S = 3600

_PROBLEMS = {
    "slot_empty": "Reseat or replace the card. If it is gone on purpose, run `dcgmi_py set --forget-slot`",
    "too_few_gpus": "Find the missing GPU with `dcgmi_py discovery -l -a` and lspci, and bind, reseat or replace it",
    "driver_unusable": "Mend the cause that is named. The engine attaches by itself once it can",
    "host_unreadable": "Give the engine access to the host's sys/ and proc/",
    "reset_unfinished": "Look at `dcgmi_py holders` and the kernel log. If the card stays away, reboot the node",
    "library_mismatch": "Finish the upgrade: drain the node, detach the driver, load the new module and attach",
}


@dataclass
class Incident:
    gpu: Gpu | None
    rule: str
    system: str
    severity: str
    message: str
    action: str
    clears: str
    evidence: Mapping[str, Value] = field(default_factory=dict)
    mark: str = ""  # What an acknowledgement holds for.
    is_injected: bool = False
    since: float | None = None  # In Unix seconds.
    held_until: float = 0
    is_quiet: bool = False  # Too ordinary for the journal.

    @property
    def id(self) -> str:
        return f"{self.gpu.id if self.gpu else 'node'}:{self.rule}{':injected' * self.is_injected}"

    @property
    def key(self) -> str:
        """As the id, but it lasts through a restart."""
        return f"{owner(self.gpu)}/{self.rule}{'/injected' * self.is_injected}"


def owner(gpu: Gpu | None) -> str:
    """By slot, since a GPU that is lost at the start has no UUID."""
    return gpu.binding.bus_id if gpu else "node"


def of_problem(problem: Problem) -> Incident:
    rule = f"{problem.kind}:{problem.bus_id}" if problem.bus_id else problem.kind
    evidence: dict[str, Value] = {"missing_gpus": problem.missing} if problem.missing else {"problem": problem.kind}
    action, clears = _PROBLEMS[problem.kind], "when it is repaired"
    return Incident(None, rule, "driver", FAILURE, problem.message, action, clears, evidence, mark=problem.message)


def of_sickness(gpu: Gpu) -> Incident:
    action = (
        "Drain the node, and read its XIDs with `dcgmi_py events`. If the GPU does not come back, reset it or reboot"
    )
    message, clears = f"the GPU is {gpu.state}: {gpu.reason}", "when the GPU answers again"
    return Incident(gpu, "no_answer", "driver", FAILURE, message, action, clears, {"state": gpu.state})


def of_gaps(gpu: Gpu, system: str, gaps: Mapping[int, Missing]) -> Incident:
    evidence: dict[str, Value] = {FIELDS[field].metric: reason for field, reason in gaps.items()}
    message = f"{system} cannot be judged: {', '.join(f'{name} ({why})' for name, why in list(evidence.items())[:3])}"
    action = "`dcgmi_py fields` shows what can be read. What needs root needs an engine that runs as root"
    incident = Incident(gpu, f"no_{system}_data", system, WARNING, message, action, "when they can be read", evidence)
    incident.mark, incident.is_quiet = " ".join(evidence), set(gaps.values()) == {Missing.NO_SAMPLE}
    return incident


def of_xid(gpu: Gpu, fault: Fault, may_be_cured: bool = False) -> Incident:
    code = int(fault.rule.removeprefix("xid_"))
    name, _, system, advice = meaning(code)
    message = f"XID {code}, {name}{f', {fault.count} times' if fault.count > 1 else ''}"
    clears = "when the GPU is detached, as it is for a reset, a rebind or a reboot"
    clears = clears if fault.severity == FAILURE else f"an hour after the last one, or {clears}"
    severity = WARNING if may_be_cured else fault.severity
    if severity != fault.severity:
        message += ". The driver asks for no recovery now, so the GPU may have been reset since"
    evidence: dict[str, Value] = {"xid": code, "count": fault.count, "last_time": fault.last}
    return Incident(
        gpu,
        fault.rule,
        system,
        severity,
        message,
        advice,
        clears,
        evidence,
        f"{fault.severity} {fault.count}",
        since=fault.since,
    )
