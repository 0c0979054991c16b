"""List the processes that have a GPU or the driver open, the reservations, and the GPUs that are held idle."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format
from dcgmi_py.holders import origin
from dcgmi_py.output import note, print_columns, print_json
from dcgmi_py.reservations import describe
from dcgmi_py.tenants import HIDDEN, describe_idle, size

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
    reservations = client.reservations()
    idle = holders["idle"]
    if only is not None:
        reservations = [each for each in reservations if only in each["gpus"]]
        idle = [each for each in idle if each["gpu"] == only]
        holders["processes"] = [holder for holder in holders["processes"] if only in holder["gpus"]]
    processes = holders["processes"]
    if arguments.format == "json":
        print_json({**holders, "idle": idle, "reservations": reservations})
        return
    if processes:
        print_columns([["PID", "Program", "Kind", "User", "In", "Memory", "Holds"], *map(_row, processes)])
    else:
        seen = " that the engine can see" if holders["blind_spot"] else ""
        subject = "the driver" if only is None else f"GPU {only}"
        print(f"No other process{seen} holds {subject}.")
    for reservation in reservations:
        print(f"{_gpus(reservation['gpus']) or 'Waiting'}: {describe(reservation)}.")
    for each in idle:
        print(f"{describe_idle(each)}.")
    if holders["modules"]:
        print(f"Kernel modules that depend on nvidia: {', '.join(holders['modules'])}.")
    if holders["blind_spot"]:
        print(f"This list may lack some, as {holders['blind_spot']}.")
    if any(each["command"] is None for each in processes):
        note(f"{HIDDEN}.")


def _row(holder: Holder) -> list[str]:
    held = _gpus(holder["gpus"]) or ", ".join(holder["devices"])
    kind = f"daemon ({holder['daemon']})" if holder["daemon"] else "job"
    memory = size(holder["memory_bytes"])
    return [str(holder["pid"]), holder["command"] or "?", kind, holder["user"] or "?", origin(holder), memory, held]


def _gpus(ids: list[int]) -> str:
    return f"GPU {','.join(map(str, ids))}" if ids else ""
