"""Which incidents call for a repair, and for which remedy."""

from collections.abc import Iterable

from hostengine.core.entity import GPU
from hostengine.core.remedy import Remedy
from hostengine.modules.repair.stored import WHOLE_NODE, Cure, Fault, Signature
from hostengine.rules import FAILURE, Incident

CHECK = "check"  # The kind of entity.
CHECKS = "checks"  # The system.
MISSING_DATA = ("host_unreadable",)  # Failures that are about the engine's view, and not about the node.
ADVICE = ("recovery_action", "xid_154")  # The rules that pass on what the driver asks for.
FABRIC_MANAGER = "fabric-manager"
IMEX = "imex"
# The daemon behind a GPU's own incident, by rule. The driver's recovery action names no other than IMEX.
_SERVICES = {"nvlink_fabric": FABRIC_MANAGER, **dict.fromkeys(ADVICE, IMEX)}


def is_real(incident: Incident) -> bool:
    return not incident.is_injected and not incident.is_quiet and incident.group is None


def is_check(incident: Incident) -> bool:
    return incident.system == CHECKS or (incident.entity is not None and incident.entity.kind == CHECK)


def calls_for_repair(incident: Incident, repair_warnings: bool) -> bool:
    if not is_real(incident) or incident.name in MISSING_DATA:
        return False
    if incident.severity is FAILURE:
        return True
    return repair_warnings and incident.remedy is Remedy.RESET and not is_check(incident)


def cure_of(incident: Incident, service: str | None) -> Cure:
    """`service` is the daemon that its entity stands for, if any."""
    entity = incident.entity
    if is_check(incident):
        return Cure(Remedy.NONE, WHOLE_NODE)
    if incident.remedy is Remedy.RESTART_SERVICE:
        name = service or _SERVICES.get(incident.rule)
        return Cure(Remedy.RESTART_SERVICE, name) if name else Cure(Remedy.SERVICE, WHOLE_NODE)
    if incident.remedy is Remedy.RESET and entity and entity.kind == GPU:
        return Cure(Remedy.RESET, entity.key)
    return Cure(incident.remedy, WHOLE_NODE)


def strength(remedy: Remedy) -> int:
    return list(Remedy).index(remedy)


def causes(faults: Iterable[Fault]) -> list[Fault]:
    """Those that no other explains, the worst first. The driver's advice says least of what is wrong."""
    unexplained = (each for each in faults if not each.is_effect)
    return sorted(unexplained, key=lambda each: (-strength(each.cure.remedy), each.rule in ADVICE))


def is_covered(fault: Fault, known: Iterable[Signature]) -> bool:
    """One failure of a device often raises several incidents, seconds apart. Only a greater need is news."""
    for entity, rule, remedy in known:
        is_same = entity == fault.entity and (entity is not None or rule == fault.rule)
        if is_same and strength(fault.cure.remedy) <= strength(remedy):
            return True
    return False


def summary(faults: Iterable[Fault]) -> str:
    worst, *others = causes(faults)
    return f"{worst.message} (and {len(others)} more)" if others else worst.message
