"""The ledger's tables. A row has what one key used in one bucket: a quarter of an hour, or a day."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from hostengine.modules.ledger.accounts import KEYS, Account, Entry, Usage

VERSION = 1
QUARTER_S = 900  # Every time zone's midnight is at the start of one.
RECENT_S = 7 * 86400  # What is older is kept by the day.

FIGURES = ("seconds", "busy_seconds", "energy_j", "seconds_without_busy", "seconds_without_energy")

# `report` is an index into KEYS. `first` and `last` enclose the times at which the key was charged.
_COLUMNS = f"""
    report INTEGER, is_daily INTEGER, bucket INTEGER, key TEXT, uid INTEGER, first REAL, last REAL,
    {", ".join(f"{figure} REAL" for figure in FIGURES)}, busy_reason TEXT, energy_reason TEXT,
    PRIMARY KEY (report, is_daily, bucket, key, uid)
"""
CREATE = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS usage ({_COLUMNS}) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS marks (uuid TEXT PRIMARY KEY, mark TEXT);
    CREATE TABLE IF NOT EXISTS last_batch (id TEXT);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
CREATE_UNSAVED = f"CREATE TEMP TABLE unsaved ({_COLUMNS})"
VALUES = f"VALUES ({', '.join('?' * 14)})"
ADD_ON_CONFLICT = f"""
    ON CONFLICT (report, is_daily, bucket, key, uid) DO UPDATE SET
    first = min(first, excluded.first), last = max(last, excluded.last),
    {", ".join(f"{figure} = {figure} + excluded.{figure}" for figure in FIGURES)},
    busy_reason = max(busy_reason, excluded.busy_reason), energy_reason = max(energy_reason, excluded.energy_reason)
"""


def day_of(time: float) -> int:
    """The midnight before it, in the node's time zone."""
    return int(datetime.fromtimestamp(time).replace(hour=0, minute=0, second=0, microsecond=0, fold=0).timestamp())


def rows_of(entries: Iterable[tuple[Account, Entry]]) -> Iterator[tuple[object, ...]]:
    for account, entry in entries:
        for is_daily, bucket, first, last in _buckets(entry):
            usage = Usage()
            usage.add(entry.usage, (last - first) / (entry.last - entry.first))
            figures = [getattr(usage, figure) for figure in FIGURES]
            rest = (account.uid, first, last, *figures, usage.busy_reason, usage.energy_reason)
            yield from ((report, is_daily, bucket, account[report], *rest) for report in range(len(KEYS)))


def _buckets(entry: Entry) -> Iterator[tuple[bool, int, float, float]]:
    """Only a gap is longer than a few minutes."""
    first = entry.first
    while first < entry.last:
        is_daily = entry.last - first > RECENT_S
        if is_daily:
            bucket = day_of(first)
            end = day_of(bucket + timedelta(hours=36).total_seconds())  # A day may have 23 or 25 hours.
        else:
            bucket = int(first // QUARTER_S * QUARTER_S)
            end = bucket + QUARTER_S
        last = min(max(end, first + 1), entry.last)
        yield is_daily, bucket, first, last
        first = last
