"""dcgmi's ways to give a diagnostic its parameters."""

import argparse
import re
from collections.abc import Iterator, Sequence
from functools import partial

from dcgmi_py.arguments import require
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.text import read_text

CLOCK_EVENTS = {"hw_slowdown": 8, "sw_thermal": 32, "hw_thermal": 64, "hw_power_brake": 128}


def add_parameters(parser: argparse.ArgumentParser, example: str) -> None:
    help = f"as in '{example}'; may repeat, and `diag --tests` lists them"
    parser.add_argument("-p", "--parameters", metavar="TEST.KEY=VALUE;...", action="append", default=[], help=help)
    parser.add_argument("--force", action="store_true", help="also load a GPU that a job is using")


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
        if not (match := re.fullmatch(r"(?:(?:gpu([0-9]{1,9})|\*):)?([0-9]{1,9}(?:,[0-9]{1,9})*)", item)):
            raise argparse.ArgumentTypeError(f"{item!r} must list the codes, as in 29,46 or gpu0:29;gpu1:46")
        ignored.setdefault(str(int(match[1])) if match[1] else "*", []).extend(map(int, match[2].split(",")))
    return ignored


def clock_events(text: str) -> int:
    names = [name.strip() for name in text.lower().split(",")]
    if re.fullmatch("[0-9]{1,3}", text) and not int(text) & ~sum(CLOCK_EVENTS.values()):
        return int(text)
    if not set(names) <= CLOCK_EVENTS.keys():
        raise argparse.ArgumentTypeError(f"give some of {', '.join(CLOCK_EVENTS).upper()}, or the sum of their bits")
    return sum(CLOCK_EVENTS[name] for name in set(names))


def read_models(path: str) -> dict[str, dict[str, str]]:
    """The parameters in a file of DCGM's, by PCI device id."""
    import yaml

    text = read_text(path, partial(Failure, Exit.BAD_USAGE), waits_for_pipe=True)
    try:
        # Everything stays text, or the id 20e1 would be the number 200.
        document = yaml.load(text.replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as error:  # The last two are bad escapes.
        raise Failure(Exit.BAD_USAGE, f"{path} is not YAML: {' '.join(str(error).split())}") from None
    entries = document.get("skus") if isinstance(document, dict) else None
    require(isinstance(entries, list) and entries, f"{path} must have a list `skus`, with an entry for each model")
    models: dict[str, dict[str, str]] = {}
    for number, entry in enumerate(entries or (), 1):
        given = entry.get("id") if isinstance(entry, dict) else None
        device = re.fullmatch("(?:0x)?([0-9a-f]{4})", given.lower()) if isinstance(given, str) else None
        if not device:
            raise Failure(Exit.BAD_USAGE, f"{path}: entry {number} of `skus` needs an `id` of four hex digits")
        tests = {name: keys for name, keys in entry.items() if name not in ("id", "name")}
        models.setdefault(device[1], {}).update(_flatten(tests, f"{path}: entry {number}"))
    return models


def _flatten(keys: dict[str, object], place: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in keys.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _flatten(value, place, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield f"{prefix}{name}", value
        else:
            raise Failure(Exit.BAD_USAGE, f"{place}: {prefix}{name} must be a single value")
