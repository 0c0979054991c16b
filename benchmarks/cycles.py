"""Attaches and detaches simulated GPUs over and over, and exits with 1 if anything of the engine's grows."""

import argparse
import itertools
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from hostengine.core import limits
from hostengine.modules.recorder.recording import AFTER_S, BEFORE_S
from tests.harness import POWER, TEMP, Engine, until

GPUS = list(range(8))
WARM_UP_S = BEFORE_S + 2 * AFTER_S  # Until then the flight recorder's samples grow, each detach adding gaps.
CHECKPOINTS = 10

# With how much each may exceed its figure at cycle 0. Memory moves by some pages, as do SQLite's free ones.
ALLOWED = {
    "engine MiB": 1.02,
    "driver MiB": 1.02,
    "engine fds": 1,
    "driver fds": 1,
    "engine threads": 1,
    "driver threads": 1,
    "database MiB": 1.02,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cycles", description=__doc__)
    parser.add_argument("cycles", nargs="?", type=int, default=1000, metavar="N", help="default: 1000")
    cycles = parser.parse_args().cycles
    if cycles < 1:
        parser.error("N must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Path(folder), preset="h100")
        try:
            first, *later = checkpoints(engine.start(), cycles)
        finally:
            engine.stop()
        assert "Traceback" not in engine.log, engine.log
    ratios = {}
    for name in ALLOWED:
        ratios[name] = max(figures[name] for figures in later) / first[name]
    show("last / cycle 0", (f"{later[-1][name] / first[name]:.3f}" for name in ALLOWED))
    show("most / cycle 0", (f"{ratio:.3f}" for ratio in ratios.values()))
    if grown := [name for name, ratio in ratios.items() if ratio > ALLOWED[name]]:
        sys.exit(f"not flat: {', '.join(grown)}")
    print("flat")


def checkpoints(engine, cycles):
    until(engine.reporting, GPUS)
    show("simulated", [*ALLOWED, "events so far"])
    measure(engine, "started")
    fill_journal(engine)
    measure(engine, "journal full")
    group = declare(engine.client)
    warm_at = time.monotonic() + WARM_UP_S
    for number in itertools.count():
        if time.monotonic() > warm_at:
            break
        cycle(engine, group, number)
    yield measure(engine, "cycle 0")
    for number in range(1, cycles + 1):
        cycle(engine, group, number)
        if number * CHECKPOINTS % cycles < CHECKPOINTS:
            yield measure(engine, f"cycle {number}")


def declare(client):
    group = client.create_group("team", GPUS)["id"]
    for each in (0, group):
        client.create_watch(each, [TEMP, POWER], interval_s=0.1, max_age_s=5)
        client.set_health_watch(each, ["all"], interval_s=1)
        client.set_policy(each, {"max_temperature_c": 90, "double_bit_ecc": True, "xid": True})
    return group


def cycle(engine, group, number):
    """In turn the whole driver by request, and one card through sysfs."""
    client = engine.client
    slot = number // 2 % len(GPUS)
    if number % 2:
        client.detach_driver()
        assert engine.reporting() == []
        client.attach_driver()
    else:
        engine.unbind(slot)
        assert slot not in engine.reporting()
        engine.bind(slot)
        client.add_to_group(group, [slot])
    until(engine.reporting, GPUS)
    assert client.health(group)["gpus"] == GPUS


def fill_journal(engine):
    """The journal grows up to its limit, which would look like a leak for the whole run. A drill adds one event."""
    client = engine.client
    for _ in range(limits.EVENTS):
        client.inject(0, POWER, 100, duration_s=1)
    client.remove_injections()
    assert newest_seq(engine) > limits.EVENTS


def measure(engine, label):
    """The least of several snapshots, which leaves out what is open only for a poll or a commit."""
    events = newest_seq(engine)
    snapshots = []
    for _ in range(10):
        time.sleep(0.2)
        snapshots.append(dict(snapshot(engine)))
    figures = {}
    for name in ALLOWED:
        figures[name] = min(each[name] for each in snapshots)
    show(label, [*(f"{figure:.4g}" for figure in figures.values()), events])
    return figures


def snapshot(engine):
    own = psutil.Process(engine.process.pid)
    (driver,) = own.children()
    for name, process in (("engine", own), ("driver", driver)):
        yield f"{name} MiB", process.memory_info().rss / 2**20
        yield f"{name} fds", process.num_fds()
        yield f"{name} threads", process.num_threads()
    yield "database MiB", database(engine).stat().st_size / 2**20


def newest_seq(engine):
    """From the file: asking the engine for its whole journal would itself take memory."""
    with closing(sqlite3.connect(f"file:{database(engine)}?mode=ro", uri=True)) as connection:
        return connection.execute("SELECT max(seq) FROM events").fetchone()[0]


def database(engine):
    return engine.state_dir / "simulated" / engine.preset / "state.db"


def show(label, cells):
    print(f"{label:<14}", *(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
