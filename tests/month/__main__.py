"""A simulated month of faults, upgrades, jobs and restarts on a small cluster. docs/month.md says what is real."""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from random import Random

from tests.month import plan
from tests.month.bugs import BUGS
from tests.month.cluster import run_together
from tests.month.faults import FAULTS
from tests.month.harmless import DAY_S, HARMLESS
from tests.month.node import Node
from tests.month.report import print_report
from tests.month.site import Site

IN_MEMORY = "/dev/shm"  # The engines sync each write.


def main(words):
    parser = argparse.ArgumentParser("python -m tests.month", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--nodes", type=int, nargs="+", choices=range(1, 5), default=range(1, 5), help="which to run")
    parser.add_argument("--stories", nargs="+", choices=[*FAULTS, *HARMLESS], metavar="NAME", help="in place of a deal")
    parser.add_argument("--bug", choices=BUGS, default="", help="plant it in each engine")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs and the state")
    given = parser.parse_args(words)
    if given.keep:
        given.keep.mkdir()
    with nullcontext(given.keep.resolve()) if given.keep else tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        return 0 if print_report(_run(given, Path(folder))) else 1


def _run(given, folder):
    roles = [plan.ROLES[number - 1] for number in given.nodes]
    if given.stories:
        step_s = given.days * DAY_S / len(given.stories)
        timed = [(number * step_s, name) for number, name in enumerate(given.stories)]
        hands = [[(time, name) for time, name in timed if plan.suits(name, role)] for role in roles]
    else:
        hands = plan.deal(Random(given.seed), roles, given.days)
    sites = [
        Site(Node(folder, f"n{number}", role.preset, given.bug), role, Random(f"{given.seed} {number}"))
        for number, role in zip(given.nodes, roles, strict=True)
    ]
    run_together({site.node: partial(site.live, hand, given.days) for site, hand in zip(sites, hands, strict=True)})
    return sites


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
