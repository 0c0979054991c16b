"""What somebody should act on, which is what the alerts are made from.

That is each incident, but for drills, acknowledged ones, and those that follow from another fault or from planned
work. A card that has left its driver unasked and a missing module raise no incident, and are added.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hostengine.core import problems
from hostengine.core.entity import GPU, State
from hostengine.core.node import Node
from hostengine.core.states import DriverState
from hostengine.modules.devices import RESETS
from hostengine.modules.health import Health
from hostengine.rules import FAILURE, Incident, Severity

REBIND = "Find out what unbound the card with `dcgmi_py events`, and run `dcgmi_py set --bind` on it"
LOAD_DRIVER = "Install or load the driver. `dcgmi_py discovery -l` says what the engine waits for"


class AlertCause(NamedTuple):
    bus_id: str | None  # Of a GPU's slot.
    severity: Severity
    rule: str
    advice: str
    entity: str | None = None  # The name of one that is no GPU. With neither, this is about the node.


def findings(node: Node, health: Health) -> list[AlertCause]:
    if node.definitions.is_driver_detached:
        return []
    found = [*_of_incidents(node, health), *_of_unbound_cards(node)]
    is_node_failed = any(not each.bus_id and not each.entity and each.severity is FAILURE for each in found)
    if _lacks_driver(node) and not is_node_failed:
        found.append(AlertCause(None, FAILURE, "no_driver", LOAD_DRIVER))
    return found


def _of_incidents(node: Node, health: Health) -> Iterator[AlertCause]:
    for incident in health.incidents.values():
        if incident.is_injected or incident.is_quiet:
            continue
        if health.acknowledgement(incident) or _follows_from_another(node, health, incident):
            continue
        if incident.name in problems.KINDS:
            # A slot's problem is given to its GPU, so that a dying card's alert goes on when it leaves the bus.
            yield AlertCause(incident.subject, incident.severity, incident.name, incident.action)
        elif not incident.entity:
            yield AlertCause(None, incident.severity, incident.rule, incident.action)
        elif incident.entity.kind == GPU:
            yield AlertCause(incident.entity.key, incident.severity, incident.rule, incident.action)
        else:
            yield AlertCause(
                None, incident.severity, incident.rule, incident.action, node.describe(incident.entity).name
            )


def _follows_from_another(node: Node, health: Health, incident: Incident) -> bool:
    cause = health.cause_of(incident)
    # The failures of one entity make one page anyway, which is to have the advice of each.
    if cause and not (incident.entity and incident.entity == cause.entity and incident.severity is FAILURE):
        return True
    if incident.name == "too_few_gpus":  # If enough slots are known, each that lacks its GPU is reported.
        return len(node.definitions.slots.keys() | node.host.cards.keys()) >= node.expected_gpus
    if incident.name == "no_answer" and incident.entity and incident.entity.kind == GPU:
        is_unusable = any(problem.kind == "driver_unusable" for problem in node.problems)
        return is_unusable and not any(gpu.state is State.OK for gpu in node.inventory.attached)
    return False


def _of_unbound_cards(node: Node) -> Iterator[AlertCause]:
    if node.host.module_state != "live":  # Without the module every card is unbound, and that is one fault.
        return
    with_problem = {problem.bus_id for problem in node.problems}
    for bus_id in _cards_in_use(node):
        was_monitored = node.occupant(bus_id) or node.inventory.in_slot(bus_id)
        if was_monitored and node.host.cards[bus_id] != "nvidia" and bus_id not in with_problem:
            yield AlertCause(bus_id, FAILURE, "gpu_unbound", REBIND)


def _lacks_driver(node: Node) -> bool:
    if node.supervisor.status.state is not DriverState.WAITING:
        return False
    if not node.definitions.slots and not node.host.cards:
        return True
    return node.host.module_state != "live" and bool(_cards_in_use(node))


def _cards_in_use(node: Node) -> list[str]:
    """Those that are neither passed through to a virtual machine nor unbound on request."""
    boot = node.definitions.boot
    asked_for = boot.released | boot.changing_driver | node.definitions.rows(RESETS).keys()
    cards = node.host.cards.items()
    return [bus_id for bus_id, driver in cards if "vfio" not in (driver or "") and bus_id not in asked_for]
