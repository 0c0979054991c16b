"""List the GPUs, MIG instances, switches, adapters and CPUs, and show their identity and limits."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import closing

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, require, whole_number
from dcgmi_py.entities import of_kind
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import (
    Row,
    common,
    counted,
    entity_text,
    explain_differences,
    in_lines,
    print_json,
    print_table,
    reason_text,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import EntityEntry, Gpu, Reading

EXAMPLE = "dcgmi_py discovery -l"
SECTIONS = {
    "a": {"Device Name": 50, "PCI Bus ID": 57, "UUID": 54, "Serial Number": 53, "InfoROM Version": 82, "VBIOS": 85},
    "m": {"Total Memory (MiB)": 250, "Used Memory (MiB)": 252, "Shared with the Host": 8004},
    "p": {
        "Current Power Limit (W)": 160,
        "Default Power Limit (W)": 163,
        "Max Power Limit (W)": 162,
        "Min Power Limit (W)": 161,
        "Enforced Power Limit (W)": 164,
    },
    "t": {"Shutdown Temperature (C)": 159, "Slowdown Temperature (C)": 158},
    "c": {"Supported Clocks (MHz)": 130},
    "w": {"Supported Profiles": 167, "Requested Profiles": 165, "Enforced Profiles": 166},
}
CLOCK_PAIRS = 130
SHARED_MEMORY = 8004
# As dcgmi lists them after the GPUs: the kind, the words for one and for more, and the table's title.
OTHERS = (
    ("nvswitch", "NvSwitch", "NvSwitches", "Switch ID"),
    ("port", "ConnectX", "ConnectX", "ConnectX"),
    ("cpu", "CPU", "CPUs", "CPU ID"),
)
CPU_SECTION = {"Vendor": 1140, "Model": 1141, "Threads Online": 8400}


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("-l", "--list", action="store_true", help="list the GPUs that report, and the switches, adapters and CPUs")
    letters = "show: a identity, m memory, p power limits, t thermal limits, c clocks, w power profiles (default atp)"
    action("-i", "--info", metavar="LETTERS", nargs="?", const="atp", help=letters)
    action("-c", "--compute-hierarchy", action="store_true", help="list the MIG instances")
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="with -l: also those that are detached, lost or hung")
    add("--gpuid", metavar="GPU", help="with -i: one GPU, by id, UUID, bus id, index:N or minor:N")
    add("-g", "--group", metavar="ID", type=whole_number, help="with -i: a group (default all GPUs)")
    add("--cpuid", metavar="ID", type=whole_number, help="with -i: one CPU socket")
    add("-v", "--verbose", action="store_true", help="with -i: one table for each GPU")
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    if arguments.cpuid is not None:
        require(arguments.info is not None, "--cpuid goes with -i")
        require(arguments.gpuid is None and arguments.group is None, "give only one of --cpuid, --gpuid and -g")
        _show_cpu(client, arguments)
        return
    require(arguments.list or not arguments.all, "-a goes with -l")
    require(arguments.gpuid is None or arguments.group is None, "give either --gpuid or -g")
    if arguments.info is None:
        require(arguments.gpuid is None and arguments.group is None, "--gpuid and -g go with -i")
    if arguments.list:
        _list(client, arguments)
    elif arguments.info is None:
        _hierarchy(client, arguments)
    else:
        _show(client, arguments)
        if arguments.gpuid is not None:
            _require_ok(client.gpu(arguments.gpuid))


def _require_ok(gpu: Gpu) -> None:
    if gpu["state"] != "ok":
        raise Failure(Exit.GPU_IS_LOST, f"GPU {gpu['id']} is {gpu['state']}: {gpu['reason']}")


def _list(client: Client, arguments: argparse.Namespace) -> None:
    known = client.gpus()
    gpus = [gpu for gpu in known if arguments.all or gpu["state"] == "ok"]
    if arguments.format == "json":
        print_json(gpus)
        return
    print(f"{counted(len(gpus), 'GPU')} found ({'All' if arguments.all else 'Active'}).")
    print_table(("GPU ID", "Device Information"), [[(str(gpu["id"]), _describe(gpu))] for gpu in gpus])
    _list_others(client.entities())
    for remark in _remarks(client, len(gpus), len(known) - len(gpus), arguments.all):
        print(f"Note: {remark}.")


def _list_others(entities: list[EntityEntry]) -> None:
    """Scripts count GPUs by the labels of their rows, so these tables have none of those."""
    for kind, singular, plural, title in OTHERS:
        devices: dict[int, list[str]] = {}
        for entity in of_kind(entities, kind):
            devices.setdefault(_number(entity), []).append(_with_state(entity))
        print(f"{len(devices)} {singular if len(devices) == 1 else plural} found.")
        if devices:
            print_table((title, "Entities"), [[(str(number), devices[number]) for number in sorted(devices)]])


def _number(entity: EntityEntry) -> int:
    """A CPU's key is its number."""
    number = entity["dcgm_number"]
    return int(entity["name"].partition(":")[2]) if number is None else number


def _with_state(entity: EntityEntry) -> str:
    return entity["name"] if entity["state"] == "ok" else f"{entity['name']} ({entity['reason'] or entity['state']})"


def _show_cpu(client: Client, arguments: argparse.Namespace) -> None:
    row = client.entity_readings(f"cpu:{arguments.cpuid}", list(CPU_SECTION.values()))
    if arguments.format == "json":
        print_json(row)
        return
    texts = {reading["field"]: _text(reading) for reading in row["readings"]}
    print_table((f"CPU ID: {arguments.cpuid}", "Device Information"), [_rows(CPU_SECTION, texts)])


def _remarks(client: Client, shown: int, hidden: int, shows_all: bool) -> Iterator[str]:
    if hidden:
        yield f"{counted(hidden, 'GPU')} hidden as detached, out of reach, lost or hung: -a shows them"
    if not shown or hidden or shows_all:
        driver = client.driver()
        if driver["reason"]:
            yield f"the driver is {driver['state']}: {driver['reason']}"
    if shows_all:
        for slot in client.slots():
            if slot["present"] and not slot["driver"]:
                yield f"slot {slot['pci_bus_id']} has a card with no driver"
    node = client.node()
    for problem in node["problems"]:
        yield f"{problem['message']} (acknowledged)" if problem["acknowledged"] else problem["message"]
    if node["storage_error"]:
        yield f"changes are refused: {node['storage_error']}"
    yield from (f"a damaged database is set aside as {path}" for path in node["damaged_files"])


def _hierarchy(client: Client, arguments: argparse.Namespace) -> None:
    instances = client.instances()
    if arguments.format == "json":
        print_json(instances)
        return
    sections: dict[int, list[Row]] = {}
    gpus = {gpu["id"]: gpu for gpu in client.gpus()}
    for instance in instances:
        gpu = gpus[instance["gpu"]]
        compute_instance = instance["nvml_compute_instance"]
        rows = sections.setdefault(gpu["id"], [(f"GPU {gpu['id']}", [f"GPU {gpu['uuid']} (EntityID: {gpu['id']})"])])
        path = f"{gpu['id']}/{instance['nvml_gpu_instance']}"
        entity = instance["entity"].partition(":")[2]
        if compute_instance is None:
            rows.append((f"-> I {path}", [f"GPU Instance (EntityID: {entity})", instance["profile"]]))
        else:
            lines = [f"Compute Instance (EntityID: {entity})", f"{instance['profile']} {instance['uuid']}"]
            rows.append((f"   -> CI {path}/{compute_instance}", lines))
    print_table(("Instance Hierarchy", ""), list(sections.values()))
    if not instances:
        print("Note: no attached GPU has a MIG instance.")


def _describe(gpu: Gpu) -> list[str]:
    is_ok = gpu["state"] == "ok"
    last_known = "" if is_ok else " (last known)"
    lines = [] if is_ok else [f"Status: {gpu['state'].upper()}", f"Reason: {gpu['reason']}"]
    lines.append(f"Name: {gpu['name']}{last_known}" if gpu["name"] else "Name: unknown")
    lines += [f"PCI Bus ID: {gpu['pci_bus_id']}{last_known}", f"Device UUID: {gpu['uuid'] or 'unknown'}"]
    numbers = {"NVML Index": gpu["index"], "Minor Number": gpu["minor"]}
    return lines + [f"{label}: {number}" for label, number in numbers.items() if number is not None]


def _show(client: Client, arguments: argparse.Namespace) -> None:
    letters = arguments.info
    if not letters or len(set(letters)) < len(letters) or not set(letters) <= SECTIONS.keys():
        raise Failure(Exit.BAD_PARAMETER, f"-i takes the letters {', '.join(SECTIONS)}, each once, not {letters!r}")
    sections = [SECTIONS[letter] for letter in letters]
    fields = [field for section in sections for field in section.values()]
    # SHARED_MEMORY is read for the note below the tables. Scripts parse the tables and the JSON, so it adds no row.
    asked = fields if arguments.format == "json" or SHARED_MEMORY in fields else [*fields, SHARED_MEMORY]
    entities = None if arguments.gpuid is None else [arguments.gpuid]
    with closing(client.stream_samples(asked, group=arguments.group, entities=entities)) as rounds:
        found = next(rounds)
    if arguments.format == "json":
        print_json(found)
        return
    if not found["rows"]:
        raise Failure(Exit.NO_DATA, "there is no attached GPU to show: see `dcgmi_py discovery -l -a`")

    tables = {}
    sharing = []
    for row in found["rows"]:
        title = entity_text(row["entity"]).replace(" ", " ID: ")
        tables[title] = {reading["field"]: _text(reading) for reading in row["readings"]}
        if any(reading["field"] == SHARED_MEMORY and reading["value"] for reading in row["readings"]):
            sharing.append(title)
    if not entities and not arguments.verbose:
        merged = {}
        for field in fields:
            merged[field] = common(table[field] for table in tables.values())
        tables = {f"Group of {counted(len(tables), 'GPU')}": merged}
    for title, table in tables.items():
        print_table((title, "Device Information"), [_rows(section, table) for section in sections])
        explain_differences(table[field] for field in fields)
    for title in sharing:
        print(f"Note: {title} shares the host's memory, so its memory figures are the host's.")


def _rows(section: dict[str, int], texts: dict[int, str]) -> list[Row]:
    return [
        (label, in_lines(texts[field].split(), 4, " ") if field == CLOCK_PAIRS else [texts[field]])
        for label, field in section.items()
    ]


def _text(reading: Reading) -> str:
    value = reading["value"]
    reason = reading["reason"]
    if reason:
        return reason_text(reason)
    if reading["field"] == SHARED_MEMORY:
        return "Yes" if value else "No"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"{text} (injected)" if reading.get("injected") else text
