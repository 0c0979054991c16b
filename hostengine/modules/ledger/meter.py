"""Turns two readings of a card into the charges for the time between them. It has no clock and no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from hostengine.modules.ledger.accounts import Account, Usage, gap
from hostengine.modules.ledger.split import Partition, split

INTERVAL_S = 4  # A multiple of the basic watch's, so that it wakes nothing.
GAP_S = 15  # A reading does not stand for a longer time than this.
SHORTEST_S = 0.001
LONGEST_GAP_S = 400 * 86400
MAX_WATTS = 10_000  # A counter that rises faster has jumped.


class Mark(NamedTuple):
    """How far a card has been charged. It is stored together with the charges, so that no time is charged twice."""

    run: str  # Tells one start of the engine from another.
    boot_id: str
    monotonic: float
    unix: float
    binding_id: str = ""
    counter_mj: float | None = None  # The last value that could be read,
    counter_age_s: float = 0  # and how long before this mark that was.


class Reading(NamedTuple):
    binding_id: str
    counter_mj: float | str  # Or why there is none.
    partitions: Sequence[Partition] | str  # Or why the card cannot be seen.


class Charges(NamedTuple):
    seconds: float
    usages: dict[Account, Usage]
    mark: Mark


def charge(before: Mark | None, now: Mark, reading: Reading) -> Charges:
    """`now` has only the run and the times. The mark in the answer is the next call's `before`."""
    seconds = _seconds_between(before, now) if before else 0
    mark = _next_mark(before, now, reading, seconds)
    if not before or not seconds:
        return Charges(0, {}, mark)
    energy_j = _energy_j(before, reading, seconds)
    reason = _gap_reason(before, now, reading, seconds)
    if reason or isinstance(reading.partitions, str):
        usages = split([Partition(1, reason, {gap(reason): 0})], seconds, energy_j)
    elif before.counter_age_s and not isinstance(energy_j, str):
        # The counter's rise also covers the time in which it could not be read, and that may have had other tenants.
        usages = split(reading.partitions, seconds, "no_sample")
        usages[gap("no_sample")] = Usage(energy_j=energy_j)
    else:
        usages = split(reading.partitions, seconds, energy_j)
    return Charges(seconds, usages, mark)


def lost_between(before: Mark, after: Mark) -> Charges:
    """For a time whose charges were stored and then lost."""
    counter_mj = "no_sample" if after.counter_mj is None else after.counter_mj
    return charge(before._replace(run=after.run), after, Reading(after.binding_id, counter_mj, "not_stored"))


def _seconds_between(before: Mark, now: Mark) -> float:
    is_same_boot = before.boot_id == now.boot_id
    seconds = now.monotonic - before.monotonic if is_same_boot else now.unix - before.unix
    return min(seconds, LONGEST_GAP_S) if seconds > SHORTEST_S else 0


def _next_mark(before: Mark | None, now: Mark, reading: Reading, seconds: float) -> Mark:
    if not isinstance(reading.counter_mj, str):
        return now._replace(binding_id=reading.binding_id, counter_mj=reading.counter_mj)
    if not before:
        return now
    age_s = before.counter_age_s + seconds
    return now._replace(binding_id=before.binding_id, counter_mj=before.counter_mj, counter_age_s=age_s)


def _energy_j(before: Mark, reading: Reading, seconds: float) -> float | str:
    if isinstance(reading.counter_mj, str):
        return reading.counter_mj
    if before.counter_mj is None:
        return "no_sample"
    rise_j = (reading.counter_mj - before.counter_mj) / 1000
    most_j = MAX_WATTS * (before.counter_age_s + seconds + GAP_S)
    return rise_j if before.binding_id == reading.binding_id and 0 <= rise_j <= most_j else "counter_reset"


def _gap_reason(before: Mark, now: Mark, reading: Reading, seconds: float) -> str:
    if before.run != now.run:
        return "engine_down"
    if isinstance(reading.partitions, str):
        return reading.partitions
    return "engine_paused" if seconds > GAP_S else ""
