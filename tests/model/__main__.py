"""Runs the machine for long, on all cores: python -m tests.model STEPS [FIRST_SEED]."""

import argparse
import os
import sys
import time
from collections import Counter
from multiprocessing import get_context

from tests.model.rules import RULES
from tests.model.runs import STEPS, run_all

BATCH = 10  # Seeds.
MOST_FAILURES = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model")
    parser.add_argument("steps", type=int, help="how many rules to take")
    parser.add_argument("seed", type=int, nargs="?", default=0, help=f"the first one; each gives {STEPS} steps")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()

    seeds = range(arguments.seed, arguments.seed - arguments.steps // -STEPS)
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    steps, events, failures, started = Counter(dict.fromkeys(RULES, 0)), Counter(), {}, time.monotonic()
    os.environ["PYTHONHASHSEED"] = "0"  # For the new processes.
    with get_context("spawn").Pool(arguments.processes) as pool:
        for outcome in pool.imap_unordered(run_all, batches):
            steps.update(outcome.steps)
            events += outcome.events
            failures |= outcome.failures
            for seed, failure in outcome.failures.items():
                print(f"seed {seed} fails: {failure}", flush=True)
            if len(failures) >= MOST_FAILURES:
                break
            if sys.stderr.isatty():
                print(f"{steps.total()} steps", end="\r", file=sys.stderr)
    for title, counts in (("Events", events), ("Rules", steps)):
        print(f"{title}:", *(f"{count:9} {name}" for name, count in counts.most_common()), sep="\n")
    print(f"{steps.total()} steps of {len(RULES)} rules passed in {time.monotonic() - started:.0f} s")
    if failures:
        replay = f"MODEL_SEED={min(failures)} PYTHONHASHSEED=0 pytest tests/model -k engine_does"
        sys.exit(f"{len(failures)} runs failed. To see one in its fewest steps: {replay}")


if __name__ == "__main__":
    main()
