"""`hostengine-sim`: does to the simulated machine what operators, jobs and faults do to a real one."""

import argparse
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from dcgmi_py.locations import default_state_dir
from hostengine.hotplug.daemons import DAEMONS
from hostengine.sim import SimulationError, fleet, host, pcie, ports, vfio
from hostengine.sim.daemons import MODES, SimulatedDaemons
from hostengine.sim.fabric import IMEX_ACTIONS, MANAGER_ACTIONS, SWITCH_ACTIONS, SXID_WORDS, SimulatedFabric
from hostengine.sim.faults import FAULTS
from hostengine.sim.machine import CURRENT, Machine
from hostengine.sim.mig import parse_layout
from hostengine.sim.presets import MODELS, PRESETS
from hostengine.sim.tree import Tree
from hostengine.sim.world import COMMAND_LOG, WORLD

UNBIND_S = 60

Arguments = argparse.Namespace


def main() -> None:
    arguments = _parser().parse_args()
    state_dir = Path(getattr(arguments, "state_dir", default_state_dir(simulated=True)))
    root = state_dir / CURRENT
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if arguments.run is fleet.run:
            fleet.run(state_dir.absolute(), arguments.nodes, arguments.port, arguments.preset, arguments.fault_after)
            return
        if not (root / WORLD).exists():
            raise SimulationError(f"there is no simulated machine in {root.parent}: start `hostengine --simulate`")
        outcome = arguments.run(Machine(root.resolve()), arguments)
        print(f"simulated: {outcome or 'done'}")
    except (SimulationError, OSError) as error:
        sys.exit(f"hostengine-sim: {error}")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--state-dir", metavar="DIR", default=argparse.SUPPRESS, help="as given to the engine")
    parser = argparse.ArgumentParser(
        prog="hostengine-sim", description="Changes the machine of `hostengine --simulate`.", parents=[common]
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, help: str, run: Callable[[Machine, Arguments], str | None]) -> argparse.ArgumentParser:
        verb, *operands = name.split()
        command = commands.add_parser(verb, help=help, description=help, parents=[common])
        command.set_defaults(run=run)
        for operand in operands:
            command.add_argument(operand.lower(), metavar=operand, type=_OPERANDS[operand])
        return command

    add("status", "list the driver and the cards, with their slots", _status)
    add("unbind SLOT", "unbind a card, waiting for its holders", _unbind)
    bind = add("bind SLOT", "bind a card to a driver", lambda machine, given: machine.bind(given.slot, given.driver))
    bind.add_argument("--driver", choices=["nvidia", "vfio-pci"], default="nvidia")
    plug = add("add", "plug a new card into the first free slot", _add)
    plug.add_argument("--slot", type=_whole_number, help="use this slot")
    plug.add_argument("--model", choices=MODELS, help="default: that of the first card")
    add("remove SLOT", "unbind a card and pull it out", lambda machine, given: machine.remove(given.slot, UNBIND_S))
    add("lose SLOT", "make every call on a GPU fail", lambda machine, given: machine.set_fault(given.slot, "lost"))
    add("hang SLOT", "make every call on a GPU block", lambda machine, given: machine.set_fault(given.slot, "hang"))
    add(
        "crash SLOT",
        "make every call on a GPU crash its caller",
        lambda machine, given: machine.set_fault(given.slot, "crash"),
    )
    fault = add(
        "fault SLOT FAULT VALUE",
        "give a GPU a fault",
        lambda machine, given: machine.set_value(given.slot, given.fault, given.value),
    )
    fault.epilog = "\n".join(f"{name:<20}{meaning}" for name, meaning in FAULTS.items())
    fault.formatter_class = argparse.RawDescriptionHelpFormatter
    answer = "give a GPU a number for an NVML_FI_* field, or for an nvmlDeviceGet* call that it lacks"
    add(
        "answer SLOT SOURCE VALUE",
        answer,
        lambda machine, given: machine.set_value(given.slot, given.source, given.value),
    )
    add("heal SLOT", "undo lose, hang, crash and every fault", lambda machine, given: machine.heal(given.slot))
    add(
        "reset SLOT",
        "reset a GPU that nothing holds, as nvidia-smi -r does",
        lambda machine, given: machine.reset(given.slot),
    )
    xid = add("xid SLOT CODE", "raise an XID", _xid)
    xid.add_argument("--only", choices=["nvml", "kernel-log"], help="default: in both")
    xid.add_argument("--pid", metavar="N", type=_OPERANDS["VALUE"], help="the process that the kernel's line names")
    xid.add_argument("--program", metavar="NAME", help="that process's name")
    xid.add_argument("--detail", metavar="TEXT", default="simulated", help="the rest of the line")
    add(
        "log TEXT",
        "write a record to the kernel's log, such as 'NVRM: ...'",
        lambda machine, given: machine.log(given.text),
    )
    add(
        "write PATH TEXT",
        "write a file of the simulated sysfs, such as sys/class/thermal/thermal_zone0/temp",
        lambda machine, given: machine.write_sysfs(given.path, given.text),
    )
    add(
        "pcie-link ADDRESS GENERATION WIDTH",
        "train the PCIe link above an adapter, an NVSwitch or a PCIe switch",
        lambda machine, given: pcie.train_link(Tree(machine.root), given.address, given.generation, given.width),
    )
    aer = add("aer ADDRESS SEVERITY VALUE", "count correctable, nonfatal or fatal PCIe errors", _aer)
    aer.add_argument("--kind", metavar="NAME", help="as the kernel names it, such as SDES. Default: BadTLP or DLP")
    add(
        "acs SWITCH",
        "turn ACS on or off in the PCIe switches",
        lambda machine, given: pcie.set_acs(Tree(machine.root), given.switch),
    )
    add("power-limit SLOT WATTS", "set the power limit, as nvidia-smi -pl does", _power_limit)
    add(
        "mig SLOT LAYOUT",
        "divide a GPU: off, empty, or as in 3g.40gb:3,1g.10gb",
        lambda machine, given: machine.set_layout(given.slot, given.layout),
    )
    add(
        "persistence SWITCH",
        "turn persistence mode on or off",
        lambda machine, given: machine.set_persistent(given.switch),
    )
    add(
        "root SWITCH",
        "whether NVML takes its caller for root: on or off",
        lambda machine, given: machine.set_root(given.switch),
    )
    add("job SLOT", "hold a GPU open until Ctrl-C", _job)
    add("guest SLOT", "hold a card's IOMMU group open until Ctrl-C, as a virtual machine does", _guest)
    member = add("iommu-add SLOT", "add a function of the card, or another device, to its IOMMU group", _iommu_add)
    member.add_argument("--kind", choices=vfio.KINDS, default="audio", help="default: audio")
    add(
        "init SECONDS",
        "make nvmlInit take this long, or `hang`",
        lambda machine, given: machine.set_init_time(given.seconds),
    )
    add(
        "upgrade VERSION",
        "unload the module, install this driver and load it",
        lambda machine, given: machine.upgrade(given.version),
    )
    add(
        "install VERSION",
        "replace the library, and leave the loaded module",
        lambda machine, given: machine.install(given.version),
    )
    sxid = add("sxid NVSWITCH CODE", "log an error of an NVSwitch, which are numbered from 0", _sxid)
    sxid.add_argument("--word", choices=SXID_WORDS, help="default: none, so that the table of SXIDs decides")
    nvswitch = add(
        "nvswitch NVSWITCH",
        "take an NVSwitch off the bus, put it back, or unbind it",
        lambda machine, given: SimulatedFabric(machine.root).change_switch(given.nvswitch, given.action),
    )
    nvswitch.add_argument("action", choices=SWITCH_ACTIONS)
    manager = add(
        "fabric-manager",
        "stop or start Fabric Manager, restart it in a mode, or install a version of it",
        lambda machine, given: SimulatedFabric(machine.root).change_manager(given.action),
    )
    manager.add_argument("action", type=_manager_action, help=f"{', '.join(MANAGER_ACTIONS)} or a version")
    imex = add(
        "imex",
        "stop IMEX, or restart it with this state of the daemon or of its domain",
        lambda machine, given: SimulatedFabric(machine.root).change_imex(given.action),
    )
    imex.add_argument("action", metavar="STATE", choices=IMEX_ACTIONS, help=", ".join(IMEX_ACTIONS))
    daemons = add(
        "daemons",
        "have the driver's daemons hold the GPUs, under systemd or the GPU Operator, or stand aside as at first",
        lambda machine, given: SimulatedDaemons(machine.root).set_mode(given.mode),
    )
    daemons.add_argument("mode", choices=MODES)
    daemon = add("daemon", "start or stop one of those daemons", _daemon)
    daemon.add_argument("name", metavar="NAME", choices=DAEMONS, help=", ".join(DAEMONS))
    daemon.add_argument("action", choices=["start", "stop"])
    add("commands", "list what the host's systemctl and nvidia-smi were asked", _commands)
    add("uninstall", "remove the library", lambda machine, given: machine.install(None))
    add("unload", "unload the module, as rmmod does", lambda machine, given: machine.unload())
    add("load", "load the installed module, as modprobe does", lambda machine, given: machine.load())
    help = "run several engines until Ctrl-C, of which one gets a fault"
    many = commands.add_parser("fleet", help=help, description=help, parents=[common])
    many.set_defaults(run=fleet.run)
    many.add_argument("--nodes", metavar="N", type=_whole_number, default=16, help="default: 16")
    many.add_argument("--port", type=int, default=5601, help="of the first node (default 5601)")
    many.add_argument("--preset", choices=PRESETS, default="h100", help="default: h100")
    many.add_argument("--fault-after", metavar="SECONDS", type=_whole_number, default=60, help="default: 60")
    host.add_commands(add)
    ports.configure(add("port SLOT", "change the InfiniBand adapter mlx5_SLOT", _port))
    return parser


def _status(machine: Machine, arguments: Arguments) -> str:
    world = machine.world
    lines = [f"library {world.library or 'not installed'}, module {world.module or 'not loaded'}"]
    if world.init_s != 0:
        lines.append("nvmlInit hangs" if world.init_s is None else f"nvmlInit takes {world.init_s:g} s")
    for card in world.cards:
        if card.leaving:
            state = "leaving"
        else:
            state = machine.driver_of(card) or "unbound"
            if card.fault:
                state += f" {card.fault}"
        state += "".join(f" {name}={value}" for name, value in card.faults.items() if value)
        lines.append(f"slot {card.slot:<2}  {card.address}  {card.uuid}  {card.model:<8}  {state}")
    return "\n".join(lines)


def _daemon(machine: Machine, arguments: Arguments) -> None:
    daemons = SimulatedDaemons(machine.root)
    (daemons.start if arguments.action == "start" else daemons.stop)(arguments.name)


def _commands(machine: Machine, arguments: Arguments) -> str:
    path = machine.root / COMMAND_LOG
    return f"these have run:\n{path.read_text().rstrip()}" if path.exists() else "none has run"


def _port(machine: Machine, arguments: Arguments) -> None:
    ports.run(Tree(machine.root), arguments.slot, arguments.action, arguments.value)


def _unbind(machine: Machine, arguments: Arguments) -> str:
    start = time.monotonic()
    machine.unbind(arguments.slot, UNBIND_S)
    return f"slot {arguments.slot} is unbound, after {time.monotonic() - start:.1f} s"


def _add(machine: Machine, arguments: Arguments) -> str:
    present = [card.model for card in machine.world.cards if card.model in MODELS]
    model = arguments.model or next(iter(present or MODELS))
    card = machine.add(model, arguments.slot)
    return f"{card.uuid} is in slot {card.slot}"


def _xid(machine: Machine, arguments: Arguments) -> None:
    machine.raise_xid(
        arguments.slot, arguments.code, arguments.only, arguments.pid, arguments.program, arguments.detail
    )


def _sxid(machine: Machine, arguments: Arguments) -> None:
    for line in SimulatedFabric(machine.root).sxid_lines(arguments.nvswitch, arguments.code, arguments.word):
        machine.log(line)


def _manager_action(text: str) -> str:
    return text if text in MANAGER_ACTIONS else _version(text)


def _aer(machine: Machine, arguments: Arguments) -> None:
    tree = Tree(machine.root)
    if arguments.severity == "fatal" and (line := pcie.line_for_fatal_error(tree, arguments.address)):
        machine.log(line)
    else:
        pcie.count_errors(tree, arguments.address, arguments.severity, arguments.kind, arguments.value)


def _job(machine: Machine, arguments: Arguments) -> None:
    with machine.job(arguments.slot):
        print(f"simulated: holding slot {arguments.slot} until Ctrl-C", flush=True)
        signal.pause()


def _guest(machine: Machine, arguments: Arguments) -> None:
    with vfio.SimulatedVfio(machine.root).guest(machine.address_of(arguments.slot)):
        print(f"simulated: a virtual machine has slot {arguments.slot} until Ctrl-C", flush=True)
        signal.pause()


def _iommu_add(machine: Machine, arguments: Arguments) -> str:
    return vfio.SimulatedVfio(machine.root).add_to_group(machine.address_of(arguments.slot), arguments.kind)


def _power_limit(machine: Machine, arguments: Arguments) -> None:
    machine.configure(arguments.slot, {"power_limit_mw": arguments.watts * 1000})


def _layout(text: str) -> list[tuple[str, int]] | None:
    try:
        return parse_layout(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _matching(pattern: str, what: str, text: str) -> str:
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
    return text


def _whole_number(text: str) -> int:
    return int(_matching(r"[0-9]{1,4}", "a whole number from 0 to 9999", text))


def _seconds(text: str) -> float | None:
    if text == "hang":
        return None
    return float(_matching(r"[0-9]{1,4}(\.[0-9]+)?", "a number of seconds or `hang`", text))


def _version(text: str) -> str:
    return _matching(r"[0-9]{3}(\.[0-9]{1,3}){0,2}", "a driver version such as 595.45.04", text)


_OPERANDS: dict[str, Callable[[str], object]] = {
    "SLOT": _whole_number,
    "NVSWITCH": _whole_number,
    "CODE": lambda text: int(_matching("[0-9]{1,5}", "a whole number from 0 to 99999", text)),
    "WATTS": _whole_number,
    "FAULT": lambda text: _matching("|".join(FAULTS), f"one of {', '.join(FAULTS)}", text),
    "SOURCE": lambda text: _matching(r"(nvmlDeviceGet|NVML_FI_)\w+", "an nvmlDeviceGet* or NVML_FI_* name", text),
    "VALUE": lambda text: int(_matching("[0-9]{1,9}", "a whole number of at most 9 digits", text)),
    "TEXT": str,
    "PATH": str,
    "ADDRESS": str,
    "SEVERITY": str,
    "GENERATION": _whole_number,
    "WIDTH": _whole_number,
    "SWITCH": lambda text: _matching("on|off", "on or off", text) == "on",
    "LAYOUT": _layout,
    "SECONDS": _seconds,
    "VERSION": _version,
}
