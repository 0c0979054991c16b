"""What the ledger costs with 64 processes, and a year's report from a full file: `python -m benchmarks.ledger`."""

import random
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import host
from benchmarks.measures import cpu_ms_each_second, median_ms, print_head, print_row
from hostengine.modules.ledger.accounts import KEYS, Account, Entry, Usage
from hostengine.modules.ledger.file import Batch, LedgerFile
from tests.harness import until

GPUS = 8
PROCESSES = 64
SECONDS = 120  # Two of the ledger's writes.
DAYS = 410
PODS_A_DAY = 5000
DAY_S = 86400
WITHOUT_LEDGER = """
from hostengine import main
from hostengine.modules.ledger import Ledger

Ledger.required_watches = lambda self: ()
Ledger.evaluate = lambda self, now: None
main.main()
"""


def engine_with(folder, pids, has_ledger=True):
    return host.engine_on(folder, GPUS, pids=pids, program=None if has_ledger else WITHOUT_LEDGER)


def fill(file, days, pods_a_day):
    """Each short pod has a name of its own, and so has its container and its job."""
    today = time.time() // DAY_S * DAY_S
    for day in range(days):
        entries = []
        for number in range(pods_a_day):
            team = random.randrange(20)
            pod = f"team-{team}/training-sweep-{day}-{number}"
            account = Account(f"user{team}", f"{day}{number:04}", random.randbytes(6).hex(), pod, f"team-{team}", team)
            first = today - (days - day) * DAY_S + number * DAY_S / pods_a_day
            seconds = random.uniform(5, 120)
            entries.append((account, Entry(first, first + seconds, Usage(seconds, seconds / 2, seconds * 300))))
        file.save(Batch(str(day), entries, {}))
        if day % 7 == 0 or day == days - 1:
            file.tidy(entries[-1][1].last)


def compare_cpu(folder, pids):
    with engine_with(folder / "on", pids) as on, engine_with(folder / "off", pids, has_ledger=False) as off:
        until(lambda: any(row["kind"] == "tenant" for row in on.client.usage()))
        time.sleep(10)  # For the work of starting to end.
        print_head("ledger", "none")
        print_row(
            f"CPU with {PROCESSES} processes, ms a second", *cpu_ms_each_second([on.process, off.process], SECONDS)
        )


def time_reports(folder, pids):
    with engine_with(folder, pids) as engine:
        file = LedgerFile(folder / "full.db")
        fill(file, DAYS, PODS_A_DAY)
        file.copy.unlink()
        file.tidy(time.time())
        size_mb = (file.path.stat().st_size + file.copy.stat().st_size) / 1e6
        print_head("measured", "goal")
        print_row(f"{DAYS} days of {PODS_A_DAY} pods, MB", size_mb, 100)
        file.path.replace(engine.state_dir / "ledger.db")
        reports = [partial(engine.client.usage, by, since=time.time() - 365 * DAY_S) for by in KEYS]
        for by, took_ms in zip(KEYS, median_ms(reports, 5), strict=True):
            print_row(f"a year by {by}, ms", took_ms, 1000)


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(PROCESSES)]
        for job in jobs:
            stack.callback(job.kill)
        pids = [job.pid for job in jobs]
        compare_cpu(Path(folder), pids)
        time_reports(Path(folder, "year"), pids)


if __name__ == "__main__":
    main()
