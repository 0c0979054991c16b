"""Runs the machine for long: python -m tests.model STEPS [FIRST_SEED]."""

import argparse
import time
from collections import Counter

from tests.model.machine import run

parser = argparse.ArgumentParser(prog="python -m tests.model")
parser.add_argument("steps", type=int, help="go on until this many rules have been executed")
parser.add_argument("seed", type=int, nargs="?", default=0, help="the first one; each gives nine runs")
arguments = parser.parse_args()

counts, seed, started = Counter(), arguments.seed, time.monotonic()
while counts.total() < arguments.steps:
    print(f"seed {seed}, after {counts.total()} steps", end="\r", flush=True)
    counts += run([seed])
    seed += 1
print()
for name, count in counts.most_common():
    print(f"{count:9} {name}")
print(f"{counts.total():9} steps in {time.monotonic() - started:.0f} s, with {time.process_time():.0f} s of CPU")
