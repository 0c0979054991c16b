"""One entity's values, as a rule sees them."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.records import Record
from hostengine.core.view import NodeView
from hostengine.rules.history import RuleHistory
from hostengine.rules.surroundings import Slot, Surroundings

JITTER_S = 0.5  # Of a sample's arrival.

T = TypeVar("T")


class NoValue(Exception):
    """A value that the rule needs is missing, so it cannot be judged."""


class Evidence:
    """For one run of one check. It records what the check read, and what was missing."""

    def __init__(
        self,
        values: Mapping[int, Value],
        history: RuleHistory,
        now: float,
        *,
        node: NodeView | None = None,
        entity: Entity | None = None,
        surroundings: Surroundings | None = None,
        injected: Mapping[int, Value] | None = None,
        is_watched: bool = False,
        was_raised: bool = False,
        was_failure: bool = False,
    ) -> None:
        self.values = values  # The real ones. To read them here is not recorded.
        self.history = history
        self._now = now
        self.is_watched = is_watched  # False for a single look, as by a diagnostic or a drill.
        self.was_raised = was_raised  # The rule has an open incident on this entity.
        self.was_failure = was_failure  # That incident is a failure.
        self.read: dict[str, Value] = {}  # By the name on /metrics.
        self.gaps: dict[int, Missing] = {}
        self.are_gaps_reported = False  # A check sets this if another rule says why its values are missing.
        self.is_judged = False  # The check has come to a verdict, good or bad.
        self.is_timeless = True  # The check has used only its values and limits, so it would find the same again.
        self.limits: Mapping[str, float] = {}  # The rule's own, as the site has set them.
        self._node = node
        self._entity = entity
        self._surroundings = surroundings
        self._injected = injected or {}
        self._steady: set[str] = set()  # Counters that did not rise.

    def judge(self, check: Callable[["Evidence"], T | None]) -> T | None:
        """What the check finds. If it lacks a value, that is None and `is_judged` stays false."""
        try:
            found = check(self)
        except NoValue:
            return None
        self.is_judged = True
        return found

    @property
    def relevant(self) -> dict[str, Value]:
        """What was read, without the counters that did not rise."""
        return {name: value for name, value in self.read.items() if name not in self._steady}

    # What a check can ask. Unless it says otherwise, each raises NoValue if none of its fields has a value.

    @property
    def now(self) -> float:
        self.is_timeless = False
        return self._now

    @property
    def slot(self) -> Slot:
        """Only a GPU has one."""
        if self._surroundings is None:
            raise NoValue
        return self._surroundings

    @property
    def surroundings(self) -> Surroundings:
        """Only a GPU has them."""
        if self._surroundings is None:
            raise NoValue
        self.is_timeless = False
        return self._surroundings

    @property
    def node(self) -> NodeView:
        """For what other entities show. That is not recorded, and a drill does not change it."""
        if self._node is None:
            raise NoValue
        self.is_timeless = False
        return self._node

    @property
    def entity(self) -> Entity:
        if self._entity is None:
            raise NoValue
        return self._entity

    def best(self, field_id: int) -> float | None:
        """The highest value that this entity has had, in any boot. None if it is not remembered."""
        if self._node is None:
            raise NoValue
        return self._node.best(self.entity, field_id)

    def text(self, field_id: int) -> str:
        value = self._injected.get(field_id, self.values[field_id])
        if isinstance(value, Missing):
            self.gaps[field_id] = value
            raise NoValue
        self.read[FIELDS[field_id].metric] = value
        return str(value)

    def __getitem__(self, field_id: int) -> float:
        return self._numbers([field_id])[field_id]

    def get(self, field_id: int) -> float | None:
        """None if there is no value, for a field that the check can do without."""
        try:
            return self[field_id]
        except NoValue:
            return None

    def total(self, fields: Iterable[int]) -> float:
        return sum(self._numbers(fields).values())

    def highest(self, fields: Iterable[int]) -> float:
        return max(self._numbers(fields).values())

    def rise(self, counters: Iterable[int]) -> float:
        """Within the window. An injected value adds what it is above the real one."""
        total = 0.0
        for counter, value in self._numbers(counters).items():
            rise = self.history.rise(counter) + self._excess(counter, value)
            if not rise:
                self._steady.add(FIELDS[counter].metric)
            total += rise
        self.is_timeless &= not total
        return total

    def latest_rise(self, counters: Iterable[int]) -> float:
        """Since the counters were last known. In a drill, only what the injected values add."""
        numbers = self._numbers(counters)
        if self._injected:
            return sum(self._excess(counter, value) for counter, value in numbers.items())
        total = sum(self.history.latest_rise(counter) for counter in numbers)
        self.is_timeless &= not total
        return total

    def record(self, record: Record[T]) -> T:
        value = self.values[record.id]
        if isinstance(value, Missing):
            self.gaps[record.id] = value
            raise NoValue
        return cast(T, value)

    def note(self, name: str, value: Value) -> None:
        """Add to the incident's evidence what is not the value of a numeric field."""
        self.read[name] = value

    def describe_rise(self, amount: float, what: str) -> str:
        # The window's share of one error in a long gap is less than one.
        return f"{max(amount, 1):.0f} {what} in the last {self.history.window_s:.0f} s"

    def has_lasted(self, name: str, holds: bool, seconds: float = 0) -> bool:
        """Whether the watch has seen the condition of this name for so long, and in two samples at least."""
        true_since = self.history.true_since
        if self.is_watched:
            if holds:
                true_since.setdefault(name, self.now)
            else:
                true_since.pop(name, None)
        if not holds:
            return False
        lasted_s = self.now - true_since.get(name, self.now)
        return lasted_s > max(seconds, self.history.interval_s + JITTER_S)

    def is_confirmed(self, name: str, holds: bool) -> bool:
        """A watch waits for a second sample before it raises an incident. A single look has to trust its only one."""
        if not self.is_watched:
            return holds
        return self.has_lasted(name, holds) or (holds and self.was_raised)

    def is_overdue(self, name: str, holds: bool, seconds: float) -> bool:
        """The condition has lasted for so long, and services have had time to start. A restart does not undo that."""
        has_lasted = self.has_lasted(name, holds, seconds)
        if not holds or self.node.is_booting(self.now):
            return False
        return self.was_failure or (has_lasted and not self.node.is_driver_new(self.now))

    @property
    def awaits_services(self) -> bool:
        """A GPU's fault may only mean that the driver's services are yet to start. A detach repairs nothing."""
        return self.surroundings.is_booting or (self.surroundings.is_driver_new and not self.was_failure)

    def _excess(self, counter: int, value: float) -> float:
        real = self.values[counter]
        if isinstance(real, str):
            return max(0, value)
        return max(0, value - real)

    def _numbers(self, fields: Iterable[int]) -> dict[int, float]:
        """Those that have a value. Each generation of GPU has only some of a kind of counter."""
        numbers: dict[int, float] = {}
        for field_id in fields:
            value = self._injected.get(field_id, self.values[field_id])
            if isinstance(value, Missing):
                self.gaps[field_id] = value
            elif not isinstance(value, str):
                numbers[field_id] = value
                name = FIELDS[field_id].metric
                self.read[name] = value
                self._steady.discard(name)
        if not numbers:
            raise NoValue
        return numbers
