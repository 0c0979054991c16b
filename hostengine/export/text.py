"""Prometheus's text format.

prometheus-client would add `_total` to the names of dcgm-exporter's counters, and write whole numbers as floats.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

Samples = Iterator[tuple[str, float]]  # Each series' labels and value.
Rows = Iterable[tuple[Any, ...]]  # For each series, the value of every label in turn, and then its own.

_HELP_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n"})
_LABEL_ESCAPES = _HELP_ESCAPES | str.maketrans({'"': '\\"', "\0": "\ufffd", "\r": "\ufffd"})


def labels(pairs: Iterable[tuple[str, object]]) -> str:
    """Labels without their braces. One whose value is None is left out."""
    return ",".join([f'{name}="{_escaped(str(value))}"' for name, value in pairs if value is not None])


@lru_cache(maxsize=1024)  # The same few values recur in every scrape.
def _escaped(value: str) -> str:
    return value.translate(_LABEL_ESCAPES)


def labelled(names: tuple[str, ...], rows: Rows) -> Samples:
    return ((_labels_of(names, *row[:-1]), row[-1]) for row in rows)


@lru_cache(maxsize=2048, typed=True)  # So do the same series. Without `typed`, 1, 1.0 and True would be one key.
def _labels_of(names: tuple[str, ...], *values: object) -> str:
    return labels(zip(names, values, strict=True))


def true_if(condition: object) -> str | None:
    """For a label that only the unusual series has."""
    return "true" if condition else None


def family(name: str, kind: str, help: str, samples: Iterable[tuple[str, float]]) -> str:
    """A metric's lines, with each set of labels once. A metric with no series has none."""
    values = dict(samples)
    if not values:
        return ""
    lines = "".join([f"{name}{{{text}}} {value}\n" if text else f"{name} {value}\n" for text, value in values.items()])
    return f"# HELP {name} {help.translate(_HELP_ESCAPES)}\n# TYPE {name} {kind}\n{lines}"
