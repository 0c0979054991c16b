"""A row for each host, which is also the JSON, and the text that all commands share."""

from collections.abc import Callable, Iterable
from typing import Any

from dcgmi_py.exits import Exit
from dcgmi_py.fleet.hosts import Host, fold

Row = dict[str, Any]


def row_of(host: Host, **values: Any) -> Row:
    """`exit_code` is what this host alone would make the command exit with."""
    row = {"host": host.name, "address": host.address, "reachable": True, "overall": None}
    return row | {"error": None, "exit_code": 0} | values


def unreachable(host: Host, error: str) -> Row:
    return row_of(host, reachable=False, error=error, exit_code=Exit.UNREACHABLE)


def exit_code(rows: Iterable[Row]) -> int:
    """A bad GPU comes before a node that gave no answer."""
    codes = [row["exit_code"] for row in rows if row["exit_code"]]
    first = [code for code in (Exit.ISOLATE, Exit.DIAGNOSTIC_FAILED, Exit.UNREACHABLE) if code in codes]
    return int([*first, *codes, 0][0])


def printable(text: str) -> str:
    """A node's words must not drive the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def show(text: str = "") -> None:
    print(printable(text))


def show_folded(rows: Iterable[Row], lines_of: Callable[[Row], list[str]]) -> None:
    """Hosts with the same lines are shown once, and the largest group first."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        groups.setdefault(tuple(lines_of(row)), []).append(row["host"])
    for (first, *details), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        show(f"{fold(names)} ({len(names)}): {first}")
        for line in details:
            show(f"    {line}")


def show_errors(rows: Iterable[Row], label: str = "") -> None:
    def lines_of(row: Row) -> list[str]:
        error = row["error"]
        for name in filter(None, (row["address"], row["host"])):  # Or no two hosts would fold.
            error = error.replace(f" at {name}", "")
        return [f"{label}{'ERROR' if row['reachable'] else 'NO ANSWER'}: {error}"]

    show_folded([row for row in rows if row["error"]], lines_of)
