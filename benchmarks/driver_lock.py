"""The engine's calls to a slow NVML, and its share of the driver's lock beside nvitop-exporter's.

`python -m benchmarks.driver_lock [--seconds 60] [--interval 1]`. It fails unless the engine's share is the smaller,
on idle GPUs and on GPUs that each run a process.
"""

import argparse
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks import host
from benchmarks.cost import GPUS, peer_on
from benchmarks.measures import print_head, print_row
from tests import namespaces

SHOWN = 8
USAGE = struct.Struct("112sQQ")  # As in latency.c.


def read_usage(path):
    """The calls so far and the microseconds for which they held the lock, by function."""
    calls = Counter()
    held_us = Counter()
    for name, count, microseconds in USAGE.iter_unpack(path.read_bytes()):
        function = name.rstrip(b"\0").decode()
        calls[function] = count
        held_us[function] = microseconds
    return calls, held_us


def start_both(stack, folder, pids, interval_s):
    """The engine and the peer, each with a driver of its own. Returns the files that count their calls."""
    folder.mkdir()
    paths = [folder / "engine.usage", folder / "peer.usage"]
    os.environ["NVML_USAGE"] = str(paths[0])
    stack.enter_context(host.engine_on(folder / "engine", GPUS, "-c", 1000 * interval_s, is_hgx=True, pids=pids))
    os.environ["NVML_USAGE"] = str(paths[1])
    stack.enter_context(peer_on(folder / "peer", is_hgx=True, pids=pids, interval_s=interval_s))
    return paths


def report(title, before, after, seconds):
    """Returns whether the engine's share is the smaller."""
    calls = [new[0] - old[0] for old, new in zip(before, after, strict=True)]
    held_us = [new[1] - old[1] for old, new in zip(before, after, strict=True)]
    assert held_us[0]["nvmlDeviceGetComputeRunningProcesses_v3"], "the engine did not list the processes"
    print(f"\n{title}")
    print_head("engine", "peer")
    print_row("calls a second", *(each.total() / seconds for each in calls))
    print_row("share of the lock, %", *(each.total() / seconds / 1e4 for each in held_us))
    print("The engine's costliest functions: calls and ms of the lock, each second")
    for function, microseconds in held_us[0].most_common(SHOWN):
        print(f"  {function:<54}{calls[0][function] / seconds:10.1f}{microseconds / seconds / 1e3:10.2f}")
    return held_us[0].total() < held_us[1].total()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--interval", type=int, default=1, help="of both programs, in seconds")
    options = parser.parse_args()
    namespaces.enter()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Each ends when its input is closed.
        jobs = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(GPUS)]
        nodes = {
            "Idle GPUs": start_both(stack, Path(folder, "idle"), (), options.interval),
            "A process on each GPU": start_both(
                stack, Path(folder, "busy"), [job.pid for job in jobs], options.interval
            ),
        }
        time.sleep(5)  # For the work of starting to end.
        before = {title: list(map(read_usage, paths)) for title, paths in nodes.items()}
        time.sleep(options.seconds)
        after = {title: list(map(read_usage, paths)) for title, paths in nodes.items()}

    missed = [title for title in nodes if not report(title, before[title], after[title], options.seconds)]
    if missed:
        sys.exit(f"the engine's share of the lock is not the smaller: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
