"""For `benchmarks.scale`: parts in this process, since a real clock would take days to fill them."""

import asyncio
import tempfile
import time
import tracemalloc
from functools import partial
from math import inf
from pathlib import Path

from benchmarks import ledger
from hostengine.core.cache import Cache
from hostengine.core.entity import Entity
from hostengine.core.plan import plan
from hostengine.modules.ledger.file import LedgerFile
from hostengine.modules.ledger.report import Question
from hostengine.modules.recorder.archive import Archive
from hostengine.modules.recorder.files import Files
from hostengine.modules.recorder.recording import OpenRecording
from tests.harness import TEMP


def cpu_ms(actions, runs=5):
    """The least of each. The actions take turns, and waits for the disk do not count."""
    least = [inf] * len(actions)
    for _ in range(runs):
        for place, action in enumerate(actions):
            began = time.process_time()
            action()
            least[place] = min(least[place], 1000 * (time.process_time() - began))
    return least


def peak_mib(action):
    """Of Python's objects."""
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


class FullHistory:
    def __init__(self, seconds):
        self.cache = Cache()
        self.gpu = Entity("gpu", "")
        self.now = 0
        self.cache.apply(plan({self.gpu: {TEMP: {1: seconds}}}, []))
        self.record(2 * seconds)

    def record(self, samples):
        for _ in range(samples):
            self.now += 1
            self.cache.record(self.gpu, self.now, {TEMP: 40})

    def read(self):
        series = self.cache.of(self.gpu)[TEMP]
        after = 0
        while page := series.after(after, self.now, limit=2000):
            after = page[-1][0]


def compare_histories(factors):
    histories = [FullHistory(86_400 * factor) for factor in factors]
    yield "days of one field's history", *factors
    yield "memory, MiB", *(history.cache.history_bytes / 2**20 for history in histories)
    yield "100,000 more samples, ms", *cpu_ms([partial(each.record, 100_000) for each in histories])
    yield "all of it is read, ms", *cpu_ms([history.read for history in histories])


def compare_ledgers(factors):
    """The larger is still below the size at which rows are merged."""
    days = 30
    with tempfile.TemporaryDirectory() as folder:
        files = [LedgerFile(Path(folder, f"{factor}.db")) for factor in factors]
        pods = [100 * factor for factor in factors]
        fills = [partial(ledger.fill, file, days, count) for file, count in zip(files, pods, strict=True)]
        reports = [partial(file.report, Question("pod"), []) for file in files]
        yield f"pods in the ledger, in {days} days", *(days * count for count in pods)
        yield "they are stored, ms", *cpu_ms(fills, runs=1)
        yield "the file, MB", *(file.path.stat().st_size / 1e6 for file in files)
        yield "it is tidied, ms", *cpu_ms([partial(file.tidy, time.time()) for file in files])
        yield "a report by pod, ms", *cpu_ms(reports)
        yield "its memory, MiB", *map(peak_mib, reports)


async def record(archive, count):
    for number in range(1, count + 1):
        incident = {"id": f"node:{number}", "time": number, "severity": "warning", "message": "it is too hot"}
        recording = OpenRecording(number, incident, False, None, None, number)
        archive.put(recording.heading, recording.snapshot([], number))
        await archive.save()


def list_entries(archive):
    return [archive.entry(number) for number in sorted(archive.headings)]


def compare_recordings(factors):
    """They have no samples, whose cost would hide that of their number."""
    with tempfile.TemporaryDirectory() as folder:
        starts = [partial(Archive, Files(Path(folder, str(factor))), print) for factor in factors]
        archives = [start() for start in starts]
        counts = [100 * factor for factor in factors]
        saves = [partial(asyncio.run, record(*each)) for each in zip(archives, counts, strict=True)]
        yield "recordings", *counts
        yield "they are stored, ms", *cpu_ms(saves, runs=1)
        yield "they are read at a start, ms", *cpu_ms(starts)
        yield "its memory, MiB", *map(peak_mib, starts)
        yield "they are listed, ms", *cpu_ms([partial(list_entries, archive) for archive in archives])


PARTS = {"history": compare_histories, "ledger": compare_ledgers, "recordings": compare_recordings}
