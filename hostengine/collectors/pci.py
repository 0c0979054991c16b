"""The PCIe links from each GPU, NVSwitch and RDMA adapter up to the root.

An entity is one link with both of its ends, and has the address of the device at the lower end. All of this can be read
with no driver, and so also while that is detached or hung.
"""

import time
from collections.abc import Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple, cast

from hostengine.collectors.deadline import DeadlineReader
from hostengine.collectors.polled import PolledCollector
from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import Field, Missing, Value, declare_field
from hostengine.core.host import parse_bus_id
from hostengine.core.records import Record
from hostengine.core.registry import Found
from hostengine.core.remembered import MISSING
from hostengine.core.view import NodeView
from hostengine.engine import Engine
from hostengine.hotplug import acs, aer, pci_bus, pci_links
from hostengine.hotplug.pci_bus import Device
from hostengine.hotplug.pci_links import Link
from hostengine.rules import (
    AFTER_HOLD,
    AT_LEAST,
    FAILURE,
    WARNING,
    Advice,
    Clearing,
    Evidence,
    Remedy,
    Violation,
    declare_cause,
    declare_needed_by_gpus,
    expect_count,
    expect_field,
    gpu,
    rule,
)
from hostengine.rules.causes import same_entity, same_key

PCI = "pci"
ACS_S = 60  # Between two reads of ACS, each of which is many transactions with the switch.


class Role(NamedTuple):
    """What a link is for."""

    is_gpus_own: bool  # NVML reads that link together with the GPU's load, and the GPU's rules judge it.
    carries_data: bool  # An NVSwitch's link only manages it.
    gpus: tuple[str, ...]  # The bus ids of those that it serves.
    below: tuple[str, ...]  # The addresses of all else that is reached through it.


class Read(NamedTuple):
    """The counters of a link are read apart from the rest, as they still answer when the device does not."""

    link: Entity
    inode: int  # A device that is found anew does not wait for a read of the old one.
    is_of_counters: bool


CORRECTABLE = declare_field(8100, "PCI_AER_CORRECTABLE_TOTAL", "AERCO", PCI, "PCIe errors that were corrected")
NONFATAL = declare_field(8101, "PCI_AER_NONFATAL_TOTAL", "AERNF", PCI, "PCIe errors that cost one transaction")
FATAL = declare_field(8102, "PCI_AER_FATAL_TOTAL", "AERFA", PCI, "PCIe errors that made the link unreliable")
WIDTH = declare_field(8103, "PCI_LINK_WIDTH", "PLNKW", PCI, "Lanes in use, but for a GPU's own link", keeps_best=True)
GENERATION = declare_field(8104, "PCI_LINK_GEN", "PLNKG", PCI, "Generation in use, likewise", keeps_best=True)
ROLE = Record[Role](declare_field(8105, "PCI_ROLE", "", PCI, "What the link is for", type="record"))
REDIRECTING = Record[tuple[str, ...]](
    declare_field(8106, "PCI_ACS", "", PCI, "The switch's ports whose ACS defeats peer-to-peer", type="record")
)
COUNTERS = {CORRECTABLE: aer.CORRECTABLE, NONFATAL: aer.NONFATAL, FATAL: aer.FATAL}
OF_DEVICE = (WIDTH, GENERATION, REDIRECTING.id)


class PciCollector(PolledCollector):
    name = PCI

    def __init__(self, engine: Engine, root: Path) -> None:
        super().__init__(engine, root)
        self._bus: list[Device] = []
        self._endpoints: list[Device] = []
        self._links: dict[str, Link] = {}  # By address, as are the next three.
        self._roles: dict[str, Role] = {}
        self._widths: dict[str, int | None] = {}  # As of this scan.
        self._redirecting: dict[str, tuple[float, tuple[str, ...]]] = {}  # With the time of the read.
        self._peer_ports: list[Device] = []
        self._found: list[Found] = []
        self._deadline = DeadlineReader[Read, dict[int, Value]](f"collector/{PCI}")

    def find(self) -> list[Found]:
        bus = pci_bus.devices(self.root)
        endpoints = [device for device in bus if device.is_gpu or device.is_nvswitch or pci_links.is_adapter(device)]
        if bus != self._bus or endpoints != self._endpoints:
            self._lay_out(bus, endpoints)
        self._widths = {}
        return self._found

    def read_all(self, wanted: Mapping[Entity, list[Field]]) -> dict[Entity, dict[int, Value]]:
        values: dict[Entity, dict[int, Value]] = {}
        parts: dict[Read, list[Field]] = {}
        for link, fields in wanted.items():
            values[link] = self.read_fields(link, [field for field in fields if field.id == ROLE.id])  # It is no file.
            inode = self._links[link.key].device.inode
            parts[Read(link, inode, True)] = [field for field in fields if field.id in COUNTERS]
            parts[Read(link, inode, False)] = [field for field in fields if field.id in OF_DEVICE]
        reads = {read: partial(self.read_fields, read.link, fields) for read, fields in parts.items() if fields}
        results = self._deadline.read_all(reads)
        for read in reads:
            values[read.link] |= results.get(read) or {field.id: Missing.TIMED_OUT for field in parts[read]}
        return values

    def read(self, entity: Entity, field: Field) -> Value:
        link = self._links[entity.key]
        value: object
        if field.id in COUNTERS:
            value = aer.count(link, COUNTERS[field.id])
        elif field.id == WIDTH:
            value = self._width(link.device)
        elif field.id == GENERATION:
            value = pci_links.read_generation(link.device) if self._width(link.device) else None
        elif field.id == ROLE.id:
            value = self._roles[entity.key]
        else:
            value = self._redirecting_ports(link.device)
        return Missing.NOT_SUPPORTED if value is None else cast(Value, value)

    def _lay_out(self, bus: list[Device], endpoints: list[Device]) -> None:
        remembered = self._engine.node.definitions.remembered.values()
        switches = {row.entity.key for row in remembered if row.collector == PCI and row.must_stay}
        links = pci_links.links_above(endpoints, bus, switches)
        between_peers = pci_links.ports_between_peers(endpoints)
        self._bus = bus
        self._endpoints = endpoints
        self._links = {link.device.address: link for link in links}
        self._roles = {link.device.address: _role(link, links) for link in links}
        self._peer_ports = [device for device in bus if device.address in between_peers]
        self._redirecting = {}
        self._found = [_found(link, self._roles[link.device.address]) for link in links]

    def _width(self, device: Device) -> int | None:
        if device.address not in self._widths:
            is_readable = not device.is_gpu and pci_bus.is_awake(device)
            self._widths[device.address] = pci_links.read_width(device) if is_readable else None
        return self._widths[device.address]

    def _redirecting_ports(self, switch: Device) -> tuple[str, ...] | None:
        now = time.monotonic()
        read_at, redirecting = self._redirecting.get(switch.address, (-inf, ()))
        if now - read_at >= ACS_S:
            ports = [port for port in self._peer_ports if port.parents[0] == switch.address]
            if ports and acs.is_needed(self.root, switch, self._bus):
                ports = []
            if not all(map(pci_bus.is_awake, ports)):
                return None
            redirecting = tuple(port.address for port in ports if acs.redirects(port))
            self._redirecting[switch.address] = (now, redirecting)
        return redirecting


def _role(link: Link, links: list[Link]) -> Role:
    return Role(
        is_gpus_own=link.device.is_gpu,
        carries_data=not all(device.is_nvswitch for device in link.serves),
        gpus=tuple(parse_bus_id(device.address) or device.address for device in link.serves if device.is_gpu),
        below=tuple(other.device.address for other in links if link.device.address in other.device.parents),
    )


def _found(link: Link, role: Role) -> Found:
    return Found(
        Entity(PCI, link.device.address),
        # The loss of a GPU, an NVSwitch or a port is a failure already. That of a switch is the one cause of several.
        must_stay=bool(role.gpus) and len(link.serves) > 1,
        # New hardware can shift the addresses, and a link must not be held to the best of the one that was there.
        model=f"{link.device.model} below {link.port.address if link.port else 'the root'}",
        keeps_best=True,
        below=frozenset([*role.gpus, *role.below, *(device.address for device in link.serves)]),
    )


# The rules.

link_rule = partial(rule, "pcie", kind=PCI)

RESEAT = "Reseat the card and check its riser and cables"
RESEAT_OR_FORGET = Advice(Remedy.SERVICE, f"{RESEAT}. If this is on purpose, run `dcgmi_py set --forget`")


@link_rule((WIDTH, ROLE.id), Clearing("when the link is as wide as it was"), reopens_on_change=False)
def pcie_link_narrowed(e: Evidence) -> Violation | None:
    """A failure if an adapter's or a PCIe switch's link is narrower than it has been. A warning for an NVSwitch's."""
    role = e.record(ROLE)
    if role.is_gpus_own or not _is_narrowed(e):
        return None
    message = f"the PCIe link is x{e[WIDTH]}, and has been x{e.best(WIDTH):g}"
    return Violation(FAILURE if role.carries_data else WARNING, message, RESEAT_OR_FORGET)


@link_rule(
    (GENERATION, WIDTH, ROLE.id),
    Clearing("when the link is as fast as it was"),
    reopens_on_change=False,
)
def pcie_link_slowed(e: Evidence) -> Violation | None:
    """A warning if such a link is slower than it has been. Above GPUs, only while one of them is under load."""
    role = e.record(ROLE)
    if role.is_gpus_own:
        return None
    best = e.best(GENERATION) or 0
    is_slow = e[GENERATION] < best and not _is_narrowed(e)
    if role.gpus:  # The load is read at another moment than the link, so one sample could mislead.
        is_slow = e.is_confirmed("slow", is_slow and (e.was_raised or _is_under_load(e)))
    if not is_slow:
        return None
    return Violation(WARNING, f"the PCIe link is at Gen{e[GENERATION]}, and has been at Gen{best:g}", RESEAT_OR_FORGET)


@link_rule((), AFTER_HOLD, counters=[CORRECTABLE], reopens_on_change=False, limits={"errors_a_minute": 100})
def pcie_corrected_errors(e: Evidence) -> Violation | None:
    """A warning if the two ends of a link correct over 100 errors a minute."""
    # PCIe allows one bad bit in 10^12, which at Gen5 x16 is 31 errors a minute in each direction.
    errors = e.rise([CORRECTABLE])
    if errors <= e.limits["errors_a_minute"] * e.history.window_s / 60:
        return None
    advice = Advice(Remedy.SERVICE, f"{RESEAT}, if this goes on")
    return Violation(WARNING, e.describe_rise(errors, "corrected PCIe errors"), advice)


@link_rule((), AFTER_HOLD, counters=[NONFATAL])
def pcie_nonfatal_errors(e: Evidence) -> Violation | None:
    """A warning if either end of a link counts an error that cost a transaction."""
    errors = e.rise([NONFATAL])
    if not errors:
        return None
    advice = Advice(Remedy.SERVICE, f"The kernel log has the details. {RESEAT}, if this returns")
    return Violation(WARNING, e.describe_rise(errors, "uncorrected, non-fatal PCIe errors"), advice)


@link_rule((), AFTER_HOLD, counters=[FATAL])
def pcie_fatal_errors(e: Evidence) -> Violation | None:
    """A failure if either end of a link counts a fatal error."""
    errors = e.rise([FATAL])
    if not errors:
        return None
    advice = Advice(Remedy.REBOOT, "Drain the node and reboot it. If this returns, reseat the card and check its riser")
    return Violation(FAILURE, e.describe_rise(errors, "fatal PCIe errors"), advice)


@link_rule([REDIRECTING.id], Clearing("within a minute after ACS is turned off"))
def pcie_acs_redirects(e: Evidence) -> Violation | None:
    """A warning if ACS sends a GPU's traffic with a peer on its PCIe switch through the CPU, on bare metal."""
    ports = ", ".join(e.record(REDIRECTING))
    if not ports:
        return None
    e.note("ports", ports)
    message = f"ACS at {ports} sends peer-to-peer traffic through the CPU, which slows GPUDirect"
    text = "Turn ACS off in the BIOS, or with `setpci -s PORT ECAP_ACS+6.w=0000`. Keep it if devices must be isolated"
    return Violation(WARNING, message, Advice(Remedy.SERVICE, text))


def _is_narrowed(e: Evidence) -> bool:
    return e[WIDTH] < (e.best(WIDTH) or 0)


def _is_under_load(e: Evidence) -> bool:
    """A board with several GPUs slows its own switch's link while they idle. Other links keep their speed."""
    states = [e.node.latest(Entity(GPU, bus_id), gpu.PSTATE, e.now) for bus_id in e.record(ROLE).gpus]
    return not states or any(not isinstance(state, str) and state <= gpu.SLOWEST_WORKING_PSTATE for state in states)


def _role_of(node: NodeView, link: Entity) -> Role | None:
    role = node.record(link, ROLE, node.sampled_at(link, ROLE.id))
    return None if isinstance(role, Missing) else role


def _serves(node: NodeView, link: Entity, other: Entity) -> bool:
    role = _role_of(node, link)
    return same_key(node, link, other) or (role is not None and other.key in (*role.gpus, *role.below))


def _gpus_served(node: NodeView, link: Entity) -> tuple[str, ...]:
    """A GPU's own link has that GPU's address."""
    role = _role_of(node, link)
    return (parse_bus_id(link.key) or link.key, *(role.gpus if role else ()))


def was_below(node: NodeView, switch: Entity, address: str | None) -> bool:
    remembered = node.definitions.remembered.get(switch.path)
    return remembered is not None and address in remembered.below


def _is_shared_or_adapters(e: Evidence) -> bool:
    role = e.record(ROLE)
    return role.carries_data and not role.is_gpus_own and e.get(WIDTH) is not None


declare_needed_by_gpus(PCI, _gpus_served)
declare_cause(GPU, "pcie_narrowed", ["pcie_slowed"], where=same_entity)
declare_cause(PCI, MISSING, where=lambda node, switch, other: was_below(node, switch, other.key))
declare_cause(PCI, "pcie_corrected_errors", ["pcie_replays"], where=same_key)
declare_cause(PCI, "pcie_fatal_errors", ["pcie_corrected_errors", "pcie_nonfatal_errors"], where=_serves)

expect_count(PCI, "links of adapters and PCIe switches", counts=_is_shared_or_adapters, reads=[ROLE.id, WIDTH])
expect_field("width", WIDTH, AT_LEAST)
expect_field("generation", GENERATION, AT_LEAST, when=_is_under_load, reads=[ROLE.id])
