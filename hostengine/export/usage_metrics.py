"""The hostengine_* series of the ledger."""

from collections.abc import Iterator

from hostengine.export.metrics import Metrics
from hostengine.export.text import Rows
from hostengine.modules.ledger import Ledger
from hostengine.modules.ledger.accounts import Usage

METRICS = Metrics[Ledger]()


@METRICS.add("GPU-seconds held.", "by", "key")
def usage_gpu_seconds_total(ledger: Ledger) -> Rows:
    """`by` is `user`, `job`, `container`, `pod` or `namespace`. Each has all of the cards' time, so choose one."""
    return ((by, key, round(usage.seconds, 3)) for by, key, usage in _totals(ledger))


@METRICS.add("GPU-seconds in which kernels ran.", "by", "key")
def usage_busy_seconds_total(ledger: Ledger) -> Rows:
    """A key whose busy time was never measured has no series."""
    for by, key, usage in _totals(ledger):
        if usage.measured_busy_seconds is not None:
            yield by, key, usage.measured_busy_seconds


@METRICS.add("The cards' energy, in joules.", "by", "key")
def usage_energy_joules_total(ledger: Ledger) -> Rows:
    """A key whose energy was never measured has no series."""
    for by, key, usage in _totals(ledger):
        if usage.measured_energy_j is not None:
            yield by, key, usage.measured_energy_j


@METRICS.add("1 while the ledger's file cannot be read or written.")
def usage_store_failing(ledger: Ledger) -> int:
    return int(ledger.error is not None)


def _totals(ledger: Ledger) -> Iterator[tuple[str, str, Usage]]:
    for by, totals in ledger.totals().items():
        yield from ((by, key, usage) for key, usage in totals.items())
