"""The newest value and the history of each planned field."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import inf

from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, Field, Kind, Missing, Value
from hostengine.core.limits import SAMPLE_BYTES
from hostengine.core.plan import EVENT_SAMPLES, Need, Plan, has_history

MIN_FRESH_S = 5
FRESH_INTERVALS = 3
OVERSHOOT = 33 / 32  # Old samples are dropped in batches, since each drop moves the whole array.


Sample = tuple[float, Value]


class History:
    """One sample from each interval, however often the field is read. Two flat arrays make it 16 bytes each."""

    __slots__ = ("_interval_s", "_is_of_events", "max_age_s", "times", "values")

    def __init__(self, field: Field, interval_s: float) -> None:
        self.times = array("d")
        self.values: array[int] | array[float] = array("q") if field.type == "int" else array("d")
        self.max_age_s = 0.0
        self._interval_s = interval_s
        self._is_of_events = field.kind is Kind.EVENT

    def offer(self, time: float, value: float) -> None:
        times = self.times
        if times and not self._is_of_events and time // self._interval_s <= times[-1] // self._interval_s:
            return
        times.append(time)
        self.values.append(value)  # type: ignore[arg-type]  # Field.convert gives the array's type.
        if times[0] < time - self.max_age_s * OVERSHOOT:
            self._drop(bisect_left(times, time - self.max_age_s))
        if self._is_of_events and len(times) > EVENT_SAMPLES:
            self._drop(1)

    def after(self, time: float, now: float, limit: int) -> Iterator[Sample]:
        start = max(bisect_right(self.times, time), bisect_left(self.times, now - self.max_age_s))
        return zip(self.times[start : start + limit], self.values[start : start + limit], strict=True)

    def _drop(self, count: int) -> None:
        del self.times[:count], self.values[:count]


class Series:
    __slots__ = ("expires", "field", "fresh_s", "histories", "time", "value")

    def __init__(self, field: Field) -> None:
        self.field = field
        self.value: Value = Missing.NO_SAMPLE
        self.time = -inf
        self.expires = self.fresh_s = inf
        self.histories: dict[float, History] = {}  # By interval.

    def apply(self, need: Need) -> None:
        if not self.field.is_lasting:
            self.fresh_s = max(MIN_FRESH_S, FRESH_INTERVALS * need.interval_s)
        ages = need.ages if has_history(self.field.id) else {}
        self.histories = {step: self.histories.get(step) or History(self.field, step) for step in ages}
        for step, history in self.histories.items():
            history.max_age_s = ages[step]
            if not history.times and not isinstance(self.value, str):
                history.offer(self.time, self.value)

    def record(self, time: float, value: Value) -> None:
        self.time = time
        self.value = value
        # A reason stands until the next reading, which is long in coming for a field that the GPU lacks.
        self.expires = inf if type(value) is Missing else time + self.fresh_s
        if self.histories and not isinstance(value, str):
            for history in self.histories.values():
                history.offer(time, value)

    def latest(self, now: float) -> Value:
        return self.value if now < self.expires else Missing.STALE

    def after(self, time: float, now: float, limit: int) -> list[Sample]:
        """The kept samples that are newer than `time`. Where none is kept, the newest value while it is fresh."""
        histories = self.histories.values()
        if any(history.times and history.times[-1] >= now - history.max_age_s for history in histories):
            return sorted({sample for history in histories for sample in history.after(time, now, limit)})[:limit]
        value = self.latest(now)
        return [] if isinstance(value, Missing) or self.time <= time else [(self.time, value)]


class Cache:
    def __init__(self) -> None:
        self.dropped: Counter[int] = Counter()  # Values outside their range, by field.
        self._series: dict[Entity, dict[int, Series]] = {}

    def apply(self, plan: Plan) -> None:
        """Hold exactly the planned series. This is how a detach or a deleted watch loses its values."""
        self._series = {
            entity: {field: self.of(entity).get(field) or Series(FIELDS[field]) for field in needs}
            for entity, needs in plan.items()
        }
        for entity, needs in plan.items():
            for field, need in needs.items():
                self._series[entity][field].apply(need)

    def of(self, entity: Entity) -> Mapping[int, Series]:
        return self._series.get(entity, {})

    def forget(self, entity: Entity) -> None:
        self._series.pop(entity, None)

    def record(self, entity: Entity, time: float, values: Mapping[int, Value]) -> None:
        planned = self.of(entity)
        out_of_range = Missing.OUT_OF_RANGE  # To look up an enum's member takes as long as to record a value.
        for field, value in values.items():
            if value is out_of_range:
                self.dropped[field] += 1
            if series := planned.get(field):
                series.record(time, value)

    def oldest_sample(self, entity: Entity, fields: Iterable[int]) -> float | None:
        """Its time, among the values of these fields that can go stale."""
        found = map(self.of(entity).get, fields)
        return min([series.time for series in found if series and series.expires < inf], default=None)

    def is_behind(self, entity: Entity, now: float) -> bool:
        """Some sampled value is more than two fifths of the way to being stale."""
        sampled = (series for series in self.of(entity).values() if series.field.kind is not Kind.EVENT)
        return any(series.expires < inf and now - series.time > 0.4 * series.fresh_s for series in sampled)

    def next_expiry(self, now: float) -> float:
        """When the next value goes stale, unless it is read again."""
        return min((series.expires for series in self._all() if series.expires > now), default=inf)

    @property
    def history_bytes(self) -> int:
        return SAMPLE_BYTES * sum(len(h.times) for series in self._all() for h in series.histories.values())

    def _all(self) -> Iterator[Series]:
        return (series for fields in self._series.values() for series in fields.values())
