"""The flags and the request by which `select` and `run` choose GPUs."""

from __future__ import annotations

import argparse
import math
import os
import re
import time

from dcgmi_py import Client, allocation
from dcgmi_py.arguments import add_group, comma_list, duration, require, whole_number
from dcgmi_py.reservations import this_process, wait_for_turn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from dcgmi_py.types import Reservation

LONGEST_WAIT_S = 366 * 86_400


def add_selectors(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--count", metavar="N", type=whole_number, help="how many GPUs (default 1)")
    add("--by", choices=["load", "topology"], help="default: load for one GPU, and topology for more")
    add("-i", "--gpus", metavar="GPUS", type=comma_list, help="exactly these, by id, UUID or bus id")
    add("--capability", metavar="X.Y", type=_capability, help="the lowest CUDA compute capability, as in 8.0")
    add("--min-free-memory", metavar="SIZE", type=_mebibytes, default=0, help="on each GPU, as in 500M or 20G")
    add(
        "--wait",
        metavar="TIME",
        nargs="?",
        type=duration,
        const=LONGEST_WAIT_S,
        help="queue until the GPUs are free, or for this long at most, as in 10m",
    )
    add_group(parser)


def _capability(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,2})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability such as 8.0")
    return text


def _mebibytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]{1,3})?)(?:([MG])(?:i?B|i)?)", text, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 20G")
    return math.ceil(float(match[1]) * (1024 if match[2].upper() == "G" else 1))


def selectors(client: Client, arguments: argparse.Namespace, *, idle: bool, is_confined: bool) -> dict[str, Any]:
    """With `is_confined`, only this process's own GPUs are chosen, unless the user names them."""
    conflicts = arguments.count is not None or arguments.by or arguments.group
    require(not (arguments.gpus and conflicts), "-i names the GPUs, so it does not go with -n, --by or -g")
    require(arguments.count != 0, "-n must be 1 or more")
    count = None if arguments.gpus else (arguments.count or 1)
    return {
        "count": count,
        "by": arguments.by or ("load" if count == 1 else "topology"),
        "group": arguments.group,
        "entities": arguments.gpus or [],
        "capability": arguments.capability,
        "min_free_mib": arguments.min_free_memory,
        "idle": idle,
        "outside": _outside_allocation(client) if is_confined and not arguments.gpus else [],
    }


def reserve(client: Client, wanted: dict[str, Any], wait_s: int | None, **terms: Any) -> Reservation:
    """Returns once the GPUs are held."""
    deadline = time.monotonic() + (wait_s or 0)
    process = this_process() if wait_s or not terms.get("hold_s") else None  # The engine may not see this one.
    reservation = client.reserve(**wanted, **terms, wait_s=wait_s, process=process)
    return wait_for_turn(client, reservation, deadline)


def _outside_allocation(client: Client) -> list[str]:
    """The UUIDs of the GPUs that this process was not given. A detached one may return while it waits."""
    gpus = client.gpus()
    attached = [gpu for gpu in gpus if gpu["state"] != "detached"]
    permitted = attached if client.simulated else allocation.permitted(attached)
    allocated = allocation.visible(permitted, os.environ)
    if len(permitted) == len(attached) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return []
    return [gpu["uuid"] for gpu in gpus if gpu["uuid"] and gpu not in allocated]
