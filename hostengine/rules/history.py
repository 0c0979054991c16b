"""What rules need to know of one entity's earlier samples."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hostengine.core.fields import Missing, Value

WINDOW_S = 60


class _Rise(NamedTuple):
    time: float
    amount: float


class RuleHistory:
    def __init__(self, interval_s: float = 0) -> None:
        self.interval_s = interval_s  # Between samples. Zero if the entity is not watched.
        self.true_since: dict[str, float] = {}  # When each condition that holds now began to.
        self.totals: dict[int, float] = {}  # The last known value of each counter.
        self._known_at: dict[int, float] = {}
        self._rises: dict[int, deque[_Rise]] = {}
        self._latest_rises: dict[int, float] = {}

    @property
    def window_s(self) -> float:
        return max(WINDOW_S, 2 * self.interval_s)

    def resume(self, totals: Mapping[int, float], known_at: float) -> None:
        """Count from totals that an earlier engine stored."""
        self.totals |= totals
        self._known_at |= dict.fromkeys(totals, known_at)

    def note(self, values: Mapping[int, Value], counters: Iterable[int], now: float) -> None:
        """Take in the newest values. A counter's first value is no rise, and one that falls was reset."""
        self._latest_rises = {}
        for counter in counters:
            value = values.get(counter, Missing.NO_SAMPLE)
            if isinstance(value, str):
                continue
            if value > self.totals.get(counter, value):
                self._note_rise(counter, value - self.totals[counter], now)
            self.totals[counter] = value
            self._known_at[counter] = now
        for rises in self._rises.values():
            while rises and rises[0].time < now - self.window_s:
                rises.popleft()

    def rise(self, counter: int) -> float:
        """Within the window."""
        return sum(rise.amount for rise in self._rises.get(counter, ()))

    def latest_rise(self, counter: int) -> float:
        """At the latest call of `note`, however long before that the counter was last known."""
        return self._latest_rises.get(counter, 0)

    def _note_rise(self, counter: int, amount: float, now: float) -> None:
        self._latest_rises[counter] = amount
        # After a gap that is longer than the window, only the window's share of the rise counts.
        share = self.window_s / max(self.window_s, now - self._known_at[counter])
        self._rises.setdefault(counter, deque()).append(_Rise(now, amount * share))
