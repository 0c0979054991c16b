"""Makes a run from a seed, and makes one that fails as short as it can."""

import gc
import random
import traceback
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from tests.model.machine import Machine
from tests.model.rules import PICK, RULES, entities, faults, hotplug, life, pick, repairs, requests, reservations
from tests.model.stand_ins import scripted_host

STEPS = 100  # In a run.
# A run weighs each area by one of these. In an even mix, no node would stay well for long enough to finish a repair.
AREAS = (hotplug, faults, entities, requests, reservations)
ANY_MIX = {life: (1,), repairs: (1,), **dict.fromkeys(AREAS, (0.1, 1, 1, 2))}
FOR_REPAIRS = {life: (0.5,), repairs: (2,), **dict.fromkeys(AREAS, (0.03, 0.1, 0.3))}
# Often none, so that several events fall between two polls, and often short, so that they fall in mid-attach.
PAUSES_S = (*[0] * 10, *[0.25] * 4, 0.5, 0.5, 0.75, 1, 1, 2)
NODES = {
    "gpus": (3, 2, 4),
    "expected": (0, 0, 3),
    "version": hotplug.VERSIONS,
    "init_s": (0, 0.75),
    "level": (*[None] * len(repairs.LIKELY_LEVELS), *repairs.LIKELY_LEVELS),
    "evicts": (False, True),
    "has_quotas": (False, True),
    "has_others": (False, True),
    "is_in_use": (False, True),
}


class Step(NamedTuple):
    name: str
    which: int
    arguments: dict
    pause_s: float


class Run:
    """A seed gives the same run for as long as the code and PYTHONHASHSEED stay the same."""

    def __init__(self, host, seed):
        self._host = host
        self._random = random.Random(seed)
        self.node = self._choose(NODES)
        self.steps = []
        self.story = []  # The steps of the last attempt, in words.

    def make(self):
        """Returns how often each rule was taken, and each kind of event journalled."""
        chance = self._random
        mix = chance.choice((ANY_MIX, FOR_REPAIRS, FOR_REPAIRS)) if self.node["level"] else ANY_MIX
        favour = {area.__name__: weight for area, weight in self._choose(mix).items()}
        names, weights = list(RULES), [rule.weight * favour[rule.happen.__module__] for rule in RULES.values()]
        with self._machine() as machine:
            while len(self.steps) < STEPS:
                (name,) = chance.choices(names, weights)
                if RULES[name].is_possible(machine):
                    self.steps.append(
                        Step(name, chance.choice(PICK), self._choose(RULES[name].choices), chance.choice(PAUSES_S))
                    )
                    self._take(machine, self.steps[-1])
        return Counter(step.name for step in self.steps), machine.rig.events

    def repeat(self, steps):
        with self._machine() as machine:
            for step in steps:
                if RULES[step.name].is_possible(machine):
                    self._take(machine, step)

    def shrink(self, failure):
        """Leaves out steps and pauses for as long as the same line fails."""
        size = len(self.steps)
        while size := size // 2:
            for start in reversed(range(0, len(self.steps), size)):
                self._keep_if_it_fails(self.steps[:start] + self.steps[start + size :], failure)
        for place in reversed(range(len(self.steps))):
            before, step, after = self.steps[:place], self.steps[place], self.steps[place + 1 :]
            if not self._keep_if_it_fails(before + after, failure) and step.pause_s:
                self._keep_if_it_fails([*before, step._replace(pause_s=0), *after], failure)

    def _keep_if_it_fails(self, steps, failure):
        try:
            self.repeat(steps)
        except Exception as error:
            if _place_of(error) == _place_of(failure):
                self.steps = steps
        return self.steps is steps

    def _choose(self, choices):
        return {name: self._random.choice(values) for name, values in choices.items()}

    @contextmanager
    def _machine(self):
        machine = Machine(self._host, **self.node)
        self.story = [f"a node with {self.node}"]
        try:
            machine.switch_on()
            yield machine
        finally:
            machine.rig.stop()

    def _take(self, machine, step):
        rule = RULES[step.name]
        chosen = [pick(rule.among(machine), step.which)] if rule.among else []
        self.story.append((machine.rig.now, step, chosen))
        rule.happen(machine, *chosen, **step.arguments)
        machine.pass_time(step.pause_s)
        machine.referee.after_rule()

    def tell(self):
        lines = self.story[:1]
        for now, step, chosen in self.story[1:]:
            arguments = [*map(repr, chosen), *(f"{name}={value!r}" for name, value in step.arguments.items())]
            lines.append(f"{now:8.2f} {step.name}({', '.join(arguments)}), then {step.pause_s} s")
        return "\n".join(lines)


class Outcome(NamedTuple):
    steps: Counter  # Of the runs that passed.
    events: Counter
    failures: dict  # In a line, by seed.


def run_all(seeds):
    gc.set_threshold(50_000)  # Each run leaves much in cycles, and to collect them often costs a tenth of the time.
    outcome = Outcome(Counter(), Counter(), {})
    with scripted_host() as host:
        for seed in seeds:
            try:
                steps, events = Run(host, seed).make()
            except Exception as error:
                outcome.failures[seed] = f"{error!r} at {_place_of(error)}"
            else:
                outcome.steps.update(steps)
                outcome.events.update(events)
    return outcome


def _place_of(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"
