"""The flags, the table and the CSV of `usage`, for one node or for a fleet."""

from __future__ import annotations

import argparse
import csv
import re
import sys
import time
from datetime import datetime

from dcgmi_py.arguments import require
from dcgmi_py.output import note, print_columns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Usage

_KEYS = ("user", "job", "container", "pod", "namespace")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_TIMES = "2026-11-01 or 2026-11-01T08:00 in local time, 2026-11-01T08:00+01:00, @UNIX_SECONDS, or an age such as 30d"
_HOUR_S = 3600
_KWH_J = 3_600_000


def add_query(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", choices=_KEYS, default="user", help="default user")
    add("--since", metavar="TIME", type=_moment, help=f"{_TIMES} (default: all that is kept)")
    add("--until", metavar="TIME", type=_moment, help="the same; a date is the midnight at which it begins")


def require_period(arguments: argparse.Namespace) -> None:
    since = arguments.since
    until = arguments.until
    require(since is None or until is None or since < until, "--since must be before --until")


def print_usage(rows: list[Usage], by: str, format: str) -> None:
    if format == "csv":
        _print_csv(by, rows)
    elif rows:
        _print_table(by, rows)
    else:
        print("The ledger has nothing of this period.")
    if any(row["kind"] == "other" for row in rows):
        note("(other) has the names that you may not see, and small rows that were merged.")


def _moment(text: str) -> float:
    if age := re.fullmatch(r"([0-9]{1,9})([smhdw])", text):
        return time.time() - int(age[1]) * _UNITS_S[age[2]]
    if re.fullmatch(r"@[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text[1:])
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time: write {_TIMES}") from None


def _print_table(by: str, rows: list[Usage]) -> None:
    heading = [by.title(), "GPU-hours held", "GPU-hours busy", "Energy (kWh)", "Note"]
    lines = [
        [row["key"], *_figures(row["gpu_seconds"], row["busy_seconds"], row["energy_j"]), _remarks(row)] for row in rows
    ]
    held = sum(row["gpu_seconds"] for row in rows)
    busy = _total([row["busy_seconds"] for row in rows])
    energy = _total([row["energy_j"] for row in rows])
    print_columns([heading, *lines, ["(total)", *_figures(held, busy, energy), ""]])


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _figures(held_s: float, busy_s: float | None, energy_j: float | None) -> list[str]:
    scaled = ((held_s, _HOUR_S), (busy_s, _HOUR_S), (energy_j, _KWH_J))
    return ["N/A" if value is None else f"{value / unit:.3f}" for value, unit in scaled]


def _remarks(row: Usage) -> str:
    remarks = ["prorated"] if row["prorated"] else []
    for figure, words in (("busy_seconds", "busy time"), ("energy_j", "energy")):
        lack = row["missing"].get(figure)
        if lack and row["kind"] != "gap":
            remarks.append(f"no {words} for {lack['gpu_seconds'] / _HOUR_S:.3f} h ({lack['reason']})")
    return "; ".join(remarks)


def _print_csv(by: str, rows: list[Usage]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([by, "kind", "gpu_seconds", "busy_seconds", "energy_j", "note"])
    for row in rows:
        figures = (row["gpu_seconds"], row["busy_seconds"], row["energy_j"])
        writer.writerow([_as_text(row["key"]), row["kind"], *figures, _remarks(row).replace(";", ",")])


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell. In much of the world, a cell also starts after `;`."""
    return re.sub(r"(^|[;,\t\r\n])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])", r"\1'", name)
