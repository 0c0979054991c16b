"""Sums the rows of a period."""

import sqlite3
from math import inf
from typing import Any, NamedTuple

from dcgmi_py import types
from hostengine.modules.ledger.accounts import KEYS, NO_UID, OTHER, Usage, kind_of
from hostengine.modules.ledger.schema import FIGURES

MAX_NAMES = 10_000


class Question(NamedTuple):
    by: str
    since: float = -inf
    until: float = inf
    sees_all: bool = True
    uid: int | None = None  # A reader who does not see all still sees this user's rows.


_SUMS = f"""
    SELECT
        CASE WHEN :sees_all OR uid = :uid OR (uid = {NO_UID} AND key LIKE '(%') THEN key ELSE '{OTHER}' END AS shown,
        {", ".join(f"total({figure} * share)" for figure in FIGURES)},
        max(busy_reason), max(energy_reason), min(share) < 1
    FROM (
        SELECT *, (min(last, :until) - max(first, :since)) / (last - first) AS share
        FROM (SELECT * FROM usage UNION ALL SELECT * FROM unsaved)
        WHERE report = :report AND last > :since AND first < :until
    )
    GROUP BY shown
"""


def report(connection: sqlite3.Connection, question: Question) -> list[types.Usage]:
    """Names come first, the largest at the top."""
    rows = connection.execute(_SUMS, question._asdict() | {"report": KEYS.index(question.by)}).fetchall()
    rows.sort(key=lambda row: row[1], reverse=True)
    names = [row for row in rows if row[0][0] != "("]
    unnamed = {row[0]: row for row in rows if row[0][0] == "("}
    if len(names) > MAX_NAMES:
        unnamed[OTHER] = _merged([*names[MAX_NAMES:], *(row for row in unnamed.values() if row[0] == OTHER)])
    return [_view(row) for row in (*names[:MAX_NAMES], *unnamed.values())]


def _merged(rows: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    _, *figures, busy_reasons, energy_reasons, cuts = zip(*rows, strict=True)
    return OTHER, *map(sum, figures), max(busy_reasons), max(energy_reasons), max(cuts)


def _view(row: tuple[Any, ...]) -> types.Usage:
    key, *figures, is_cut = row
    usage = Usage(*figures)
    missing: dict[str, types.Unmeasured] = {}
    if usage.seconds_without_busy:
        missing["busy_seconds"] = {"reason": usage.busy_reason, "gpu_seconds": round(usage.seconds_without_busy, 3)}
    if usage.seconds_without_energy:
        missing["energy_j"] = {"reason": usage.energy_reason, "gpu_seconds": round(usage.seconds_without_energy, 3)}
    return {
        "key": key,
        "kind": kind_of(key),
        "gpu_seconds": round(usage.seconds, 3),
        "busy_seconds": usage.measured_busy_seconds,
        "energy_j": usage.measured_energy_j,
        "missing": missing,
        "prorated": bool(is_cut),
    }
