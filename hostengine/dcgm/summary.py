"""The figures that DCGM gives of a field's samples, added up one sample at a time."""

from math import inf


class Summary:
    def __init__(self) -> None:
        self.count = 0
        self._minimum = inf
        self._maximum = -inf
        self._sum: float = 0
        self._twice_the_area: float = 0  # So that whole numbers stay exact.
        self._first: float = 0
        self._last: float = 0
        self._last_us = 0

    def add(self, time_us: int, value: float) -> None:
        if self.count:
            self._twice_the_area += (self._last + value) * (time_us - self._last_us)
        else:
            self._first = value
        self.count += 1
        self._minimum = min(self._minimum, value)
        self._maximum = max(self._maximum, value)
        self._sum += value
        self._last = value
        self._last_us = time_us

    def figures(self, mask: int) -> list[float]:
        """Those whose bits are set, in that order. The integral is over microseconds."""
        mean = self._sum / (self.count or 1)
        difference = self._last - self._first
        every = (self._minimum, self._maximum, mean, self._sum, self.count, self._twice_the_area / 2, difference)
        return [figure for bit, figure in enumerate(every) if mask >> bit & 1]
