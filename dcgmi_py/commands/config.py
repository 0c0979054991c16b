"""Show, set or enforce power limits, clocks and modes."""

from __future__ import annotations

import argparse
from contextlib import suppress

from dcgmi_py import Client, Refused
from dcgmi_py.arguments import add_dcgmi_json, add_format, add_group, comma_list, number, require, whole_number
from dcgmi_py.exits import Exit, Failure, exiting_with
from dcgmi_py.output import (
    common,
    counted,
    explain_differences,
    note,
    print_columns,
    print_json,
    print_tree,
    reason_text,
    tree_row,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dcgmi_py.types import Config, Settings

EXAMPLE = "dcgmi_py config --set -P 400"
COMPUTE_MODES = {"default": "Unrestricted", "prohibited": "Prohibited", "exclusive_process": "E. Process"}
# Each row's setting, and its index if the setting is a pair. Rows with no setting are dcgmi's, and never supported.
ROWS = {
    "Compute Mode": ("compute_mode", None),
    "ECC Mode": ("ecc_mode", None),
    "Sync Boost": (None, None),
    "Memory Application Clock": ("application_clocks_mhz", 0),
    "SM Application Clock": ("application_clocks_mhz", 1),
    "Locked SM Clocks": ("locked_clocks_mhz", None),
    "Power Limit": ("power_limit_w", None),
    "Power Profile": (None, None),
    "Persistence Mode": ("persistence_mode", None),
}
COLUMNS = ("Field", "Current", "Target")


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("--set", action="store_true", help="make these settings on every GPU of the group, or on none")
    action("--get", action="store_true", help="show the current and the target values")
    action("--enforce", action="store_true", help="make the targets' settings again")
    action("--clear", action="store_true", help="forget the targets, and leave the GPUs as they are")
    add_group(parser)
    add = parser.add_argument
    add("-i", "--gpus", metavar="GPUS", type=comma_list, help="with --set: these GPUs, in place of a group")
    add("-P", "--powerlimit", metavar="WATTS", type=number, help="for each GPU")
    add("-a", "--appclocks", metavar="MEM,SM", type=_pair, help="application clocks in MHz; 0,0 is the default")
    add("--lockclocks", metavar="MIN,MAX", type=_pair, help="hold the SM clock in this range of MHz; 0,0 frees it")
    add("-c", "--compmode", type=int, choices=[0, 1, 2], help="unrestricted, prohibited or exclusive process")
    add("-e", "--eccmode", type=int, choices=[0, 1], help="from the next reboot on")
    add("--persistence", type=int, choices=[0, 1], help="keep the driver's state while no program has the GPU")
    for flags in (("-s", "--syncboost"), ("-o", "--workloadpowerprofile"), ("-w", "--workloadpowerprofileaction")):
        add(*flags, dest="unsupported", help=argparse.SUPPRESS)
    add("-v", "--verbose", action="store_true", help="with --get: one table for each GPU")
    add_dcgmi_json(parser)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    if arguments.unsupported is not None:
        raise Failure(Exit.NOT_SUPPORTED, "sync boost and workload power profiles cannot be set")
    settings = _settings(arguments)
    require(arguments.set == bool(settings), "--set needs a setting such as -P 400, and only --set takes one")
    require(not arguments.gpus or (arguments.set and not arguments.group), "-i goes with --set, and not with -g")
    if arguments.clear:
        client.forget_config(arguments.group)
        print("The targets are forgotten. The GPUs keep their settings.")
        _name_declared(client, arguments.group)
        return
    with exiting_with(detached=Exit.NOT_CONFIGURED):
        if arguments.gpus:
            configs = _set_on(client, arguments.gpus, settings)
        elif arguments.set:
            configs = client.set_config(arguments.group, settings)
        elif arguments.get:
            configs = client.group_config(arguments.group)
        else:
            configs = client.enforce_config(arguments.group)
            _name_those_without_target(client, arguments.group, configs)
    if arguments.format == "json":
        print_json(configs)
    elif arguments.get:
        _show(configs, client.group(arguments.group)["name"], arguments)
    else:
        print(f"Configuration successfully {'set' if arguments.set else 'enforced'}.")
    if arguments.get:
        _note_declared(configs)
    for config in configs:
        if config["reset_required"]:
            note(f"the new ECC mode of GPU {config['gpu']} waits for a reset or a reboot.")
        lacking = [name for name in config["drift"] if name in config["declared"]]
        drifted = [name for name in config["drift"] if name not in lacking]
        if lacking:
            note(f"GPU {config['gpu']} lacks its declared {', '.join(lacking)}: `dcgmi_py health --node` says why.")
        if drifted:
            note(f"GPU {config['gpu']} has drifted from its target in {', '.join(drifted)}: see --enforce.")


def _name_declared(client: Client, group: int) -> None:
    with suppress(Refused):  # As when no GPU is attached.
        _note_declared(client.group_config(group))


def _note_declared(configs: list[Config]) -> None:
    names = dict.fromkeys(name for config in configs for name in config["declared"])
    if names:
        note(f"these are declared in the engine's configuration file, and change only there: {', '.join(names)}.")


def _name_those_without_target(client: Client, group: int, enforced: list[Config]) -> None:
    numbers = {str(config["gpu"]) for config in enforced}
    for entity in client.group(group)["entities"]:
        kind, _, number = entity.partition(":")
        if kind == "gpu" and number not in numbers:
            note(f"GPU {number} has no target, so nothing was enforced on it.")


def _settings(arguments: argparse.Namespace) -> Any:
    compute_mode = None if arguments.compmode is None else list(COMPUTE_MODES)[arguments.compmode]
    given = {
        "power_limit_w": arguments.powerlimit,
        "application_clocks_mhz": arguments.appclocks,
        "locked_clocks_mhz": arguments.lockclocks,
        "compute_mode": compute_mode,
        "ecc_mode": None if arguments.eccmode is None else bool(arguments.eccmode),
        "persistence_mode": None if arguments.persistence is None else bool(arguments.persistence),
    }
    return {name: value for name, value in given.items() if value is not None}


def _set_on(client: Client, gpus: list[str], settings: Settings) -> list[Config]:
    group = client.create_group("config -i", gpus)["id"]
    try:
        return client.set_config(group, settings)
    finally:
        client.delete_group(group)  # Targets are stored for each GPU, so they outlive the group.


def _pair(text: str) -> list[int]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers with a comma between them")
    return [whole_number(part.strip()) for part in text.split(",")]


def _show(configs: list[Config], name: str, arguments: argparse.Namespace) -> None:
    if arguments.verbose:
        tables = {f"GPU ID: {config['gpu']}": [config] for config in configs}
    else:
        tables = {f"Group of {counted(len(configs), 'GPU')}": configs}
    for title, members in tables.items():
        rows = [_row(label, members) for label in ROWS]
        if arguments.json:
            print_tree([name, title], {row[0]: tree_row(COLUMNS, row) for row in rows})
        else:
            print(f"{name}: {title}")
            print_columns([COLUMNS, *rows])
            explain_differences(cell for row in rows for cell in row)


def _row(label: str, configs: list[Config]) -> list[str]:
    setting, part = ROWS[label]
    current = common(_cell(config, "current", setting, part) for config in configs)
    target = common(_cell(config, "target", setting, part) for config in configs)
    return [label, current, target]


def _cell(config: Any, side: str, setting: str | None, part: int | None) -> str:
    value = config[side].get(setting)
    if value is None:
        if side == "target":
            return "Not Specified"
        if setting == "locked_clocks_mhz":
            return "Not Readable"
        return reason_text(config["missing"].get(setting, "not_supported"))
    if isinstance(value, bool):
        return "Enabled" if value else "Disabled"
    if isinstance(value, list):
        return ",".join(map(str, value)) if part is None else str(value[part])
    return COMPUTE_MODES.get(value) or f"{value:g}"
