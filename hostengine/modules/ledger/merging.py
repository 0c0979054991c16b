"""Keeps the file small. Rows are added to one another, so totals stay as they are until a day expires."""

import sqlite3

from hostengine.modules.ledger.accounts import GAP, KEYS, NO_UID, OTHER
from hostengine.modules.ledger.schema import ADD_ON_CONFLICT, FIGURES, RECENT_S, day_of

DAYS = 400
# What each report may take. The five stay well under 100 MB, and each is summed in under a second.
RECENT_BYTES = 2_000_000
DAILY_BYTES = 6_000_000
_SIZE = "length(CAST(key AS BLOB)) + 90"
_REST = f"first, last, {', '.join(FIGURES)}, busy_reason, energy_reason"


def tidy(connection: sqlite3.Connection, now: float) -> None:
    connection.create_function("day_of", 1, day_of, deterministic=True)
    for report in range(len(KEYS)):
        with connection:
            _merge_into_days(connection, report, day_of(now - RECENT_S))
    expired = _last_expired_day(connection)
    for report in range(len(KEYS)):
        with connection:
            connection.execute("DELETE FROM usage WHERE report = ? AND is_daily AND bucket <= ?", (report, expired))
            _fit(connection, f"report = {report} AND is_daily = 0", RECENT_BYTES)
            _fit(connection, f"report = {report} AND is_daily = 1", DAILY_BYTES)


def _last_expired_day(connection: sqlite3.Connection) -> int | None:
    """Days on which a card was seen are counted, so that a clock that is set years ahead expires nothing."""
    days = """
        SELECT DISTINCT bucket FROM usage WHERE report = 0 AND is_daily = 1 AND key NOT LIKE ?
        ORDER BY bucket DESC LIMIT 1 OFFSET ?
    """
    found = connection.execute(days, (f"{GAP}%", DAYS)).fetchone()
    return found[0] if found else None


def _merge_into_days(connection: sqlite3.Connection, report: int, before: int) -> None:
    old = f"FROM usage WHERE report = {report} AND is_daily = 0 AND bucket < {before}"
    connection.execute(f"INSERT INTO usage SELECT report, 1, day_of(bucket), key, uid, {_REST} {old} {ADD_ON_CONFLICT}")
    connection.execute(f"DELETE {old}")


def _fit(connection: sqlite3.Connection, rows: str, budget: int) -> None:
    """The smallest rows lose their names, and if that is not enough, their owners."""
    for is_mergeable, uid in (("key NOT LIKE '(%'", "uid"), (f"uid != {NO_UID} OR key NOT LIKE '(%'", NO_UID)):
        [size] = connection.execute(f"SELECT total({_SIZE}) FROM usage WHERE {rows}").fetchone()
        if size <= budget:
            return
        # A tenth more than is needed, since the rows that take their place have a size too.
        connection.execute(f"""
            CREATE TEMP TABLE smallest AS SELECT * FROM (
                SELECT *, sum({_SIZE}) OVER (ORDER BY seconds, bucket ROWS UNBOUNDED PRECEDING) AS freed
                FROM usage WHERE {rows} AND ({is_mergeable})
            ) WHERE freed <= {size - 0.9 * budget}
        """)
        chosen = "(bucket, key, uid) IN (SELECT bucket, key, uid FROM smallest)"
        connection.execute(f"DELETE FROM usage WHERE {rows} AND {chosen}")
        merged = f"SELECT report, is_daily, bucket, '{OTHER}', {uid}, {_REST} FROM smallest WHERE true"
        connection.execute(f"INSERT INTO usage {merged} {ADD_ON_CONFLICT}")
        connection.execute("DROP TABLE smallest")
