"""Names a GPU that is much slower than the others of its model in the same run."""

from collections.abc import Hashable, Iterator, Mapping
from statistics import median_high
from typing import NamedTuple

from dcgmi_py.types import Finding
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.diagnostics.plan import Settings

PEER_RATE = "best_peer_gb_per_s"
# Unpinned copies are left out, as they measure the host's CPU.
LINK_RATES = ("pinned_to_gpu_gb_per_s", "pinned_to_host_gb_per_s", PEER_RATE)


class Sibling(NamedTuple):
    model: str | None
    wiring: Hashable  # Only GPUs that reach their peers in the same way can be compared in that.
    figures: Mapping[str, float]


def lag(own: Sibling, others: list[Sibling], settings: Settings) -> Iterator[Finding]:
    # DCGM's parameter is a fraction, in spite of its name.
    dcgm = float(settings.get("gflops_tolerance_pcnt", 0))
    tolerance = (dcgm if dcgm < 1 else dcgm / 100) or float(settings["slower_than_siblings_pcnt"]) / 100
    for figure, value in own.figures.items():
        if not tolerance or not (figure in LINK_RATES or figure.endswith(("gflops", "mb_per_s"))):
            continue
        alike = (o for o in others if o.model == own.model and (figure != PEER_RATE or o.wiring == own.wiring))
        rates = [other.figures[figure] for other in alike if figure in other.figures]
        if value < (1 - tolerance) * (usual := median_high(rates or [0])):
            message = f"{figure} is {value:g}, {1 - value / usual:.0%} under its siblings' {usual:g}"
            yield finding("slow_link" if figure in LINK_RATES else "slower_than_siblings", message)
