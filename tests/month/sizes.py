"""What an engine takes, and whether that stays flat."""

import os
from typing import NamedTuple

import psutil

MB = 1_000_000
# The limits that the manual states.
EVENTS = 10_000
JOBS = 1024
LEDGER_MB = 100
RECORDINGS_MB = 100
# What may be added from the middle of the run to its end.
MEMORY_SHARE = 0.03
DATABASE_SHARE = 0.1  # Repairs and diagnostics have not reached their limits of 100, and rows differ in size.
SPARE_THREADS = min(32, os.cpu_count() + 4)  # The event loop starts up to so many workers, as it needs them.


class Sizes(NamedTuple):
    day: float
    starts: int  # Of the engine, so far.
    engine_mb: float
    driver_mb: float
    descriptors: int
    threads: int
    events: int
    jobs: int
    database_mb: float
    ledger_mb: float
    recordings_mb: float
    other_files: int


def measure(node):
    events = _count_events(node)
    jobs = len(node.ask("GET", "jobs"))
    node.run(2)
    engine = psutil.Process(node.engine.pid)
    drivers = engine.children()
    left = {path for path in node.host.folder.rglob("*") if path.is_file() and not path.is_relative_to(node.host.root)}

    def take_mb(*patterns):
        paths = {path for pattern in patterns for path in node.host.folder.glob(pattern)}
        left.difference_update(paths)
        return sum(path.stat().st_size for path in paths) / MB

    return Sizes(
        day=node.elapsed / 86_400,
        starts=node.starts,
        engine_mb=engine.memory_info().rss / MB,
        driver_mb=sum(driver.memory_info().rss for driver in drivers) / MB,
        descriptors=sum(process.num_fds() for process in (engine, *drivers)),
        threads=node.engine.threads,
        events=events,
        jobs=jobs,
        database_mb=take_mb("state.db", "state.copy.db"),
        ledger_mb=take_mb("ledger.db", "ledger.db.gz"),
        recordings_mb=take_mb("recordings/*.json.gz"),
        other_files=len(left),
    )


def _count_events(node):
    numbers = [0]
    while page := node.ask("GET", f"events?since={numbers[-1]}"):
        numbers += [event["seq"] for event in page]
    [oldest] = node.ask("GET", "events?limit=1")  # New ones may have pushed some out meanwhile.
    return sum(number >= oldest["seq"] for number in numbers)


def is_full(sizes):
    """Until the journal and the jobs' records are, memory and the database are meant to grow."""
    return sizes.events >= EVENTS and sizes.jobs >= JOBS


def growth(middle, last):
    """What is not flat, or is over its limit."""
    most = {
        "descriptors": middle.descriptors,
        "threads": middle.threads + SPARE_THREADS,
        "other_files": middle.other_files,
        "events": EVENTS,
        "jobs": JOBS,
        "ledger_mb": LEDGER_MB,
        "recordings_mb": RECORDINGS_MB,
    }
    if is_full(middle):
        most["database_mb"] = middle.database_mb * (1 + DATABASE_SHARE)
        most["engine_mb"] = middle.engine_mb * (1 + MEMORY_SHARE)
        most["driver_mb"] = middle.driver_mb * (1 + MEMORY_SHARE)
    found = last._asdict()
    return [f"{name} is {found[name]:g}, and may be {limit:g}" for name, limit in most.items() if found[name] > limit]
