"""The simulated host's CPUs and memory controllers, and their faults."""

import argparse
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from hostengine.sim import SimulationError
from hostengine.sim.tree import Tree

CPUS = "sys/devices/system/cpu"
CONTROLLERS = "sys/devices/system/edac/mc"
THREADS = 4  # In each socket. A real one has far more, which would only slow the simulator's start.

XEON_PRESETS = ("h100", "a100", "h100-nvl", "b200", "l40s")
MACHINE_CHECKS = {
    "corrected": "mce: [Hardware Error]: CPU 1: Machine Check: 0 Bank 7: 8c00004000010090",
    "uncorrected": "mce: [Hardware Error]: CPU 1: Machine Check Exception: 7 Bank 1: bd80000000100134",
}


def add_host(root: Path, preset: str) -> None:
    tree = Tree(root)
    if preset in XEON_PRESETS:
        add_xeons(tree)
    elif preset == "gb200":
        add_graces(tree)
    else:
        _add_sockets(tree, [0])
    if preset == "vgpu":
        _describe_xeon(tree, "fpu hypervisor")


def add_xeons(tree: Tree) -> None:
    _add_sockets(tree, [0, 1])
    _describe_xeon(tree, "fpu")
    for cpu in range(2 * THREADS):
        counters = {"package_throttle_count": 0, "package_throttle_total_time_ms": 0}
        _write_all(tree, f"{CPUS}/cpu{cpu}/thermal_throttle", counters)
    for socket in (0, 1):
        sensor = {"name": "coretemp", "temp1_label": f"Package id {socket}", "temp1_input": 48_000}
        _write_all(tree, f"sys/class/hwmon/hwmon{socket}", sensor | {"temp1_max": 90_000, "temp1_crit": 100_000})
        name = f"Intel_10nm Socket#{socket} IMC#0"
        _write_all(tree, f"{CONTROLLERS}/mc{socket}", {"mc_name": name, "size_mb": 2**20, "ce_count": 0, "ue_count": 0})


def add_graces(tree: Tree) -> None:
    _add_sockets(tree, [36, 2364])
    tree.write("sys/devices/soc0/soc_id", "jep106:036b:0241")
    for socket in (0, 1):
        zone = {"device/description": f"Thermal Zone Skt{socket} TJMax", "temp": 45_000}
        zone |= {"trip_point_0_type": "critical", "trip_point_0_temp": 104_500}
        _write_all(tree, f"sys/class/thermal/thermal_zone{socket}", zone)
        meter = {"power1_oem_info": f"CPU Power Socket {socket}", "power1_average": 82_000_000}
        _write_all(tree, f"sys/class/hwmon/hwmon{socket}/device", meter)


def count_memory_errors(root: Path, controller: int, kind: str, count: int) -> None:
    name = "ce_count" if kind == "corrected" else "ue_count"
    _add_to(root, f"{CONTROLLERS}/mc{controller}/{name}", count, f"there is no memory controller {controller}")


def throttle(root: Path, socket: int, seconds: int) -> None:
    refusal = f"there is no socket {socket} that counts its throttling"
    for cpu in _cpus_of(socket):
        _add_to(root, f"{CPUS}/cpu{cpu}/thermal_throttle/package_throttle_count", 1, refusal)
        _add_to(root, f"{CPUS}/cpu{cpu}/thermal_throttle/package_throttle_total_time_ms", 1000 * seconds, refusal)


def remove_socket(root: Path, socket: int) -> None:
    if not (root / CPUS / f"cpu{socket * THREADS}").exists():
        raise SimulationError(f"there is no socket {socket}")
    for cpu in _cpus_of(socket):
        shutil.rmtree(root / CPUS / f"cpu{cpu}")
    left = sorted(int(folder.name.removeprefix("cpu")) for folder in root.glob(f"{CPUS}/cpu[0-9]*"))
    Tree(root).write(f"{CPUS}/online", ",".join(map(str, left)))


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    errors = add(
        "memory-errors",
        "count errors on one of the host's memory controllers",
        lambda machine, given: count_memory_errors(machine.root, given.controller, given.kind, given.count),
    )
    errors.add_argument("controller", metavar="CONTROLLER", type=_number)
    errors.add_argument("kind", choices=MACHINE_CHECKS)
    errors.add_argument("count", metavar="COUNT", type=_number)
    check = add("machine-check", "log a machine check", lambda machine, given: machine.log(MACHINE_CHECKS[given.kind]))
    check.add_argument("kind", choices=MACHINE_CHECKS)
    heat = add(
        "throttle-cpu",
        "count a time for which heat has slowed a socket",
        lambda machine, given: throttle(machine.root, given.socket, given.seconds),
    )
    heat.add_argument("socket", metavar="SOCKET", type=_number)
    heat.add_argument("seconds", metavar="SECONDS", type=_number)
    remove = add("remove-cpu", "take a socket away", lambda machine, given: remove_socket(machine.root, given.socket))
    remove.add_argument("socket", metavar="SOCKET", type=_number)


def _number(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 9 digits")
    return int(text)


def _cpus_of(socket: int) -> range:
    return range(socket * THREADS, (socket + 1) * THREADS)


def _add_sockets(tree: Tree, package_ids: list[int]) -> None:
    for socket, package_id in enumerate(package_ids):
        for cpu in _cpus_of(socket):
            tree.write(f"{CPUS}/cpu{cpu}/topology/physical_package_id", str(package_id))
            tree.write(f"{CPUS}/cpu{cpu}/cpufreq/scaling_cur_freq", "3100000")
    tree.write(f"{CPUS}/online", f"0-{len(package_ids) * THREADS - 1}")


def _describe_xeon(tree: Tree, flags: str) -> None:
    tree.write("proc/cpuinfo", f"vendor_id\t: GenuineIntel\nmodel name\t: Intel Xeon (simulated)\nflags\t\t: {flags}")


def _write_all(tree: Tree, folder: str, files: Mapping[str, object]) -> None:
    for name, value in files.items():
        tree.write(f"{folder}/{name}", str(value))


def _add_to(root: Path, name: str, amount: int, refusal: str) -> None:
    if not (root / name).exists():
        raise SimulationError(refusal)
    Tree(root).write(name, str(int((root / name).read_text()) + amount))
