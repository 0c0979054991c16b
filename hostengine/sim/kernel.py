"""The simulated kernel: changes the world and its sysfs tree, in the order that Linux and the driver do.

A process holds a device by keeping a shared flock on its node, so that its death lets go as it would for real.
"""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

from hostengine.hotplug.write import reserved_for
from hostengine.sim import SimulationError
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.modelled_gpu import ModelledGpu
from hostengine.sim.pcie import add_card
from hostengine.sim.presets import MODELS
from hostengine.sim.recording import RecordedGpu, Recording, load
from hostengine.sim.tree import DEVICES, Tree
from hostengine.sim.world import (
    CONTROL_NODE,
    LIBRARY,
    MAX_SLOTS,
    RECORDED,
    RECORDING,
    WORLD,
    SimulatedCard,
    World,
)

MODULE_VERSION = "proc/driver/nvidia/version"
RECHECK_S = 0.5  # How often a blocked unbind looks for open handles, as in the real driver.


class Kernel:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._tree = Tree(root)
        self._daemons = SimulatedDaemons(root)

    @cached_property
    def recording(self) -> Recording | None:
        path = self.root / RECORDING
        return load(path) if path.exists() else None

    def recorded(self, card: SimulatedCard) -> RecordedGpu | None:
        return self.recording.gpus[card.address] if card.model == RECORDED and self.recording else None

    @property
    def world(self) -> World:
        try:
            return World.load(self.root)
        except (ValueError, TypeError, KeyError):
            raise SimulationError(
                f"{self.root / WORLD} is damaged: delete {self.root.parent} to start afresh"
            ) from None

    def address_of(self, slot: int) -> str:
        return self.world.card(slot).address

    def driver_of(self, card: SimulatedCard) -> str | None:
        link = self.root / _device(card) / "driver"
        return link.readlink().name if link.is_symlink() else None

    def set_boot_id(self) -> None:
        self._tree.write("proc/sys/kernel/random/boot_id", str(uuid.uuid4()))

    def add(self, model: str, slot: int | None = None, known_as: str | None = None) -> SimulatedCard:
        """Plug in a card: a new one, unless its UUID is given. The driver binds it, if it is loaded."""
        with self._changing() as world:
            taken = {card.slot for card in world.cards}
            if slot is None:
                slot = next(n for n in count() if n not in taken)
            if slot in taken or not 0 <= slot < MAX_SLOTS:
                raise SimulationError(f"slot {slot} is not free: there are slots 0 to {MAX_SLOTS - 1}")
            kind = MODELS[model]
            address = kind.addresses[slot] if slot < len(kind.addresses) else None
            card = SimulatedCard(slot, known_as or f"GPU-{uuid.uuid4()}", model, fixed_address=address)
            self._plug(world, card, kind.device_id)
            if "shared_memory" in kind.features:
                sizes = {"MemTotal": kind.memory_mib, "MemFree": kind.memory_mib - 9000}
                sizes["MemAvailable"] = kind.memory_mib - 6000
                self._tree.write("proc/meminfo", "\n".join(f"{name}: {1024 * mib} kB" for name, mib in sizes.items()))
            return card

    def remove(self, slot: int, timeout_s: float) -> None:
        if self.world.card(slot).minor is not None:
            self.unbind(slot, timeout_s)
        with self._changing() as world:
            card = world.card(slot)
            world.cards.remove(card)
            self._tree.remove_device(card.address)

    def bind(self, slot: int, driver: str = "nvidia") -> None:
        with self._changing() as world:
            card = world.card(slot)
            if card.minor is not None or self.driver_of(card):
                raise SimulationError(f"slot {slot} has a driver, or is still being unbound: unbind it first")
            if driver != "nvidia":
                self._tree.link_driver(card.address, driver)
            elif other := self._reserved_for(card):
                raise SimulationError(f"the driver_override of slot {slot} keeps it for {other}")
            elif world.module:
                self._bind(world, card)
            else:
                raise SimulationError("the nvidia module is not loaded")

    def unbind(self, slot: int, timeout_s: float) -> None:
        """Wait until nothing holds the card. After a timeout it stays half unbound, and this can be called again."""
        with self._changing() as world:
            card = world.card(slot)
            if card.minor is None and not self.driver_of(card):
                raise SimulationError(f"slot {slot} has no driver")
            self._unlink(card)
        deadline = time.monotonic() + timeout_s
        while True:
            with self._changing() as world:
                card = world.card(slot)
                if not card.leaving or not (self.is_held(card.node) or self._daemons.holding(card.node)):
                    self._drop(world, card)
                    return
            if time.monotonic() > deadline:
                raise SimulationError(f"slot {slot} is still held after {timeout_s:g} s: unbind again to wait on")
            time.sleep(RECHECK_S)

    def load(self) -> None:
        with self._changing() as world:
            if world.module or not world.library:
                raise SimulationError("the module is already loaded" if world.module else "no driver is installed")
            self._tree.write("sys/module/nvidia/initstate", "coming")
            self._tree.write("sys/module/nvidia/version", world.library)
            if not self.recording:  # A report does not say which kind of module it had.
                self._tree.write(MODULE_VERSION, f"NVRM version: NVIDIA UNIX Open Kernel Module  {world.library}")
            world.module = world.library
            world.restart_counters()
            self._log(world, f"NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  {world.module}")
            for card in world.cards:
                if not self.driver_of(card) and not self._reserved_for(card):
                    self._bind(world, card)
        self._tree.write("sys/module/nvidia/initstate", "live")

    def unload(self) -> None:
        with self._changing() as world:
            if not world.module:
                raise SimulationError("the module is not loaded")
            if self.is_held(CONTROL_NODE):
                raise SimulationError("module nvidia is in use: end any job, and run `dcgmi_py set --detach-driver`")
            if daemons := [name for card in world.cards for name in self._daemons.holding(card.node)]:
                raise SimulationError(f"module nvidia is in use by the daemon {daemons[0]}")
            self._tree.write("sys/module/nvidia/initstate", "going")
            world.module = None
            for card in world.cards:
                if card.minor is not None:
                    self._unlink(card)
                    self._drop(world, card)
            shutil.rmtree(self.root / "sys/module/nvidia")
            (self.root / MODULE_VERSION).unlink(missing_ok=True)

    def install(self, version: str | None) -> None:
        with self._changing() as world:
            world.library = version
        if version:
            self._tree.write(LIBRARY, version)
        else:
            (self.root / LIBRARY).unlink(missing_ok=True)

    def upgrade(self, version: str) -> None:
        if self.world.module:
            self.unload()
        self.install(version)
        SimulatedFabric(self.root).upgrade_manager(version)
        self.load()

    def log(self, text: str) -> None:
        with self._changing() as world:
            self._log(world, text)

    def is_held(self, node: str = CONTROL_NODE) -> bool:
        return self._tree.is_held(node)

    @contextmanager
    def _changing(self) -> Iterator[World]:
        with open(self.root / "world.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            world = self.world
            # Store the energy so far, so that a change such as a new power limit counts only from now on.
            for card in world.cards:
                if card.model != RECORDED:
                    sensors = ModelledGpu(world, card, 0)
                    card.energy = (sensors.uptime_s, sensors.energy_mj)
            yield world
            world.save(self.root)

    def _log(self, world: World, text: str) -> None:
        world.lines_logged += 1
        self._tree.log(world.lines_logged, text)

    def _plug(self, world: World, card: SimulatedCard, device_id: int | None) -> None:
        if any(other.address == card.address for other in world.cards):
            raise SimulationError(f"another card has slot {card.slot}'s address, {card.address}: give another --slot")
        world.cards = sorted([*world.cards, card], key=lambda other: other.slot)
        add_card(self._tree, card, device_id)
        if world.module:
            self._bind(world, card)

    def _bind(self, world: World, card: SimulatedCard) -> None:
        card.minor = self._free_minor(world, card)
        card.reset()
        world.links_made += 1
        self._place_node(card)
        world.save(self.root)  # NVML knows of the card before sysfs shows it.
        link = self.root / _link(card)
        hard_link = self.root / f"links/{world.links_made}"
        for path in (link, hard_link):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../../devices/{card.address}")
        # In sysfs each bind has a new inode. A disk would reuse the old one, unless a hard link keeps it taken.
        os.link(link, hard_link, follow_symlinks=False)
        self._tree.link_driver(card.address, "nvidia")
        recorded = self.recorded(card)
        name = recorded.text("product_name") if recorded else MODELS[card.model].name
        self._tree.write(
            f"{_proc(card)}/information",
            f"Model: \t {name} (simulated)\nGPU UUID: \t {card.uuid}\nDevice Minor: \t {card.minor}",
        )

    def _reserved_for(self, card: SimulatedCard) -> str | None:
        return reserved_for(f"{self.root}/{_device(card)}")

    def _free_minor(self, world: World, card: SimulatedCard) -> int:
        """The lowest, except that recorded numbers are kept for their own cards."""
        taken = {other.minor for other in world.cards}
        recorded = self.recorded(card)
        if recorded and recorded.minor is not None and recorded.minor not in taken:
            return recorded.minor
        if self.recording:
            taken |= {gpu.minor for gpu in self.recording.gpus.values()}
        return next(n for n in count() if n not in taken)

    def _place_node(self, card: SimulatedCard) -> None:
        if card.faults.get("out_of_reach"):
            (self.root / card.node).unlink(missing_ok=True)
        else:
            self._tree.write(card.node, "", replace=False)

    def _unlink(self, card: SimulatedCard) -> None:
        card.leaving = card.minor is not None
        (self.root / _link(card)).unlink(missing_ok=True)
        (self.root / _device(card) / "driver").unlink(missing_ok=True)

    def _drop(self, world: World, card: SimulatedCard) -> None:
        if card.leaving:
            card.minor = None
            card.leaving = False
            card.persistence = None
            world.save(self.root)
            shutil.rmtree(self.root / _proc(card))


def _device(card: SimulatedCard) -> str:
    return f"{DEVICES}/{card.address}"


def _link(card: SimulatedCard) -> str:
    return f"sys/bus/pci/drivers/nvidia/{card.address}"


def _proc(card: SimulatedCard) -> str:
    return f"proc/driver/nvidia/gpus/{card.address}"
