"""Chooses the scheduler. Its code is loaded only here, and only if it is wanted."""

import os
import socket
from pathlib import Path

from hostengine.daemon import StartError
from hostengine.options import Options
from hostengine.schedulers.scheduler import Scheduler


def create_scheduler(options: Options, host_root: Path) -> Scheduler | None:
    if options.scheduler is None:
        return None
    if options.scheduler == "slurm":
        from hostengine.schedulers.slurm import Slurm

        return Slurm(options.node_name or os.environ.get("NODE_NAME") or socket.gethostname().partition(".")[0])
    raise StartError(f"--scheduler {options.scheduler} is not available")
