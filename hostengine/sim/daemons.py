"""The simulated host's daemons. Each is a folder in proc/, whose fd/ has the GPUs that it holds."""

import shlex
import shutil
import sys
from pathlib import Path

from dcgmi_py.fabric import COMM_LENGTH
from hostengine.hotplug.daemons import DAEMONS, OPERATOR_ROOT, PERSISTENCED
from hostengine.sim.tree import Tree
from hostengine.sim.world import World

# Above the kernel's limit, so no job has them. Each has two, so that a restart shows.
PIDS = {name: 4_194_399 + 2 * number for number, name in enumerate(DAEMONS)}
MODES = ("aside", "systemd", "operator")  # With the first they hold no GPU, so that the module can be unloaded at will.
MODE_FILE = "daemons"


class SimulatedDaemons:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree = Tree(root)

    @property
    def mode(self) -> str:
        path = self._root / MODE_FILE
        return path.read_text().strip() if path.exists() else MODES[0]

    @property
    def running(self) -> list[str]:
        return [name for name in DAEMONS if self._folders(name)]

    def set_mode(self, mode: str) -> None:
        self._tree.write(MODE_FILE, mode)
        self.install_tools()
        self.stop(PERSISTENCED.name)
        for name in self.running if mode == "aside" else [PERSISTENCED.name, *self.running]:
            self.start(name)

    def install_tools(self) -> None:
        """Under the GPU Operator, nvidia-smi is in the driver's container."""
        places = [f"{OPERATOR_ROOT}/usr/bin/nvidia-smi", "usr/bin/nvidia-smi"]
        used, unused = places if self.mode == "operator" else reversed(places)
        (self._root / unused).unlink(missing_ok=True)
        for path in (used, "usr/bin/systemctl"):
            words = [sys.executable, "-P", "-m", "hostengine.sim.tools", str(self._root.resolve()), Path(path).name]
            self._tree.install(path, f'exec {shlex.join(words)} "$@"')

    def start(self, name: str) -> None:
        """One that runs is started anew, with another pid."""
        daemon = DAEMONS[name]
        old = self._folders(name)
        pid = PIDS[name] + 1 if self._root / f"proc/{PIDS[name]}" in old else PIDS[name]
        folder = f"proc/{pid}"
        is_in_container = self.mode == "operator" or not daemon.unit
        cgroup = "kubepods.slice/simulated.scope" if is_in_container else f"system.slice/{daemon.unit}.service"
        self._tree.write("proc/2/comm", "kthreadd")
        self._tree.write(f"{folder}/status", "State:\tS (sleeping)\nPPid:\t1\nUid:\t0\t0\t0\t0")
        self._tree.write(f"{folder}/cgroup", f"0::/{cgroup}")
        self._tree.write(f"{folder}/maps", "")
        if is_in_container and daemon.host_folder:
            (self._root / daemon.host_folder).mkdir(parents=True, exist_ok=True)
            self._tree.link(f"{folder}/root", ".")  # A tree of files has no bind mounts.
        elif is_in_container:
            self._tree.link(f"{folder}/root", OPERATOR_ROOT)
        self._tree.write(f"{folder}/comm", daemon.program[:COMM_LENGTH])
        for ended in old:
            shutil.rmtree(ended)
        self.open_gpus(name)

    def stop(self, name: str) -> None:
        for folder in self._folders(name):
            shutil.rmtree(folder)

    def open_gpus(self, name: str) -> None:
        """All that are bound, and for nvidia-persistenced those in persistence mode."""
        if self.mode == "aside":
            return
        world = World.load(self._root)
        for folder in self._folders(name):
            (folder / "fd").mkdir(exist_ok=True)
            for card in world.cards:
                link = folder / f"fd/{card.slot}"
                link.unlink(missing_ok=True)
                if card.minor is not None and (name != PERSISTENCED.name or world.is_persistent_on(card)):
                    link.symlink_to(self._root.resolve() / card.node)

    def holding(self, node: str) -> list[str]:
        def holds(folder: Path) -> bool:
            return any(link.readlink().name == Path(node).name for link in folder.glob("fd/*"))

        return [name for name in DAEMONS if any(map(holds, self._folders(name)))]

    def _folders(self, name: str) -> list[Path]:
        folders = (self._root / f"proc/{pid}" for pid in (PIDS[name], PIDS[name] + 1))
        return [folder for folder in folders if folder.exists()]
