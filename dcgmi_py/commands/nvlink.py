"""Show the state and the errors of NVLinks."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_dcgmi_json, add_format, require
from dcgmi_py.entities import of_kind
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import Row, print_json, print_table, print_tree, reason_text, tree
from dcgmi_py.per_gpu import ask_each_gpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import NvLinks, Reading

EXAMPLE = "dcgmi_py nvlink -s"
LETTERS = {"up": "U", "down": "D", "disabled": "X", "unknown": "?"}
LINK_ERRORS = {
    "crc_flit": "CRC FLIT Error",
    "crc_data": "CRC Data Error",
    "replay": "Replay Error",
    "recovery": "Recovery Error",
}
GPU_ERRORS = {
    1204: "Malformed Packet Error",
    1205: "Buffer Overrun Error",
    1206: "Rx Error",
    1207: "Rx Remote Error",
    1208: "Rx General Error",
    1209: "Link Integrity Error",
    1214: "Rx Symbol Error",
    1216: "Symbol BER",
    1218: "Effective BER",
    1219: "Effective Error",
    1210: "Tx Discards",
}
LINKS_SHOWN = 18


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("-s", "--link-status", action="store_true", help="the state of each link")
    action("-e", "--errors", action="store_true", help="the error counters of the GPU in -g")
    parser.add_argument("-g", "--gpuid", metavar="GPU", help="a GPU, and not a group")
    parser.add_argument("--show-entity-ids", action="store_true", help=argparse.SUPPRESS)
    add_dcgmi_json(parser)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    if arguments.show_entity_ids:
        raise Failure(Exit.NOT_SUPPORTED, "--show-entity-ids is not supported: links are not entities")
    require(arguments.link_status or arguments.gpuid is not None, "-e needs -g GPU")
    found = ask_each_gpu(client, client.nvlinks) if arguments.gpuid is None else [client.nvlinks(arguments.gpuid)]
    if arguments.format == "json":
        print_json(found[0] if arguments.errors else found)
    elif arguments.errors:
        _errors(found[0], arguments.json)
    else:
        _states(found, [entity["name"] for entity in of_kind(client.entities(), "nvswitch")])


def _states(found: list[NvLinks], switches: list[str]) -> None:
    print("+----------------------+\n|  NvLink Link Status  |\n+----------------------+\nGPUs:")
    for gpu in found:
        letters = {link["link"]: LETTERS[link["state"]] for link in gpu["links"]}
        absent = "_" if gpu["reason"] in (None, "not_supported") else "?"
        count = max(LINKS_SHOWN, max(letters, default=0) + 1)
        line = " ".join(letters.get(link, absent) for link in range(count))
        print(f"    gpuId {gpu['gpu']}:\n        {line}")
    if not found:
        print("    No GPUs found.")
    print("NvSwitches:")
    for name in switches:
        print(f"    {name}: its own ends of the links are not read")
    if not switches:
        print("    No NvSwitches found.")
    print("\nKey: Up=U, Down=D, Disabled=X, Not Supported=_, Unknown=?")


def _errors(gpu: NvLinks, as_tree: bool) -> None:
    sections: dict[str, list[Row]] = {}
    for link in gpu["links"]:
        if not link["errors"]:
            continue
        texts = {name: reason_text(why) for name, why in link["missing"].items()} | link["errors"]
        sections[f"Link {link['link']}"] = [(label, [str(texts[name])]) for name, label in LINK_ERRORS.items()]
    if any(reading["value"] is not None for reading in gpu["errors"]):
        sections["Error Detail"] = [_error_row(reading) for reading in gpu["errors"]]
    if not sections:
        raise Failure(Exit.NOT_SUPPORTED, f"GPU {gpu['gpu']} has no NVLink error counters that can be read")
    heading = ("NVLINK Error Counts", f"GPU {gpu['gpu']}")
    if as_tree:
        print_tree(heading, {title: {"children": tree(rows)} for title, rows in sections.items()})
    else:
        print_table(heading, [_nested(title, rows) for title, rows in sections.items()])


def _error_row(reading: Reading) -> Row:
    text = reason_text(reading["reason"]) if reading["value"] is None else str(reading["value"])
    return GPU_ERRORS[reading["field"]], [text]


def _nested(title: str, rows: list[Row]) -> list[Row]:
    return [(title, []), *((f"-> {label}", lines) for label, lines in rows)]
