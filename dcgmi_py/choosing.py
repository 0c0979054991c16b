"""What `select` and `run` share: the selectors, and the reservations.

A reservation is a socket that is bound to a name made of the GPU's UUID. It needs no file and no token, outlives a
restart of the engine, and ends with the last process that has it, however that ends.
"""

from __future__ import annotations

import argparse
import re
import socket

from dcgmi_py import Client
from dcgmi_py.arguments import add_group, comma_list, require, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Gpu


def add_selectors(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--count", metavar="N", type=whole_number, help="how many GPUs (default 1)")
    add("--by", choices=["load", "topology"], help="default: load for one GPU, and topology for more")
    add("-i", "--gpus", metavar="GPUS", type=comma_list, help="exactly these, by id, UUID or bus id")
    add("--capability", metavar="X.Y", type=_capability, help="the lowest CUDA compute capability, as in 8.0")
    add_group(parser)


def _capability(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,2})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability such as 8.0")
    return text


def choose(client: Client, arguments: argparse.Namespace) -> list[Gpu]:
    """Those that a `run` on this machine has reserved are left out."""
    conflicts = arguments.count is not None or arguments.by or arguments.group
    require(not (arguments.gpus and conflicts), "-i names the GPUs, so it does not go with -n, --by or -g")
    require(arguments.count != 0, "-n must be 1 or more")
    gpus, count = {gpu["id"]: gpu for gpu in client.gpus()}, None if arguments.gpus else arguments.count or 1
    chosen = client.selection(
        count,
        by=arguments.by or ("load" if count == 1 else "topology"),
        group=arguments.group,
        entities=arguments.gpus,
        capability=arguments.capability,
        reserved=[gpu["uuid"] for gpu in gpus.values() if gpu["uuid"] and _is_reserved(gpu["uuid"])],
    )
    return [gpus.get(number) or client.gpu(number) for number in chosen["gpus"]]


def reserve(gpus: list[Gpu]) -> list[socket.socket] | None:
    """All or none."""
    held: list[socket.socket] = []
    try:
        for uuid in sorted(str(gpu["uuid"]) for gpu in gpus):  # In one order, so that of two rivals one wins.
            held.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            held[-1].bind(_name(uuid))
    except OSError:
        for each in held:
            each.close()
        return None
    return held


def _is_reserved(uuid: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_name(uuid)) == 0


def _name(uuid: str) -> str:
    return f"\0hostengine/reserved/{uuid}"
