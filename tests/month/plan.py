"""Deals the stories out to the nodes, from a seed. Each story is dealt once before any is dealt again."""

from itertools import cycle, islice
from typing import NamedTuple

from tests.month.faults import FAULTS, Cure
from tests.month.harmless import DAY_S, ENDS_ENGINE, HARMLESS

# For each node and day. With four nodes and 30 days, each fault comes twice, and each harmless story three times.
FAULTS_PER_DAY = 2 * len(FAULTS) / 120
HARMLESS_PER_DAY = 3 * len(HARMLESS) / 120
# By day, for the node that keeps its engine. Within two weeks its journal is full, and its code is all loaded.
FIXED = (
    *((day, "crash_loop") for day in (*range(1, 9), 18, 25)),
    (2.5, "uncorrectable_ecc"),
    (3.5, "upgrade_in_maintenance"),
)


class Role(NamedTuple):
    preset: str
    round_hours: float
    keeps_engine: bool = False  # One process runs throughout, since a restart would hide a leak.


ROLES = (Role("h100", 1.25, keeps_engine=True), Role("a100", 12), Role("h100", 12), Role("b200", 12))


def deal(random, roles, days):
    """Each node's stories, with their times in seconds."""
    hands = [[] for _ in roles]
    for deck, per_day in ((FAULTS, FAULTS_PER_DAY), (HARMLESS, HARMLESS_PER_DAY)):
        names = [name for name in deck if any(suits(name, role) for role in roles)]
        random.shuffle(names)
        for name in islice(cycle(names), round(per_day * days * len(roles))):
            suited = [hand for hand, role in zip(hands, roles, strict=True) if suits(name, role)]
            random.shuffle(suited)
            min(suited, key=len).append((random.uniform(0, days - 0.5) * DAY_S, name))
    for hand, role in zip(hands, roles, strict=True):
        if role.keeps_engine:
            hand += [(day * DAY_S, name) for day, name in FIXED if day < days]
    return hands


def suits(name, role):
    if name in HARMLESS:
        return not (role.keeps_engine and name in ENDS_ENGINE)
    fault = FAULTS[name]
    needs_boot = fault.cure >= Cure.REBOOT and not fault.is_mended_live
    return not (role.keeps_engine and needs_boot) and not (fault.needs_switches and role.preset == "b200")
