"""The rule that splits a card's time and energy among its tenants. docs/usage.md states it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from hostengine.modules.ledger.accounts import IDLE, Account, Usage, nobody

IDLE_ACCOUNT = nobody(IDLE)


class Partition(NamedTuple):
    """A whole card, or one MIG instance."""

    size: float  # Its share of the card.
    busy: float | str  # The share of the time in which it ran kernels, or why that is not known.
    loads: Mapping[Account, float]  # Each tenant's processes' utilization. Only the proportions count.
    unmatched: Set[Account] = frozenset()  # They hold no time, which their pods or jobs hold already.


def split(partitions: Sequence[Partition], seconds: float, energy_j: float | str) -> dict[Account, Usage]:
    """The parts add up to `seconds` and `energy_j`, which is a reason if it is not known."""
    spare = 1 - sum(partition.size for partition in partitions)
    if spare > 1e-9:
        partitions = [*partitions, Partition(spare, 0, {})]
    usages: dict[Account, Usage] = defaultdict(Usage)
    for partition in partitions:
        _split_time(partition, seconds, usages)
    quiet_share = 1 - sum(usage.busy_seconds for usage in usages.values()) / seconds
    for usage in usages.values():
        if isinstance(energy_j, str):
            usage.seconds_without_energy = usage.seconds
            usage.energy_reason = energy_j
        else:
            usage.energy_j = energy_j * (usage.busy_seconds + max(0, quiet_share) * usage.seconds) / seconds
    return usages


def _split_time(partition: Partition, seconds: float, usages: Mapping[Account, Usage]) -> None:
    loads = partition.loads or {IDLE_ACCOUNT: 0}
    total_load = sum(loads.values())
    holders = loads.keys() - partition.unmatched or loads.keys()
    for account, load in loads.items():
        held = seconds * partition.size / len(holders) if account in holders else 0
        usage = usages[account]
        usage.seconds += held
        if isinstance(partition.busy, str):
            usage.seconds_without_busy += held
            usage.busy_reason = partition.busy
        elif total_load:
            usage.busy_seconds += seconds * partition.size * partition.busy * (load / total_load)
        else:
            usage.busy_seconds += held * partition.busy
