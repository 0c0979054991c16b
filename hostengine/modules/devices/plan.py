"""Chooses how to reset, by nvidia-smi's manual and Fabric Manager's guide. It only decides."""

from collections.abc import Collection, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from hostengine.core.errors import Code, Refusal
from hostengine.hotplug.daemons import DAEMONS, MANAGER, PERSISTENCED, SUBNET_MANAGER, VGPU_MANAGER, RunBy
from hostengine.hotplug.holders import Census
from hostengine.modules.devices.stored import HandedOver, Stopped

# Compute capabilities, as the field has them.
AMPERE = 8 << 16
ADA = AMPERE + 9
PASSED_THROUGH = 1
VGPU_GUEST = 2


class Switches(StrEnum):
    NONE = auto()
    VOLTA = auto()
    AMPERE = auto()
    HOPPER = auto()  # Or later.


class Method(StrEnum):
    PCI = auto()  # Unbind, PCI function reset and bind. The other GPUs go on reporting.
    NAMED = auto()  # nvidia-smi -r -i
    ALL = auto()  # nvidia-smi -r, which also resets the switches.


class Card(NamedTuple):
    """What is known of a GPU."""

    is_sick: bool = False  # Lost or hung.
    capability: int | None = None
    virtual_mode: int | None = None
    has_links: bool = False
    links_up: int = 0
    is_persistent: bool = False


class Situation(NamedTuple):
    cards: Mapping[str, Card]  # Those that are bound, by bus id.
    census: Census
    switches: Switches = Switches.NONE
    has_fabric_error: bool = False
    has_guests: bool = False  # Virtual machines have some of the GPUs, or share the switches.
    smi_obstacle: str | None = None
    has_driver_container: bool = False
    can_pause_pods: bool = False


class ResetPlan(NamedTuple):
    bus_ids: tuple[str, ...]
    method: Method
    reason: str
    stops: Stopped = Stopped()
    pauses_pods: bool = False

    @property
    def needs_idle_node(self) -> bool:
        return self.method is Method.ALL or any(DAEMONS[name].serves_jobs for name in self.stops.services)


def plan_reset(bus_ids: Collection[str], whole_node: bool, situation: Situation) -> ResetPlan:
    """Raises a Refusal if there is no way."""
    cards = [situation.cards[bus_id] for bus_id in bus_ids or situation.cards]
    _refuse_guests(cards)
    method, reason = _method(cards, whole_node, situation)
    if method is not Method.PCI and situation.smi_obstacle:
        raise Refusal(Code.NOT_SUPPORTED, f"{reason}, but {situation.smi_obstacle}")
    if method is Method.ALL and situation.has_guests:
        raise Refusal(Code.NOT_SUPPORTED, f"{reason}, but virtual machines may be using the GPUs or their switches")
    targets = tuple(sorted(situation.cards if method is Method.ALL else set(bus_ids)))
    holding = _daemons_holding(targets, situation.census)
    # One that is not running is started afterwards, unless only its container could do that.
    is_manager_beyond_reach = situation.has_driver_container and MANAGER.name not in situation.census.daemons
    if method is Method.NAMED:  # Fabric Manager lets go of a GPU when nvidia-smi asks it to.
        holding.pop(MANAGER.name, None)
    elif method is Method.ALL and situation.switches is not Switches.NONE and not is_manager_beyond_reach:
        holding[MANAGER.name] = situation.census.daemons.get(MANAGER.name, RunBy.SYSTEMD)
    return _with_stops(ResetPlan(targets, method, reason), holding, situation)


def plan_hand_over(bus_id: str, situation: Situation, is_fabric_shared: bool) -> ResetPlan:
    """The daemons make way as for a reset on the PCI bus. Raises a Refusal if they cannot."""
    plan = ResetPlan((bus_id,), Method.PCI, "the card goes to a virtual machine")
    if bus_id not in situation.cards:
        return plan
    holding = _daemons_holding(plan.bus_ids, situation.census)
    running = situation.census.daemons
    if MANAGER.name in holding or (MANAGER.name in running and not is_fabric_shared):
        advice = "stop it to pass the whole board through, or run it in its shared NVSwitch mode"
        raise Refusal(Code.NOT_SUPPORTED, f"Fabric Manager has this GPU in one fabric with the host's: {advice}")
    if VGPU_MANAGER.name in running:
        raise Refusal(Code.NOT_SUPPORTED, f"{VGPU_MANAGER.program} runs, and its guests may be using the card")
    return _with_stops(plan, holding, situation)


def plan_take_back(bus_id: str, away: HandedOver, situation: Situation) -> ResetPlan:
    """Daemons look for GPUs as they start. None is restarted that jobs need, or that `nvidia-smi -pm` can tell."""
    plan = ResetPlan((bus_id,), Method.PCI, "the card returns from a virtual machine")
    if bus_id in situation.cards:  # The engine ended after the bind.
        return plan
    services = {name for name in away.daemons if situation.census.daemons.get(name) is RunBy.SYSTEMD}
    services -= {name for name in services if DAEMONS[name].serves_jobs}
    if not situation.smi_obstacle:
        services.discard(PERSISTENCED.name)
    return plan._replace(stops=Stopped(frozenset(services)), pauses_pods=away.had_pods and situation.can_pause_pods)


def _daemons_holding(bus_ids: Collection[str], census: Census) -> dict[str, RunBy]:
    return {
        process.daemon.daemon.name: process.daemon.by
        for process in census.processes
        if process.daemon and not set(process.bus_ids).isdisjoint(bus_ids)
    }


def _with_stops(plan: ResetPlan, holding: dict[str, RunBy], situation: Situation) -> ResetPlan:
    targets = plan.bus_ids
    holding.pop(SUBNET_MANAGER.name, None)
    persistent = [bus_id for bus_id, card in situation.cards.items() if card.is_persistent]
    # Turning persistence mode off frees one GPU, whoever runs the daemon. But that needs an answer from the GPU.
    can_turn_off = not situation.smi_obstacle and not any(situation.cards[bus_id].is_sick for bus_id in targets)
    if can_turn_off:
        holding.pop(PERSISTENCED.name, None)
        persistent = [bus_id for bus_id in persistent if bus_id in targets]
    elif PERSISTENCED.name not in holding or situation.smi_obstacle:
        persistent = []

    pods = [name for name, by in holding.items() if by is RunBy.POD]
    if pods and not situation.can_pause_pods:
        advice = "run the engine with `--scheduler kubernetes`, or take that pod off the node"
        raise Refusal(Code.NOT_SUPPORTED, f"the pod of {pods[0]} holds the GPU: {advice}")
    services = {name: by for name, by in holding.items() if name not in pods}
    return plan._replace(stops=stops_of(services, persistent, situation.switches), pauses_pods=bool(pods))


def stops_of(services: Mapping[str, RunBy], persistent: Collection[str], switches: Switches) -> Stopped:
    """Raises a Refusal for a daemon that could not be started again."""
    for name, by in services.items():
        program = DAEMONS[name].program
        if name == VGPU_MANAGER.name:
            raise Refusal(Code.NOT_SUPPORTED, f"{program} serves virtual machines, and is never stopped")
        if by is RunBy.DRIVER_CONTAINER:
            where = "the GPU Operator's driver container, where the engine cannot restart it"
            raise Refusal(Code.NOT_SUPPORTED, f"{program} has to stop, and belongs to {where}: reboot the node")
        if by is not RunBy.SYSTEMD:
            unit = DAEMONS[name].unit
            raise Refusal(Code.NOT_SUPPORTED, f"{program} has to stop, and is not run by systemd's unit {unit}")
    owes_reset = MANAGER.name in services and switches is Switches.HOPPER
    return Stopped(frozenset(services), frozenset(persistent), owes_reset)


def _refuse_guests(cards: Collection[Card]) -> None:
    for card in cards:
        is_ampere = card.capability is not None and AMPERE <= card.capability < ADA
        if card.virtual_mode == VGPU_GUEST or (card.virtual_mode == PASSED_THROUGH and is_ampere):
            kind = "a vGPU" if card.virtual_mode == VGPU_GUEST else "a passed-through Ampere GPU"
            raise Refusal(Code.NOT_SUPPORTED, f"a guest cannot reset {kind}: restart the virtual machine")


def _method(cards: Collection[Card], whole_node: bool, situation: Situation) -> tuple[Method, str]:
    switches = situation.switches
    if whole_node:
        return Method.ALL, "all GPUs are to be reset together"
    if switches is not Switches.NONE and situation.has_fabric_error:
        return Method.ALL, "after an error of the whole fabric, all GPUs and switches are reset together"
    is_old = any(card.has_links and (card.capability or AMPERE) < AMPERE for card in cards)
    if is_old or switches is Switches.VOLTA:
        return Method.ALL, "before Ampere, GPUs with NVLinks are reset together"
    if switches is Switches.AMPERE and MANAGER.name not in situation.census.daemons:
        return Method.ALL, "without Fabric Manager, Ampere GPUs are reset together with their switches"
    if switches is not Switches.NONE or any(card.has_links for card in cards):
        return Method.NAMED, "a GPU with NVLinks is reset by nvidia-smi"
    return Method.PCI, "a GPU without NVLinks is reset on the PCI bus"
