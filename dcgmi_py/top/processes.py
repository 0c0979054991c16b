"""The lines that say who is on each GPU."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from dcgmi_py.tenants import origin, size
from dcgmi_py.types import GpuProcesses

NAME_WIDTH = 16


def process_lines(entries: dict[int, GpuProcesses]) -> list[Text]:
    """On each GPU the largest comes first, since the last lines may not fit."""
    rows = []
    for gpu, entry in entries.items():
        for each in sorted(entry["processes"] or (), key=lambda process: -(process["memory_bytes"] or 0)):
            names = (each["user"] or "?", each["program"] or "?")
            rows.append((f"GPU {gpu}", f"pid {each['pid']}", *names, size(each["memory_bytes"]), origin(each)))
        for tenant in entry["allocations"]:
            rows.append((f"GPU {gpu}", "no process", tenant["user"] or "-", "-", "-", origin(tenant)))
    widths = [min(max(map(cell_len, column)), NAME_WIDTH) for column in zip(*rows, strict=True)]
    lines = []
    for *left, memory, place in rows:
        cells = [_fitted(text, width) for text, width in zip(left, widths, strict=False)]
        lines.append(Text("  ".join(["", *cells, memory.rjust(widths[4]), place])))
    return lines


def _fitted(text: str, width: int) -> str:
    return f"{set_cell_size(text, width - 1)}…" if cell_len(text) > width else set_cell_size(text, width)
