"""dcgmi's boxed tables and `-j` trees, and notes beside them."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from dcgmi_py.client import Client
from dcgmi_py.terminal import unfiltered, without_controls

Row = tuple[str, Sequence[str]]  # A label, and the lines of its value.

DIFFERS = "****"
CELLS_WIDTH = 71  # Of a table's two cells together, at least.
ENTITY_WORDS = {"gpu": "GPU", "instance": "GPU_I", "compute_instance": "GPU_CI"}

_noted: set[str] = set()
_is_json = False


def expect_json() -> None:
    global _is_json
    _is_json = True


def note(message: str) -> None:
    """Tell the reader something once, away from what scripts parse."""
    if message not in _noted and not _would_break_json():
        _noted.add(message)
        print(f"Note: {message}", file=sys.stderr)


def _would_break_json() -> bool:
    """Some callers merge stderr into stdout, and parse both."""
    try:
        return _is_json and not os.isatty(1) and os.path.sameopenfile(1, 2)
    except OSError:  # One of them is closed.
        return False


def note_simulation(client: Client) -> None:
    if client.simulated:
        note("this engine's GPUs are simulated.")


def note_leases(client: Client, wait_s: int) -> None:
    for lease in client.leases() if wait_s else ():
        held = f"multi-node diagnostic {lease['id']} of {lease['coordinator']}"
        note(f"waiting up to {wait_s} s for {held}. `--wait 0` goes ahead at once.")


def progress(text: str) -> None:
    """One line on a terminal, which the next replaces."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{without_controls(text)}", end="", file=unfiltered(sys.stderr), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(heading: tuple[str, str], sections: Sequence[Sequence[Row]]) -> None:
    blocks = [_lines_of(section) for section in sections]
    cells = [heading, *(cell for block in blocks for cell in block)]
    left = max(len(label) for label, _ in cells)
    right = max(CELLS_WIDTH - left, *(len(value) for _, value in cells))

    def draw(block: Sequence[tuple[str, str]], rule: str) -> None:
        for label, value in block:
            print(f"| {label:<{left}} | {value:<{right}} |")
        print(f"+{rule * (left + 2)}+{rule * (right + 2)}+")

    draw([], "-")
    draw([heading], "=")
    for block in blocks:
        draw(block, "-")


def _lines_of(section: Sequence[Row]) -> list[tuple[str, str]]:
    """The two cells of each line. A label stands only on the first line of its value."""
    cells = []
    for label, lines in section:
        first, *rest = lines or [""]
        cells.append((label, first))
        cells += [("", line) for line in rest]
    return cells


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """A boxed table of any width. The first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def rule(line: str) -> None:
        print(f"+{'+'.join(line * (width + 2) for width in widths)}+")

    rule("-")
    for number, row in enumerate(rows):
        print(f"| {' | '.join(map(str.ljust, row, widths))} |")
        if number == 0:
            rule("=")
    rule("-")


def print_titled(heading: tuple[str, str], rows: Sequence[Row], as_tree: bool) -> None:
    if as_tree:
        print_tree(heading, tree(rows))
    else:
        print_table(heading, [rows])


def common(texts: Iterable[str]) -> str:
    """The text that all GPUs have, or DIFFERS."""
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else DIFFERS


def explain_differences(cells: Iterable[str]) -> None:
    if DIFFERS in cells:
        print(f"{DIFFERS} differs between the GPUs: -v shows each one.")


def wrapped(text: str, width: int = 54) -> list[str]:
    from textwrap import wrap

    return wrap(text, width, break_long_words=False, break_on_hyphens=False)


def reason_text(reason: str | None) -> str:
    if reason == "no_permission":
        return "Insf. Permission"
    return (reason or "unknown").replace("_", " ").title()


def entity_text(entity: str) -> str:
    kind, _, number = entity.partition(":")
    return f"{ENTITY_WORDS[kind]} {number}" if kind in ENTITY_WORDS else entity


def tree(rows: Sequence[Row]) -> dict[str, object]:
    nodes: dict[str, object] = {}
    for label, (first, *rest) in rows:
        nodes[label] = {"value": first, "overflow": rest} if rest else {"value": first}
    return nodes


def tree_row(columns: Sequence[str], cells: Sequence[str]) -> dict[str, object]:
    return {"children": {column: {"value": cell} for column, cell in zip(columns, cells, strict=True)}}


def print_tree(header: Sequence[str], body: Mapping[str, object]) -> None:
    print_json({"body": body, "header": header})


def in_lines(items: Sequence[str], per_line: int, separator: str = ", ") -> list[str]:
    lines = [separator.join(items[start : start + per_line]) for start in range(0, len(items), per_line)]
    return [line + separator.rstrip() for line in lines[:-1]] + lines[-1:]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def timestamp(seconds: float) -> str:
    from datetime import datetime

    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")
