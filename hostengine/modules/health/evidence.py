"""One GPU's values, as a rule sees them."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.records import LINKS, Link

WINDOW_S = 60


class NoValue(Exception):
    """The rule cannot be judged."""


class Past:
    """What the rules need to know of one GPU's earlier samples."""

    def __init__(self) -> None:
        self.window_s: float = WINDOW_S
        self.links_seen_up: set[int] = set()
        self.has_switches = False
        self._totals: dict[int, float] = {}
        self._steps: dict[int, deque[tuple[float, float]]] = {}

    def note(self, values: Mapping[int, Value], counters: Iterable[int], now: float) -> None:
        for counter in counters:
            steps = self._steps.setdefault(counter, deque())
            if not isinstance(total := values.get(counter, Missing.NO_SAMPLE), str):
                if (step := total - self._totals.get(counter, total)) > 0:  # A counter that falls was reset.
                    steps.append((now, step))
                self._totals[counter] = total
            while steps and steps[0][0] < now - self.window_s:
                steps.popleft()
        if isinstance(links := cast(tuple[Link, ...] | None, values.get(LINKS.id)), tuple):
            self.links_seen_up |= {link.number for link in links if link.is_up}

    def rise(self, counter: int) -> float:
        return sum(step for _, step in self._steps.get(counter, ()))


@dataclass
class Evidence:
    """Remembers what the rule looked at, and what it could not."""

    values: Mapping[int, Value]
    past: Past
    injected: Mapping[int, Value] = field(default_factory=dict)
    read: dict[str, Value] = field(default_factory=dict)
    quiet: set[str] = field(default_factory=set)  # Counters that did not rise, and so are no evidence.
    gaps: dict[int, Missing] = field(default_factory=dict)
    is_void: bool = True  # The rule came to no verdict, good or bad.

    @property
    def seen(self) -> dict[str, Value]:
        return {name: value for name, value in self.read.items() if name not in self.quiet}

    def __getitem__(self, field_id: int) -> float:
        return self.total([field_id])

    def total(self, fields: Iterable[int]) -> float:
        return sum(self._numbers(fields).values())

    def highest(self, fields: Iterable[int]) -> float:
        return max(self._numbers(fields).values())

    def rise(self, counters: Iterable[int]) -> float:
        """Within the window."""
        rises = {}
        for counter, total in self._numbers(counters).items():
            real = self.values[counter]
            added = max(0, total - (0 if isinstance(real, str) else real))
            rises[counter] = self.past.rise(counter) + added
            if not rises[counter]:
                self.quiet.add(FIELDS[counter].metric)
        return sum(rises.values())

    @property
    def links(self) -> tuple[Link, ...]:
        if isinstance(links := self.values[LINKS.id], Missing):
            self.gaps[LINKS.id] = links
            raise NoValue
        return cast(tuple[Link, ...], links)

    def _numbers(self, fields: Iterable[int]) -> dict[int, float]:
        """Those that have a value. Each generation of GPU has only some of a kind of counter."""
        values = {field_id: self.injected.get(field_id, self.values[field_id]) for field_id in fields}
        numbers = {field_id: value for field_id, value in values.items() if not isinstance(value, str)}
        self.read |= {FIELDS[field_id].metric: value for field_id, value in numbers.items()}
        self.gaps |= {field_id: value for field_id, value in values.items() if isinstance(value, Missing)}
        if not numbers:
            raise NoValue
        return numbers
