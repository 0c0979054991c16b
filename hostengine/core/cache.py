"""The newest value and the history of each planned field."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from math import inf

from hostengine.core.fields import FIELDS, Field, Kind, Missing, Value
from hostengine.core.host import Binding
from hostengine.core.limits import SAMPLE_BYTES
from hostengine.core.plan import Need, Plan, Retention

MIN_FRESH_S = 5
FRESH_INTERVALS = 3


class History:
    """Numeric samples, oldest first, in two flat arrays: 16 bytes each."""

    __slots__ = ("_is_of_events", "capacity", "retention", "times", "values")

    def __init__(self, field: Field) -> None:
        self.times = array("d")
        self.values: array[int] | array[float] = array("q") if field.type == "int" else array("d")
        self.retention = Retention(inf, 0)
        self.capacity = 0
        self._is_of_events = field.kind is Kind.EVENT

    def keep(self, retention: Retention, capacity: int) -> None:
        self.retention, self.capacity = retention, capacity
        self._trim(slack_s=0)

    def is_due(self, time: float) -> bool:
        """Another reader may have the field read faster: the history takes one sample in each of its intervals."""
        interval = self.retention.interval_s
        return self._is_of_events or not self.times or time // interval > self.times[-1] // interval

    def append(self, time: float, value: float) -> None:
        self.times.append(time)
        self.values.append(value)  # type: ignore[arg-type]  # Field.convert gives the array's type.
        self._trim(slack_s=self.retention.max_age_s / 32)  # In batches, as each one moves the whole array.
        if self._is_of_events and len(self.times) > self.capacity:
            del self.times[0], self.values[0]

    def after(self, time: float, now: float, limit: int) -> list[tuple[float, Value]]:
        start = max(bisect_right(self.times, time), bisect_left(self.times, now - self.retention.max_age_s))
        return list(zip(self.times[start : start + limit], self.values[start : start + limit], strict=True))

    def _trim(self, slack_s: float) -> None:
        if self.times and self.times[0] < (oldest := self.times[-1] - self.retention.max_age_s) - slack_s:
            expired = bisect_left(self.times, oldest)
            del self.times[:expired], self.values[:expired]


class Series:
    __slots__ = ("expires", "field", "fresh_s", "history", "time", "value")

    def __init__(self, field: Field) -> None:
        self.field = field
        self.value: Value = Missing.NO_SAMPLE
        self.time = -inf
        self.expires = self.fresh_s = inf
        self.history: History | None = None

    def follow(self, need: Need) -> None:
        if self.field.kind not in (Kind.STATIC, Kind.EVENT):
            self.fresh_s = max(MIN_FRESH_S, FRESH_INTERVALS * need.interval_s)
        if not need.retention or not (capacity := need.retention.samples(self.field.id)):
            self.history = None
            return
        self.history = self.history or History(self.field)
        self.history.keep(need.retention, capacity)
        if not self.history.times and not isinstance(self.value, str):
            self.history.append(self.time, self.value)

    def record(self, time: float, value: Value) -> None:
        self.time, self.value = time, value
        # A reason stands until the next reading, which never comes for a field that the GPU lacks.
        self.expires = inf if isinstance(value, Missing) else time + self.fresh_s
        if self.history and not isinstance(value, str) and self.history.is_due(time):
            self.history.append(time, value)

    def latest(self, now: float) -> Value:
        return self.value if now < self.expires else Missing.STALE

    def after(self, time: float, now: float, limit: int) -> list[tuple[float, Value]]:
        """The kept samples that are newer than `time`. Where none is kept, the newest value while it is fresh."""
        if self.history and self.history.after(-inf, now, 1):
            return self.history.after(time, now, limit)
        value = self.latest(now)
        return [] if isinstance(value, Missing) or self.time <= time else [(self.time, value)]


class Cache:
    def __init__(self) -> None:
        self.dropped: Counter[int] = Counter()  # Values outside their range, by field.
        self._series: dict[Binding, dict[int, Series]] = {}

    def follow(self, plan: Plan) -> None:
        """Hold exactly the planned series. This is how a detach or a deleted watch loses its values."""
        self._series = {
            binding: {field: self.of(binding).get(field) or Series(FIELDS[field]) for field in needs}
            for binding, needs in plan.items()
        }
        for binding, needs in plan.items():
            for field, need in needs.items():
                self._series[binding][field].follow(need)

    def of(self, binding: Binding) -> Mapping[int, Series]:
        return self._series.get(binding, {})

    def forget(self, binding: Binding) -> None:
        self._series.pop(binding, None)

    def record(self, binding: Binding, time: float, values: Mapping[int, Value]) -> None:
        planned = self.of(binding)
        for field, value in values.items():
            if value is Missing.OUT_OF_RANGE:
                self.dropped[field] += 1
            if series := planned.get(field):
                series.record(time, value)

    def next_expiry(self, now: float) -> float:
        """When the next value goes stale, unless it is read again."""
        return min((series.expires for series in self._all() if series.expires > now), default=inf)

    @property
    def history_bytes(self) -> int:
        return SAMPLE_BYTES * sum(len(series.history.times) for series in self._all() if series.history)

    @property
    def surplus_bytes(self) -> int:
        """What faster watches, since deleted, have left in histories that a slower watch still keeps."""
        histories = (series.history for series in self._all() if series.history)
        return SAMPLE_BYTES * sum(max(0, len(history.times) - history.capacity) for history in histories)

    def _all(self) -> Iterator[Series]:
        return (series for fields in self._series.values() for series in fields.values())
