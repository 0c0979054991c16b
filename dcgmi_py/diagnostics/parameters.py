"""dcgmi's ways to give a diagnostic its parameters."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence

from dcgmi_py.arguments import require
from dcgmi_py.exits import Exit, Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py import types

SUITES = {"quick": 1, "short": 1, "medium": 2, "long": 3, "xlong": 4}
STRICT_VARIABLE = "DCGMI_DIAG_STRICT"
CLOCK_EVENTS = {"hw_slowdown": 8, "sw_thermal": 32, "hw_thermal": 64, "hw_power_brake": 128}


def add_parameters(parser: argparse.ArgumentParser, example: str) -> None:
    help = f"as in '{example}'; may repeat, and `diag --tests` lists them"
    parser.add_argument("-p", "--parameters", metavar="TEST.KEY=VALUE;...", action="append", default=[], help=help)
    parser.add_argument("--force", action="store_true", help="also load a GPU that a job is using")


def add_strict(parser: argparse.ArgumentParser) -> None:
    help = f"advice fails too, with DCGM's exit code 226; or set ${STRICT_VARIABLE} to 1"
    parser.add_argument("--strict", action="store_true", help=help)


def is_strict(arguments: argparse.Namespace) -> bool:
    value = os.environ.get(STRICT_VARIABLE, "").lower()
    require(value in ("", "0", "1", "false", "true"), f"${STRICT_VARIABLE} must be 1 or 0")
    return arguments.strict or value in ("1", "true")


def level_of(words: Sequence[str]) -> int | None:
    """None if the words are the names of tests."""
    first = words[0].lower()
    level = int(first) if re.fullmatch("[0-9]{1,9}", first) else SUITES.get(first)
    require(level is None or len(words) == 1, "give -r either one level or the names of tests")
    return level


def without_cpus(names: Sequence[str]) -> list[str]:
    entities = [name for name in names if name.lower() != "cpu:*"]
    require(entities, "only GPUs can be tested")
    return entities


def require_count(expected: str, gpus: Sequence[types.Gpu]) -> None:
    match = re.fullmatch("gpu:([0-9]{1,9})", expected.lower())
    if not match:
        raise Failure(Exit.BAD_USAGE, "-n must have the form gpu:N")
    found = sum(gpu["state"] == "ok" for gpu in gpus)
    if found != int(match[1]):
        raise Failure(Exit.BAD_PARAMETER, f"{match[1]} GPUs are expected, and {found} answer")


def parse(lists: Sequence[str]) -> dict[str, str]:
    parameters: dict[str, str] = {}
    for item in filter(str.strip, ";".join(lists).split(";")):
        name, equals, value = (part.strip() for part in item.partition("="))
        require(name and equals, f"the parameter {item!r} must have the form TEST.KEY=VALUE")
        require(name.lower() not in parameters, f"the parameter {name!r} is given twice")
        parameters[name.lower()] = value
    return parameters


def ignored_errors(text: str) -> dict[str, list[int]]:
    """28,140 or gpu0:28;gpu1:140, with * for every GPU."""
    ignored: dict[str, list[int]] = {}
    for item in filter(None, text.lower().replace(" ", "").split(";")):
        match = re.fullmatch(r"(?:(?:gpu([0-9]{1,9})|\*):)?([0-9]{1,9}(?:,[0-9]{1,9})*)", item)
        if not match:
            raise argparse.ArgumentTypeError(f"{item!r} must list the codes, as in 29,46 or gpu0:29;gpu1:46")
        gpu = str(int(match[1])) if match[1] else "*"
        codes = map(int, match[2].split(","))
        ignored.setdefault(gpu, []).extend(codes)
    return ignored


def clock_events(text: str) -> int:
    names = [name.strip() for name in text.lower().split(",")]
    known_bits = sum(CLOCK_EVENTS.values())
    if re.fullmatch("[0-9]{1,3}", text) and not int(text) & ~known_bits:
        return int(text)
    if not set(names) <= CLOCK_EVENTS.keys():
        raise argparse.ArgumentTypeError(f"give some of {', '.join(CLOCK_EVENTS).upper()}, or the sum of their bits")
    return sum(CLOCK_EVENTS[name] for name in set(names))
