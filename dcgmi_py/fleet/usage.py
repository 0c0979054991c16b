"""Sums the nodes' ledgers."""

from dcgmi_py.fleet.rows import Row, printable
from dcgmi_py.types import Usage


def joined(rows: list[Row]) -> list[Usage]:
    """A row for each name, the largest first. What a node could not measure stays in `missing`."""
    sums: dict[tuple[str, str], Usage] = {}
    for row in rows:
        for part in row.get("usage", ()):
            empty = Usage(
                key=printable(part["key"]),
                kind=printable(part["kind"]),
                gpu_seconds=0,
                busy_seconds=None,
                energy_j=None,
                missing={},
                prorated=False,
            )
            _add(sums.setdefault((part["kind"], part["key"]), empty), part)
    return sorted(sums.values(), key=lambda total: (total["kind"] != "tenant", -total["gpu_seconds"]))


def _add(total: Usage, part: Usage) -> None:
    total["gpu_seconds"] += part["gpu_seconds"]
    total["prorated"] |= part["prorated"]
    for figure in ("busy_seconds", "energy_j"):
        if (value := part[figure]) is not None:
            total[figure] = (total[figure] or 0) + value
    for name, lack in part["missing"].items():
        total["missing"].setdefault(name, {"reason": printable(lack["reason"]), "gpu_seconds": 0})
        total["missing"][name]["gpu_seconds"] += lack["gpu_seconds"]
