"""The field table. Each field is one row of fields.csv, whose columns CONTRIBUTING.md explains.

The driver process parses only the rows that it is asked to read. The engine has them all, in `fields.py`.
"""

import csv
import pkgutil
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from functools import cache
from typing import NamedTuple

from hostengine.core.entity import GPU, GPU_INSTANCE

INT64_MAX = 2**63 - 1
XID_FIELD = 230

_TEXT = (pkgutil.get_data(__package__, "fields.csv") or b"").decode() + "\n"


class Missing(StrEnum):
    """Why there is no value."""

    NOT_SUPPORTED = auto()
    NO_PERMISSION = auto()
    TIMED_OUT = auto()
    FAILED = auto()
    OUT_OF_RANGE = auto()
    NO_SAMPLE = auto()
    STALE = auto()
    LOST = auto()
    HUNG = auto()
    PAUSED = auto()


Value = int | float | str  # A Missing is a str too: test for it first.


class Kind(StrEnum):
    POLLED = auto()
    STATIC = auto()  # Read once per attach.
    SLOW = auto()  # Costly, so read once an hour.
    RATE = auto()  # The source is a running total.
    EVENT = auto()  # Announced by the driver, never read.


class Field(NamedTuple):
    id: int
    name: str
    older_names: tuple[str, ...]
    tag: str
    type: str
    unit: str
    low: int
    high: int
    ceiling: str  # What limits it on one card: a name in driver/ceilings.py, or none.
    kind: Kind
    kinds: tuple[str, ...]  # Of the entities that have a value of their own.
    source: str
    multiplier: int
    divisor: int
    help: str
    metric: str  # The name that dcgm-exporter, and so most dashboards, use.
    keeps_best: bool = False  # Its highest value is remembered, on an entity that must stay.

    @property
    def is_per_instance(self) -> bool:
        return GPU_INSTANCE in self.kinds

    @property
    def is_numeric(self) -> bool:
        return self.type in ("int", "float")

    @property
    def is_lasting(self) -> bool:
        """Its value does not go stale."""
        return self.kind in (Kind.STATIC, Kind.SLOW, Kind.EVENT)

    @property
    def is_profiling(self) -> bool:
        return self.source.startswith("NVML_GPM_")

    def convert(self, raw: Value) -> Value:
        """Turn what the source gave into the field's type and unit."""
        if not isinstance(raw, (int, float)) or self.type == "record":
            return raw
        value = raw * self.multiplier if self.divisor == 1 else raw / self.divisor
        if not self.low <= value <= self.high:  # NaN fails this too.
            return Missing.OUT_OF_RANGE
        return int(value) if self.type == "int" else float(value)


def metric_name(name: str, older_names: Iterable[str]) -> str:
    return next((older for older in older_names if older.isupper()), name)


def _parse(row: dict[str, str]) -> Field:
    span, _, ceiling = row["valid"].partition(" ")
    low, _, high = span.partition("..")
    scale = row["scale"]
    return Field(
        id=int(row["id"]),
        name=row["name"],
        older_names=tuple(row["older_names"].split()),
        tag=row["tag"],
        type=row["type"],
        unit=row["unit"],
        low=int(low or 0),
        high=int(high or INT64_MAX),
        ceiling=ceiling,
        kind=Kind(row["kind"]),
        kinds=(GPU, GPU_INSTANCE) if row["scope"] == "mig" else (GPU,),
        source=row["source"],
        multiplier=int(scale[1:]) if scale.startswith("*") else 1,
        divisor=int(scale[1:]) if scale.startswith("/") else 1,
        help=row["help"],
        metric=metric_name(row["name"], row["older_names"].split()),
    )


def all_rows() -> Iterator[Field]:
    return map(_parse, csv.DictReader(_TEXT.splitlines()))


@cache
def row_of(field_id: int) -> Field:
    (row,) = csv.DictReader([_line_at(0), _line_at(_TEXT.index(f"\n{field_id},") + 1)])
    return _parse(row)


def _line_at(start: int) -> str:
    return _TEXT[start : _TEXT.index("\n", start)]
