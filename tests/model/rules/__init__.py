"""What can happen to a node. Each module here is an area, and each of its rules a function of the machine."""

from collections.abc import Callable
from typing import NamedTuple

PICK = range(60)  # Among whatever there is at that time.


class Rule(NamedTuple):
    happen: Callable
    weight: float
    among: Callable | None
    when: Callable | None
    choices: dict

    def is_possible(self, machine):
        return (not self.when or self.when(machine)) and (not self.among or self.among(machine))


RULES = {}


def rule(among=None, when=None, weight=1, **choices):
    """With `among`, it gets one of the things that this returns, and needs one. It also gets one of each `choices`."""

    def declare(happen):
        RULES[happen.__name__] = Rule(happen, weight, among, when, choices)
        return happen

    return declare


def pick(choices, number):
    return choices[number % len(choices)]


def slots_where(condition):
    return lambda m: [slot for slot, card in m.rig.cards.items() if condition(card)]


BOUND = slots_where(lambda card: card.driver == "nvidia")
