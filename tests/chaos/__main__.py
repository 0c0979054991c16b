"""Runs the actions under load, prints what was done, and exits with 1 on a violation."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from itertools import count
from math import inf
from pathlib import Path
from random import Random

from tests import namespaces
from tests.chaos.actions import KINDS, Actions
from tests.chaos.calm import Calm
from tests.chaos.clock import LIBFAKETIME
from tests.chaos.ledger import Ledger
from tests.chaos.reads import JOB, Reader
from tests.chaos.rig import SLOTS, Rig
from tests.chaos.scrapes import Scraper
from tests.harness import TEMP, until

CALM_AFTER = 20  # Actions.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=60, metavar="N", help="how long to go on (default: 60)")
    length.add_argument("--actions", type=int, metavar="N", help="end after this many actions instead")
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6), metavar="S", help="default: a new one")
    options = parser.parse_args()
    if not LIBFAKETIME:
        sys.exit("chaos needs libfaketime: install the package of that name")

    outer_namespace = namespaces.enter()
    subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/shm"], check=True)  # libfaketime leaves files at each kill.
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    rig = Rig(folder, outer_namespace)
    rig.say(f"seed {options.seed}, simulated, in {folder}")
    try:
        with rig.checking():
            limits = (options.seconds, inf) if options.actions is None else (inf, options.actions)
            run(rig, options.seed, *limits)
    finally:
        rig.life.is_over = True
        if rig.engine.process:
            rig.engine.kill()
        rig.disk.unmount()
    report(rig)
    if rig.violations:
        sys.exit(f"seed {options.seed} FAILED. The engine's log is {rig.engine.log_file}")
    shutil.rmtree(folder)


def run(rig, seed, seconds, most_actions):
    rig.start()
    until(rig.engine.reporting, list(SLOTS))
    rig.client.create_watch(0, [TEMP], interval_s=0.2, max_age_s=30)
    rig.client.set_health_watch(0, ["all"], interval_s=1)
    rig.client.set_policy(0, {"max_temperature_c": 70, "xid": True})
    rig.client.start_job(JOB)

    ledgers = [Ledger(rig, Random(f"{seed}{name}"), name) for name in "ab"]
    clients = [Scraper(rig), Reader(rig, Random(f"{seed}reads")), *ledgers]
    threads = [rig.keep_doing(client.step, pause_s=0.1) for client in clients]
    actions, calm = Actions(rig, Random(seed)), Calm(rig, ledgers)
    for done in count(1):
        actions.do_one()
        check_log(rig)
        is_last = done >= most_actions or rig.age_s >= seconds
        if is_last or done % CALM_AFTER == 0:
            calm.check()
        if is_last or rig.is_ending.is_set():
            break
    rig.is_ending.set()
    for thread in threads:
        thread.join()
    if rig.violations:
        return

    actions.kill_engine()  # So that the last changes too are read back from the disk.
    for ledger in ledgers:
        ledger.verify()
    assert rig.engine.stop() == 0, "SIGTERM did not end the engine cleanly"
    check_log(rig)


def check_log(rig):
    _, found, rest = rig.engine.log.partition("Traceback")
    assert not found, f"the engine logged: {found}{rest[:3000]}"


def report(rig):
    print(f"\n{sum(rig.counts[kind] for kind in KINDS)} actions in {rig.age_s:.0f} s")
    for names in (KINDS, sorted(rig.counts.keys() - KINDS.keys())):
        print(*(f"{rig.counts[name]:7}  {name}" for name in names), sep="\n", end="\n\n")
    print(*rig.violations or ["no violation"], sep="\n")


main()
