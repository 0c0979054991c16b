"""List the processes that have a GPU or the driver open."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format
from dcgmi_py.holders import origin
from dcgmi_py.output import note, print_columns, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Holder

EXAMPLE = "dcgmi_py holders -i 3"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--gpuid", metavar="GPU", help="only those that hold this GPU")
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    only = None if arguments.gpuid is None else client.gpu(arguments.gpuid)["id"]
    holders = client.holders()
    if only is not None:
        holders["processes"] = [holder for holder in holders["processes"] if only in holder["gpus"]]
    processes = holders["processes"]
    if arguments.format == "json":
        print_json(holders)
        return
    if processes:
        print_columns([["PID", "Program", "Kind", "User", "In", "Holds"], *map(_row, processes)])
    else:
        seen = " that the engine can see" if holders["blind_spot"] else ""
        subject = "the driver" if only is None else f"GPU {only}"
        print(f"No other process{seen} holds {subject}.")
    if holders["modules"]:
        print(f"Kernel modules that depend on nvidia: {', '.join(holders['modules'])}.")
    if holders["blind_spot"]:
        print(f"This list may lack some, as {holders['blind_spot']}.")
    if any(each["command"] is None for each in processes):
        note("the names of other users' programs need the token.")


def _row(holder: Holder) -> list[str]:
    gpus = ",".join(map(str, holder["gpus"]))
    held = f"GPU {gpus}" if gpus else ", ".join(holder["devices"])
    kind = f"daemon ({holder['daemon']})" if holder.get("daemon") else "job"
    return [str(holder["pid"]), holder["command"] or "?", kind, holder["user"] or "?", origin(holder), held]
