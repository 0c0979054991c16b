"""A whole simulated machine, built from a preset or a recording."""

import shutil
import time
from pathlib import Path

from hostengine.sim import SimulationError
from hostengine.sim.cards import Cards
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.host import add_host
from hostengine.sim.ports import add_adapters
from hostengine.sim.presets import DEFAULT_DRIVER, PRESETS
from hostengine.sim.recording import Recording, load
from hostengine.sim.tree import Tree
from hostengine.sim.world import (
    CONTROL_NODE,
    KERNEL_LOG,
    RECORDED,
    RECORDING,
    WORLD,
    SimulatedCard,
    World,
)

CURRENT = "simulated/current"


def prepare(state_dir: Path, source: str | Recording) -> tuple[Path, Path]:
    """Returns the engine's state folder and the host root for a preset or a recording.

    The machine is built on first use, and after that is as the last engine left it.
    """
    if isinstance(source, str) and source not in PRESETS:
        source = load(source)
    name = source if isinstance(source, str) else source.name
    folder = state_dir / "simulated" / name
    link = state_dir / CURRENT
    root = folder / "host"
    draft = folder / "draft"
    try:
        if not (root / WORLD).exists():
            shutil.rmtree(draft, ignore_errors=True)
            if isinstance(source, str):
                Machine.build(draft, PRESETS[source])
                SimulatedFabric(draft).build(source, DEFAULT_DRIVER)
                add_host(draft, source)
                add_adapters(Tree(draft), source)
            else:
                Machine.replay(draft, source)
            draft.rename(root)
        # This also refuses a damaged machine now, and not in each driver process.
        Machine(root).follow_host_reboot()
        SimulatedDaemons(root).install_tools()
        link.unlink(missing_ok=True)
        link.symlink_to(f"{name}/host")
    except OSError as error:
        raise SimulationError(f"cannot set up the simulated machine in {folder}: {error}") from None
    return folder, root


class Machine(Cards):
    @classmethod
    def build(cls, root: Path, models: list[str]) -> "Machine":
        machine = cls._empty(root, World())
        for model in models:
            machine.add(model)
        machine.load()
        return machine

    @classmethod
    def replay(cls, root: Path, recording: Recording) -> "Machine":
        Tree(root).write(RECORDING, recording.text)
        gpus = recording.gpus.values()
        is_persistent = any(gpu.text("persistence_mode") == "Enabled" for gpu in gpus)
        machine = cls._empty(root, World(library=recording.driver_version, is_persistent=is_persistent))
        with machine._changing() as world:
            for slot, gpu in enumerate(gpus):
                machine._plug(world, SimulatedCard(slot, gpu.uuid, RECORDED, fixed_address=gpu.address), gpu.device_id)
        machine.load()
        with machine._changing() as world:
            for card in world.cards:
                card.changed = []  # The bind in `load` noted a reset, which would hide the recorded errors.
        return machine

    @classmethod
    def _empty(cls, root: Path, world: World) -> "Machine":
        machine = cls(root)
        machine._tree.write(CONTROL_NODE, "")
        machine._tree.write(KERNEL_LOG, "")
        machine.set_boot_id()
        world.save(root)
        machine.install(world.library)
        return machine

    def follow_host_reboot(self) -> None:
        """The counters run on the monotonic clock, which starts again when the real host reboots."""
        if self.world.loaded_at > time.monotonic():
            with self._changing() as world:
                world.restart_counters()

    def set_init_time(self, seconds: float | None) -> None:
        with self._changing() as world:
            world.init_s = seconds

    def write_sysfs(self, path: str, text: str) -> None:
        if not (self.root / path).resolve().is_relative_to(self.root.resolve() / "sys"):
            raise SimulationError(f"{path!r} is not in the simulated sysfs: give a path that starts with sys/")
        self._tree.write(path, text)

    def set_root(self, is_root: bool) -> None:
        with self._changing() as world:
            world.is_root = is_root
