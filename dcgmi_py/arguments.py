"""Arguments that several commands share."""

import argparse
import math
import re

from dcgmi_py.defaults import LEASE_WAIT_S
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import API_PORT, is_loopback, split_address

_WHOLE = re.compile("[0-9]{1,20}")  # Bounded, because int() refuses very long strings with an error of its own.


def add_format(parser: argparse.ArgumentParser, *more: str) -> None:
    help = "json gives the REST API's own typed JSON"
    parser.add_argument("--format", choices=["text", "json", *more], default="text", help=help)


def add_dcgmi_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--json", action="store_true", help="the table as dcgmi's JSON, all in strings")


def add_group(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-g", "--group", metavar="ID", type=whole_number, default=0, help="default 0, all GPUs")


def number(text: str) -> float:
    try:
        value = float(text)
        if math.isfinite(value):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def comma_list(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise argparse.ArgumentTypeError("the list is empty")
    return items


def whole_number(text: str) -> int:
    if not _WHOLE.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def duration(text: str) -> int:
    """In seconds."""
    match = re.fullmatch(r"([0-9]{1,9})([smhd]?)", text)
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 90s, 10m, 2h or 1d")
    return int(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]]


def group_named(name: str | None, exit: int = Exit.NOT_CONFIGURED) -> int | None:
    """A group's id, or None for all GPUs, in the commands where dcgmi also takes the name all_gpus."""
    if name is None or name.lower() in ("all_gpus", "g"):
        return None
    if not _WHOLE.fullmatch(name):
        raise Failure(exit, f"there is no group {name!r}: give a group's id, or all_gpus")
    return int(name)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(Exit.BAD_USAGE, message)


def add_wait(parser: argparse.ArgumentParser) -> None:
    help = f"for a multi-node diagnostic to end, before going ahead all the same (default {LEASE_WAIT_S})"
    parser.add_argument("--wait", metavar="SECONDS", type=whole_number, default=LEASE_WAIT_S, help=help)


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="it is run without a shell")


def command_of(arguments: argparse.Namespace) -> list[str]:
    """The command after `--`. It runs on this machine, so --host must not name another."""
    words: list[str] = arguments.command
    if words[:1] == ["--"]:
        words = words[1:]
    require(words and words[0], "give the command after --")
    _require_local(arguments.host or "")
    return words


def _require_local(url: str) -> None:
    scheme, _, address = url.rpartition("://")
    if scheme == "unix":
        return
    host, _ = split_address(address.removesuffix("/"), API_PORT)
    if host and not is_loopback(host):
        from socket import gethostname

        is_own_name = host.lower().partition(".")[0] == gethostname().lower().partition(".")[0]
        require(is_own_name, f"the command runs on this machine, so --host cannot be {host}")
