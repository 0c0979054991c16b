"""Level 1: what NVML and the host show without any load."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dcgmi_py.types import Finding
from hostengine.core.fields import FIELDS, Missing, Value, named
from hostengine.core.inventory import Gpu
from hostengine.core.module import Symptom
from hostengine.core.node import Node
from hostengine.modules.diagnostics.findings import finding, of_rule
from hostengine.modules.diagnostics.plan import Settings

PERSISTENCE, WIDTH, MAX_WIDTH = map(named, ("PERSISTENCE_MODE", "PCIE_LINK_WIDTH", "PCIE_MAX_LINK_WIDTH"))

Values = Mapping[int, Value]


class Examiner(NamedTuple):
    """The health rules. Given fresh values, `examine` says what is wrong, and what it could not read."""

    fields: tuple[int, ...]
    examine: Callable[[Gpu, Values, float], tuple[Sequence[Symptom], Mapping[int, Missing]]]


def fields_for(examiner: Examiner) -> list[int]:
    return list({*examiner.fields, PERSISTENCE, WIDTH, MAX_WIDTH})


def check(node: Node, examiner: Examiner, gpu: Gpu, values: Values, settings: Settings) -> Iterator[Finding]:
    if node.supervisor.library_error:
        yield finding("library", f"a new program cannot use NVML: {node.supervisor.library_error}")
    for bus_id in (bus_id for bus_id, driver in node.host.cards.items() if driver == "nouveau"):
        yield finding("nouveau", f"nouveau is bound to the card at {bus_id}")
    symptoms, gaps = examiner.examine(gpu, values, time.monotonic())
    yield from (of_rule(*symptom) for symptom in symptoms)

    own = [WIDTH, MAX_WIDTH]
    if settings["require_persistence_mode"]:
        own.append(PERSISTENCE)
        if values[PERSISTENCE] == 0:
            yield finding("persistence", "persistence mode is off")
    width, expected = values[WIDTH], settings["expected_pci_width"] or values[MAX_WIDTH]
    if not isinstance(width, str) and not isinstance(expected, str) and width < expected:
        yield finding("pcie_width", f"the PCIe link is x{width:g}, and should be x{expected:g}")
    yield from unread({**gaps, **{field: values[field] for field in own}})


def check_count(node: Node) -> list[Finding]:
    return [finding("missing_gpu", p.message) for p in node.problems if p.missing]


def unread(values: Values) -> Iterator[Finding]:
    """What a model does not have is no gap."""
    gaps = [
        f"{FIELDS[field].metric} ({why})"
        for field, why in values.items()
        if isinstance(why, Missing) and why is not Missing.NOT_SUPPORTED
    ]
    if gaps:
        more = f" and {len(gaps) - 3} more" if len(gaps) > 3 else ""
        yield finding("unread", f"these could not be checked: {', '.join(gaps[:3])}{more}")


def check_device_files(root: Path, minor: int | None) -> list[Finding]:
    """This can block."""
    paths = [root / "dev/nvidiactl", *([root / f"dev/nvidia{minor}"] if minor is not None else [])]
    return [
        finding("permissions", f"{path} {'cannot be read and written' if path.exists() else 'is missing'}")
        for path in paths
        if not os.access(path, os.R_OK | os.W_OK)
    ]
