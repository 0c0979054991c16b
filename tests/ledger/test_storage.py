import asyncio
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest

from hostengine.modules.ledger import book, copies, counters, merging, report
from hostengine.modules.ledger.accounts import KEYS, Account, Entry, Usage, gap
from hostengine.modules.ledger.file import Batch, LedgerFile
from hostengine.modules.ledger.meter import Mark
from hostengine.modules.ledger.report import Question
from hostengine.store import StoreError

DAY = 86400
START = 1_790_000_100  # At a quarter of an hour.
ANN = Account("ann", job="1", uid=1000)
BOB = Account("bob", job="2", uid=1001)


@pytest.fixture
def file(tmp_path):
    return LedgerFile(tmp_path / "ledger.db")


def entry(first, seconds=60):
    return Entry(first, first + seconds, Usage(seconds, seconds / 2, seconds * 100))


def save(file, entries):
    file.save(Batch(str(time.monotonic_ns()), entries, {}))


def seconds(rows):
    return {row["key"]: row["gpu_seconds"] for row in rows}


def held(file, by="user", **more):
    return seconds(file.report(Question(by, **more), []))


def test_a_period_that_cuts_a_row_gets_its_share_and_says_so(file):
    save(file, [(ANN, entry(START, 600)), (BOB, entry(START, 100))])
    rows = file.report(Question("user", until=START + 150), [])
    assert [(row["key"], row["gpu_seconds"], row["prorated"]) for row in rows] == [
        ("ann", 150, True),
        ("bob", 100, False),
    ]
    assert held(file, since=START + 150) == {"ann": 450}


def test_a_reader_sees_only_the_own_names_and_the_same_total(file):
    save(file, [(ANN, entry(START)), (BOB, entry(START)), (gap("detached"), entry(START))])
    assert held(file, "job", sees_all=False, uid=1000) == {"1": 60, "(other)": 60, "(gap: detached)": 60}
    assert held(file, sees_all=False) == {"(other)": 120, "(gap: detached)": 60}


@pytest.mark.parametrize("zone", ["Asia/Kathmandu", "America/New_York", "America/Santiago"])
def test_old_days_end_at_the_nodes_midnight_also_where_the_clocks_change(file, monkeypatch, zone):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            first, since, until, last = (datetime(2026, month, 1).timestamp() for month in (8, 9, 12, 12))
            save(file, [(gap("engine_down"), entry(first, last + DAY - first)), (ANN, entry(since - 30))])
            file.tidy(last + 30 * DAY)
    finally:
        time.tzset()
    rows = file.report(Question("user", since, until), [])
    assert seconds(rows) == {"ann": 30, "(gap: engine_down)": until - since}
    assert not any(row["prorated"] for row in rows)


def test_a_flood_of_jobs_costs_only_the_names_of_the_smallest(file, monkeypatch):
    monkeypatch.setattr(merging, "DAILY_BYTES", 10_000)
    flood = [(ANN._replace(job=f"short-{number}"), entry(START + number * 200, 5)) for number in range(2000)]
    save(file, [*flood, (BOB, entry(START, 600))])
    file.tidy(START + 30 * DAY)
    jobs = held(file, "job")
    assert (sum(jobs.values()), jobs["2"]) == (10_600, 600)
    assert len(jobs) < 100
    assert held(file) == {"ann": 10_000, "bob": 600}


def test_a_flood_of_users_is_bounded_too(file, monkeypatch):
    monkeypatch.setattr(merging, "RECENT_BYTES", 10_000)
    save(file, [(Account(str(uid), uid=uid), entry(START, 5)) for uid in range(1000)])
    file.tidy(START)
    with closing(sqlite3.connect(file.path)) as connection:
        assert connection.execute("SELECT count(*) FROM usage").fetchone()[0] < 5 * 110
    assert [sum(held(file, by).values()) for by in KEYS] == [5000] * 5


def test_a_report_sums_the_names_beyond_its_limit(file, monkeypatch):
    monkeypatch.setattr(report, "MAX_NAMES", 1)
    save(file, [(ANN, entry(START, 20)), (BOB, entry(START, 30))])
    assert held(file) == {"bob": 30, "(other)": 20}


def test_400_days_are_kept_even_if_the_clock_leaps(file):
    save(file, [(ANN, entry(START + day * DAY)) for day in range(450)])
    file.tidy(START + 450 * DAY)
    assert 400 <= held(file)["ann"] / 60 <= 408
    save(file, [(gap("engine_down"), entry(START + 5000 * DAY, 400 * DAY))])
    file.tidy(START + 5400 * DAY)
    assert held(file)["ann"] / 60 >= 400


def test_a_damaged_file_is_set_aside_and_a_newer_one_is_left_alone(file):
    file.path.write_bytes(b"not a database" * 100)
    assert file.marks() == {}
    assert file.path.with_name("ledger.damaged-1.db").exists()
    assert file.damage
    with closing(sqlite3.connect(file.path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = file.path.read_bytes()
    with pytest.raises(StoreError, match="newer release"):
        save(file, [(ANN, entry(START))])
    assert file.path.read_bytes() == before


class FailingFile(LedgerFile):
    is_full = True
    writes_anyway = False  # As when only the last sync fails.

    def save(self, batch):
        if self.writes_anyway or not self.is_full:
            super().save(batch)
        if self.is_full:
            raise StoreError("database or disk is full")


@pytest.mark.parametrize("writes_anyway", [False, True])
def test_charges_wait_for_a_full_disk_and_count_once(tmp_path, monkeypatch, writes_anyway):
    monkeypatch.setattr(book, "MAX_UNSAVED", 3)
    file = FailingFile(tmp_path / "ledger.db")
    file.writes_anyway = writes_anyway

    async def scenario():
        kept = book.Book(file, "run")
        for quarter in range(4):
            kept.add({ANN: entry(START + 900 * quarter)}, {})
            await kept.save()
        assert kept.error
        assert seconds(await kept.report(Question("user"))) == {"ann": 240}
        kept.add({BOB: entry(START + 3600)}, {})
        file.is_full = False
        await kept.save()
        assert not kept.error

    asyncio.run(scenario())
    assert held(file) == pytest.approx({"ann": 60, "(gap: not_stored)": 240})


def test_counters_are_bounded_never_fall_and_name_only_what_is_shown():
    totals = counters.Counters()
    before = {}
    for minute in range(40):
        jobs = {ANN._replace(job=f"{minute}-{number}"): entry(START) for number in range(20)}
        totals.add(jobs, ["job"], 60 * minute)
        now = {key: usage.seconds for key, usage in totals.totals["job"].items()}
        assert len(now) <= counters.MAX_NAMES + 1
        assert all(now[key] >= before[key] for key in now.keys() & before.keys())
        before = now
    assert not any(key.startswith("0-") for key in now)
    assert len(now) > 1
    assert list(totals.totals["user"]) == ["(other)"]
    totals.add({}, [], 60 * 40)
    assert list(totals.totals["job"]) == ["(other)"]


def mark(at_s):
    return {"gpu": Mark("run", "boot", at_s, START + at_s, "binding", 1000 * at_s)}


def overwrite_last_page(path):
    path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096)


HARMS = {
    "overwritten": lambda path: path.write_bytes(b"not a database" * 100),
    "one page": overwrite_last_page,
    "one byte": lambda path: path.write_bytes(path.read_bytes().replace(b'["run"', b'\xff"run"')),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_file_costs_only_the_names_since_its_daily_copy(file, monkeypatch, harm):
    file.save(Batch("1", [(ANN, entry(START))], mark(60)))
    file.tidy(START)
    file.save(Batch("2", [(BOB, entry(START + 60))], mark(120)))
    file.tidy(START)  # The copy is not yet due.
    HARMS[harm](file.path)
    monkeypatch.setattr(copies, "COPY_S", 0)
    file.marks()
    file.tidy(START)  # Damage never reaches the copy.
    file.save(Batch("3", [(ANN, entry(START + 120))], mark(180)))
    rows = file.report(Question("user"), [])
    assert seconds(rows) == {"ann": 120, "(gap: not_stored)": 60}
    assert rows[1]["energy_j"] == 60
    assert ["daily copy" in each for each in file.damage] == [True]
    assert file.copy.stat().st_mode & 0o777 == file.path.stat().st_mode & 0o777 == 0o600


def test_a_start_finds_the_copy_and_a_damaged_copy_is_set_aside_too(file):
    file.save(Batch("1", [(ANN, entry(START))], mark(60)))
    file.tidy(START)
    file.path.unlink()
    assert LedgerFile(file.path).marks() == mark(60)
    for path in (file.path, file.copy):
        path.write_bytes(path.read_bytes()[:200])
    assert held(file) == {}
    assert file.path.with_name("ledger.db.damaged-1.gz").exists()
    assert "starts afresh" in file.damage[0]
