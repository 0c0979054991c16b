"""Names a GPU that is much slower than the others of its model in the same run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dcgmi_py.types import Finding
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.diagnostics.parameters import SettingsOfTest

PEER_RATE = "best_peer_gb_per_s"
PEAK_POWER = "peak_power_w"
STEADY_S = 3  # In a shorter test, every sample may have missed the load.
# Unpinned copies are left out, as they measure the host's CPU.
LINK_RATES = ("pinned_to_gpu_gb_per_s", "pinned_to_host_gb_per_s", PEER_RATE)


class Sibling(NamedTuple):
    model: str | None
    has_nvlink_to_peers: bool | None  # A rate over NVLink cannot be compared with one over PCIe.
    figures: Mapping[str, float]


def find_lag(own: Sibling, others: list[Sibling], settings: SettingsOfTest) -> Iterator[Finding]:
    from statistics import median_high

    tolerance = _tolerance(settings)
    for figure, value in own.figures.items():
        kind = _kind(figure, settings)
        if not tolerance or not kind:
            continue
        comparable = [other.figures[figure] for other in others if _is_alike(own, other, figure)]
        usual = median_high(comparable) if comparable else 0
        if value < (1 - tolerance) * usual:
            yield finding(kind, f"{figure} is {value:g}, {1 - value / usual:.0%} under its siblings' {usual:g}")


def _tolerance(settings: SettingsOfTest) -> float:
    """As a fraction."""
    dcgm = float(settings.get("gflops_tolerance_pcnt") or settings.get("tolerance_pcnt", 0))
    if not dcgm:
        return float(settings["slower_than_siblings_pcnt"]) / 100
    return dcgm if dcgm < 1 else dcgm / 100  # DCGM's parameters are fractions, in spite of their names.


def _kind(figure: str, settings: SettingsOfTest) -> str | None:
    if figure in LINK_RATES:
        return "slow_link"
    if figure.endswith(("gflops", "mb_per_s")):
        return "slower_than_siblings"
    if figure == PEAK_POWER and settings.get("target_power_min_ratio") and settings.duration_s >= STEADY_S:
        return "low_power"
    return None


def _is_alike(own: Sibling, other: Sibling, figure: str) -> bool:
    if other.model != own.model or figure not in other.figures:
        return False
    if figure == PEAK_POWER:
        return other.figures.get("power_limit_w") == own.figures.get("power_limit_w")
    return figure != PEER_RATE or other.has_nvlink_to_peers == own.has_nvlink_to_peers
