"""Watch and check the health of GPUs and of the whole node, and acknowledge incidents."""

from __future__ import annotations

import argparse
import sys

from dcgmi_py import Client
from dcgmi_py.arguments import add_dcgmi_json, add_format, group_named, number, require
from dcgmi_py.exits import Exit, exiting_with
from dcgmi_py.incidents import effects_of, owner_of, roots_of
from dcgmi_py.output import Row, print_json, print_table, print_tree, timestamp, tree, wrapped
from dcgmi_py.tenants import named_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Health, Incident

EXAMPLE = "dcgmi_py health -c --fail-on failure"
LETTERS = {
    "p": ["pcie"],
    "m": ["memory"],
    "i": ["inforom"],
    "t": ["thermal", "power"],
    "n": ["nvlink"],
    "d": ["driver"],
    "x": ["network"],
}
NAMES = {
    "pcie": "PCIe",
    "nvlink": "NVLINK",
    "memory": "Memory",
    "sm": "SM",
    "inforom": "InfoROM",
    "thermal": "Thermal",
    "power": "Power",
    "driver": "Driver",
    "network": "ConnectX",
}
# The rows of -f, as dcgmi has them. A switch's errors are in the system "nvlink" here.
FETCHED = {name: system for system, name in NAMES.items() if system != "network"}
FETCHED |= {"NvSwitch NF": "nvlink", "NvSwitch F": "nvlink", "ConnectX": "network"}
VERDICT_EXITS = {"healthy": 0, "warning": 3, "failure": 4}  # No error of the command itself has these codes.


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    letters = "watch: a all, or p PCIe, m memory, i InfoROM, t heat and power, n NVLink, d driver, x ports (default pm)"
    action("-s", "--set", metavar="LETTERS", nargs="?", const="pm", help=letters)
    action("-c", "--check", action="store_true", help="show the verdict and its incidents")
    action("--node", action="store_true", help="show the whole node's verdict, with each incident under its cause")
    action("-f", "--fetch", action="store_true", help="show which systems are watched")
    action("--clear", action="store_true", help="end the group's watch")
    action("--incidents", action="store_true", help="list every incident with its id, evidence and rule")
    action("--ack", metavar="INCIDENT", help="acknowledge an incident, by its id")
    add = parser.add_argument
    add("-g", "--group", metavar="ID", help="default all GPUs")
    add("-u", "--update-interval", metavar="SECONDS", type=number, default=5, help="with -s (default 5)")
    add("-m", "--max-keep-age", type=number, help=argparse.SUPPRESS)  # dcgmi's. No check needs a history.
    add("--note", default="", help="with --ack: why, for the journal")
    fail_on = "with -c or --node: exit with 4 for a failure, and with `warning` also with 3 for a warning"
    add("--fail-on", choices=["failure", "warning"], help=fail_on)
    add_dcgmi_json(parser)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    require(arguments.check or arguments.node or not arguments.fail_on, "--fail-on goes with -c or --node")
    require(not arguments.node or arguments.group is None, "--node takes no -g: check a group with -c")
    require(arguments.ack is not None or not arguments.note, "--note goes with --ack")
    with exiting_with(unknown_group=Exit.GENERIC_ERROR, not_configured=Exit.GENERIC_ERROR):
        group = group_named(arguments.group, Exit.GENERIC_ERROR) or 0
        if arguments.check:
            _check(client.health(group), arguments)
        elif arguments.node:
            _check(client.node_health(), arguments)
        elif arguments.fetch:
            _fetch(client, group, arguments)
        elif arguments.incidents:
            _list(client.incidents(), arguments.format)
        elif arguments.ack is not None:
            incident = client.acknowledge(arguments.ack, arguments.note)
            print(f"Incident {incident['id']} is acknowledged, until it clears or a new fault raises it again.")
        else:
            systems = [] if arguments.clear else _systems(arguments.set)
            client.set_health_watch(group, systems, interval_s=arguments.update_interval)
            print("Health monitor systems set successfully.")


def _systems(letters: str) -> list[str]:
    if letters == "a":
        return ["all"]
    is_valid = letters and len(set(letters)) == len(letters) and set(letters) <= LETTERS.keys()
    require(is_valid, f"-s takes a alone, or some of the letters {', '.join(LETTERS)}, each once, not {letters!r}")
    return [system for letter in letters for system in LETTERS[letter]]


def _fetch(client: Client, group: int, arguments: argparse.Namespace) -> None:
    watch = client.health_watch(group)
    if arguments.format == "json":
        print_json(watch)
        return
    rows: list[Row] = [(name, ["On" if system in watch["systems"] else "Off"]) for name, system in FETCHED.items()]
    if arguments.json:
        print_tree([], tree(rows))
    else:
        print("Health monitor systems report")
        print_table(("System", "Watched"), [rows])


def _check(report: Health, arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        print_json(report)
    elif arguments.json:
        print_tree(["Health Monitor Report"], _tree(report))
    else:
        if arguments.node:
            print_table(("Node Health", report["overall"].title()), _by_cause(report["incidents"]))
        else:
            print_table(("Health Monitor Report", ""), [_rows(report)])
        for line in _remarks(report):
            print(f"Note: {line}.")
    if arguments.fail_on and VERDICT_EXITS[report["overall"]] >= VERDICT_EXITS[arguments.fail_on]:
        sys.stdout.flush()
        sys.exit(VERDICT_EXITS[report["overall"]])


def _remarks(report: Health) -> list[str]:
    remarks = [f"incident {incident['id']} is acknowledged, and does not count" for incident in report["acknowledged"]]
    remarks += [f"incident {each['id']} is ignored by the configuration" for each in report.get("ignored", ())]
    drills = [incident for incident in report["incidents"] if incident["injected"]]
    remarks += [f"incident {incident['id']} is a drill, and does not count" for incident in drills]
    if not report["gpus"]:
        remarks.append("the group has no attached GPU, so none was checked")
    unchecked = report["unchecked"]
    if out_of_reach := dict.fromkeys(str(each["gpu"]) for each in unchecked if each["reason"] == "out_of_reach"):
        remarks.append(f"GPU {', '.join(out_of_reach)} is out of the engine's reach, and was not checked")
    if any(each["reason"] == "in_reset" for each in unchecked):
        remarks.append("a reset is under way, so these are the results from before it")
    if need_root := dict.fromkeys(str(each["rule"]) for each in unchecked if each["reason"] == "no_permission"):
        remarks.append(f"these checks need an engine that runs as root: {', '.join(need_root)}")
    if unwatched := dict.fromkeys(each["system"] for each in unchecked if each["reason"] == "not_watched"):
        remarks.append(f"not watched on every entity: {', '.join(unwatched)} (`dcgmi_py health -s a` watches all)")
    return remarks


def _by_cause(incidents: list[Incident]) -> list[list[Row]]:
    """A section for each cause, the worst first. Effects that say the same share a row."""
    sections = []
    for root in roots_of(incidents):
        rows: list[Row] = [(owner_of(root), [root["severity"].title(), *wrapped(_text(root))])]
        alike: dict[tuple[str, str], list[Incident]] = {}
        for effect in effects_of(root, incidents):
            alike.setdefault((effect["rule"], effect["message"]), []).append(effect)
        for (rule, message), effects in alike.items():
            rows.append((f"-> {rule}", wrapped(f"{', '.join(map(owner_of, effects))}: {message}")))
        sections.append(rows)
    return sections


def _grouped(report: Health) -> dict[int | None, dict[str, list[Incident]]]:
    """By GPU and then by the label of the system. The node comes first, and failures before warnings."""

    def order(incident: Incident) -> tuple[int, bool]:
        gpu = -1 if incident["gpu"] is None else incident["gpu"]
        return gpu, incident["severity"] != "failure"

    found: dict[int | None, dict[str, list[Incident]]] = {}
    for incident in sorted(report["incidents"], key=order):
        name = NAMES.get(incident["system"], incident["system"])  # A collector's rule may name a new one.
        label = name if incident["system"] == "driver" else f"{name} system"
        systems = found.setdefault(incident["gpu"], {})
        systems.setdefault(label, []).append(incident)
    return found


def _worst(systems: dict[str, list[Incident]]) -> str:
    first, *_ = systems.values()  # `_grouped` has put the worst first.
    return first[0]["severity"].title()


def _text(incident: Incident) -> str:
    text = f"{incident['message']}. {incident['action']}. [{incident['id']}]"
    if tenants := named_in(incident):
        text += f" Affected: {tenants}."
    cause = incident["cause"]
    return f"{text} It follows from {cause}." if cause else text


def _named_text(incident: Incident) -> str:
    """dcgmi's layout has a row for each GPU, and all other entities share the node's."""
    is_named_by_row = incident["gpu"] is not None or not incident.get("entity")
    return _text(incident) if is_named_by_row else f"{incident['entity']}: {_text(incident)}"


def _rows(report: Health) -> list[Row]:
    rows: list[Row] = [("Overall Health", [report["overall"].title()])]
    for gpu, systems in _grouped(report).items():
        if gpu is not None and ("GPU", []) not in rows:
            rows.append(("GPU", []))
        rows += [("Node" if gpu is None else f"-> {gpu}", [_worst(systems)]), ("   -> Errors", [])]
        for label, found in systems.items():
            lines = [line for incident in found for line in wrapped(_named_text(incident))]
            rows.append((f"      -> {label}", [found[0]["severity"].title(), *lines]))
    return rows


def _tree(report: Health) -> dict[str, object]:
    entities = {}
    for gpu, systems in _grouped(report).items():
        rows = [(label, [found[0]["severity"].title(), *map(_named_text, found)]) for label, found in systems.items()]
        entities[gpu] = {"value": _worst(systems), "children": {"Errors": {"children": tree(rows)}}}
    body: dict[str, object] = {"Overall Health": {"value": report["overall"].title()}}
    if None in entities:
        body["Node"] = entities.pop(None)
    if entities:
        body["GPU"] = {"children": {str(gpu): found for gpu, found in entities.items()}}
    return body


def _list(incidents: list[Incident], format: str) -> None:
    if format == "json":
        print_json(incidents)
        return
    if not incidents:
        print("No incident is known. Only watched systems are checked.")
    for incident in incidents:
        rows = {
            "Severity": incident["severity"].title(),
            "Since": timestamp(incident["since"]),
            "What": incident["message"],
            "Evidence": ", ".join(f"{name}={value}" for name, value in incident["evidence"].items()),
            "What to do": incident["action"],
            "Clears": incident["clears"],
        }
        if cause := incident["cause"]:
            rows["Follows from"] = cause
        if given := incident["acknowledged"]:
            rows["Acknowledged"] = f"{timestamp(given['time'])} {given['note']}"
        print_table(("Incident", incident["id"]), [[(label, wrapped(text)) for label, text in rows.items()]])
