"""Gathers what the choice of a reset depends on."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from dcgmi_py import fabric
from dcgmi_py.kernel_files import read_text
from hostengine.core.entity import State
from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing, named
from hostengine.core.logged_faults import LOGGED_FAULTS
from hostengine.core.node import Node
from hostengine.core.records import LINKS
from hostengine.engine import Engine
from hostengine.hotplug.daemons import PERSISTENCED
from hostengine.hotplug.holders import Census
from hostengine.modules.devices.plan import Card, Situation, Switches
from hostengine.modules.devices.stored import FABRIC_LACKS_RESET
from hostengine.modules.devices.tools import NVIDIA_SMI, Installed, Tools

CAPABILITY = named("CUDA_COMPUTE_CAPABILITY")
VIRTUAL_MODE = named("VIRTUAL_MODE")
PERSISTENCE = named("PERSISTENCE_MODE")
FIELDS = (CAPABILITY, VIRTUAL_MODE, PERSISTENCE, LINKS.id)
OLDER_SWITCHES = {"0x1ac2": Switches.VOLTA, "0x1af1": Switches.AMPERE}  # By PCI device id.


async def observe(engine: Engine, tools: Tools, census: Census, can_pause_pods: bool) -> Situation:
    node = engine.node
    bus_ids = sorted(binding.bus_id for binding in node.host.bound)
    cards = await asyncio.gather(*(_card(engine, bus_id, census) for bus_id in bus_ids))
    smi = await asyncio.to_thread(tools.find, NVIDIA_SMI)
    faults = node.definitions.rows(LOGGED_FAULTS).values()
    has_fabric_error = any(fault.is_failure and fault.evidence.get("impact") == "fabric" for fault in faults)
    return Situation(
        cards=dict(zip(bus_ids, cards, strict=True)),
        census=census,
        switches=await find_switches(engine),
        has_fabric_error=has_fabric_error or node.definitions.value(FABRIC_LACKS_RESET),
        has_guests=has_guests(node),
        smi_obstacle=_smi_obstacle(smi),
        has_driver_container=bool(smi and smi.is_in_container),
        can_pause_pods=can_pause_pods,
    )


def has_guests(node: Node) -> bool:
    return node.is_fabric_shared or "vfio-pci" in (*node.host.cards.values(), *node.host.switches.values())


def _smi_obstacle(smi: Installed | None) -> str | None:
    if not smi:
        return "the host has no nvidia-smi"
    return None if smi.may_run else "nvidia-smi needs the engine to run as root"


async def find_switches(engine: Engine) -> Switches:
    """By the bus alone, so that it is also known while the driver is detached."""
    switches = engine.node.host.switches
    own = [address for address, driver in switches.items() if driver != "vfio-pci"]
    if own:
        return await asyncio.to_thread(_generation, engine.root, own[0])
    is_bridged = not switches and await asyncio.to_thread(_has_bridged_switches, engine.root)
    return Switches.HOPPER if is_bridged else Switches.NONE


def _generation(root: Path, address: str) -> Switches:
    with suppress(OSError):
        return OLDER_SWITCHES.get(read_text(f"{root}/sys/bus/pci/devices/{address}/device"), Switches.HOPPER)
    return Switches.HOPPER


def _has_bridged_switches(root: Path) -> bool:
    """A guest that was given such GPUs without their bridge has no Fabric Manager."""
    installed = (root / folder / "usr/bin" / fabric.FABRIC_MANAGER for folder in fabric.DRIVER_ROOTS)
    return fabric.may_have_switch_bridge(root) and any(path.exists() for path in installed)


async def _card(engine: Engine, bus_id: str, census: Census) -> Card:
    node = engine.node
    is_held = any(
        process.daemon and process.daemon.daemon is PERSISTENCED and bus_id in process.bus_ids
        for process in census.processes
    )
    gpu = node.inventory.in_slot(bus_id)
    if not gpu or not gpu.is_attached:
        return Card(is_persistent=is_held)
    values: dict[int, Any] = {field: node.latest(gpu.entity, field, node.parts.now) for field in FIELDS}
    if gpu.state is State.OK and not node.supervisor.is_suspended:
        with suppress(Refusal):
            values |= (await engine.requests.send(gpu, FIELDS)).values
    known = {field: value for field, value in values.items() if not isinstance(value, Missing)}
    return Card(
        is_sick=gpu.state is not State.OK,
        capability=known.get(CAPABILITY),
        virtual_mode=known.get(VIRTUAL_MODE),
        has_links=any(link.is_up or link.is_switched for link in known.get(LINKS.id, ())),
        links_up=sum(link.is_up is True for link in known.get(LINKS.id, ())),
        is_persistent=is_held or known.get(PERSISTENCE) == 1,
    )
