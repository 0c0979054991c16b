"""The time from a fatal XID until a real Slurm shows the drain, beside that of a bare `scontrol update`.

python -m benchmarks.slurm_drain [OTHER_NODES]
"""

import os
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.harness import Engine, until
from tests.schedulers.slurm_cluster import SlurmCluster

RUNS = 10


def seconds_to_drain(slurm, cause):
    start = time.monotonic()
    cause()
    until(lambda: "DRAIN" in slurm.state(), pause_s=0.02)
    return time.monotonic() - start


def through_engine(slurm, folder):
    engine = Engine(folder, "--scheduler", "slurm", "--node-name", "n1", "--repair", "drain", preset="h100")
    folder.mkdir()
    engine.start()
    try:
        until(engine.reporting, list(range(8)))
        return seconds_to_drain(slurm, lambda: engine.machine.raise_xid(1, 79))
    finally:
        engine.stop()


def main(others):
    lines = [
        f"NodeName=other[1-{others}] State=CLOUD Gres=gpu:2",  # These have no slurmd, and are never looked up.
        f"PartitionName=others Nodes=other[1-{others}]",
    ]
    power = {"SuspendProgram": "/bin/true", "ResumeProgram": "/bin/true", "SuspendTime": 3600, "PrivateData": "cloud"}
    bare, engine = [], []
    with TemporaryDirectory() as name:
        slurm = SlurmCluster(Path(name), lines=lines, **power)
        os.environ["SLURM_CONF"] = str(slurm.conf)
        try:
            slurm.start()
            for run in range(RUNS):
                bare.append(seconds_to_drain(slurm, lambda: slurm.update(state="drain", reason="by hand")))
                slurm.update(state="resume")
                engine.append(through_engine(slurm, slurm.folder / f"engine{run}"))
                slurm.update(state="resume")
        finally:
            slurm.stop()
    for title, times in (("scontrol alone", bare), ("XID to drain", engine)):
        print(f"{title}: median {median(times):.3f} s, longest {max(times):.3f} s")
    print(f"ratio of the medians: {median(engine) / median(bare):.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
