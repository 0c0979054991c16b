"""Prints what a run has found."""

from collections import Counter

from tests.month import sizes
from tests.month.faults import FAULTS
from tests.month.harmless import HARMLESS
from tests.month.referee import Error

WEEKS_TO_FILL = 2


def print_report(sites):
    """Returns whether all is well."""
    _print_stories(sites)
    is_flat = _print_sizes(sites)
    mistakes = [site.mistake for site in sites if site.mistake]
    errors = Counter(mistake.error for mistake in mistakes)
    print()
    for mistake in mistakes:
        print(mistake)
    for title, kinds in (
        ("Healthy nodes drained", (Error.DRAINED_HEALTHY, Error.KEPT_OUT)),
        ("Broken nodes left in service", (Error.NOT_DRAINED, Error.RETURNED_BROKEN)),
    ):
        parts = ", ".join(f"{errors[kind]} {kind.value}" for kind in kinds)
        print(f"{title}: {sum(errors[kind] for kind in kinds)} ({parts})")
    return is_flat and not mistakes


def _print_stories(sites):
    counts = sum((site.counts for site in sites), Counter())
    delays = [delay for site in sites for delay in site.node.referee.delays]
    print(f"{'fault':<28}{'times':>6}{'slowest drain':>15}{'bound':>8}  cure")
    for name, fault in FAULTS.items():
        if name in counts:
            slowest = max((f"{seconds:13.0f} s" for each, seconds in delays if each == name), default="none")
            print(f"{name:<28}{counts[name]:>6}{slowest:>15}{fault.bound_s:>6} s  {fault.cure.name.lower()}")
    print(f"\nHarmless: {_listed({name: counts[name] for name in HARMLESS if name in counts})}")
    print(f"Also: {_listed({name: n for name, n in counts.items() if name not in HARMLESS and name not in FAULTS})}")


def _print_sizes(sites):
    is_flat = True
    for site in sites:
        node = site.node
        share = node.awake_s / node.elapsed
        print(f"\n{node.name} ({node.host.preset}) was awake for {node.awake_s:,.0f} s, {share:.1%} of its time")
        print(*sizes.Sizes._fields, sep="  ")
        for row in site.sizes:
            print(*(f"{round(value, 1):>{len(name)}g}" for name, value in row._asdict().items()), sep="  ")
        if site.mistake:
            continue
        middle = site.sizes[1]
        last = site.sizes[-1]
        problems = sizes.growth(middle, last)
        if (
            site.role.keeps_engine
            and middle.day >= 7 * WEEKS_TO_FILL
            and not (sizes.is_full(middle) and last.starts == 1)
        ):
            problems.append("its engine was restarted, or its journal and jobs were not full by the second row")
        judged = (
            "Flat" if sizes.is_full(middle) else "Flat in descriptors, threads and files (the rest is not yet full)"
        )
        print(f"NOT FLAT: {'; '.join(problems)}" if problems else f"{judged} since the second row")
        is_flat &= not problems
    print("\nThe ledger and the recordings are meant to grow for longer than this. They are only held to their limits.")
    return is_flat


def _listed(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"
