"""Chooses the scheduler. Its code is loaded only here, and only if it is wanted."""

import os
import socket
from pathlib import Path

from hostengine.options import Options
from hostengine.schedulers.scheduler import Scheduler


def create_scheduler(options: Options, host_root: Path) -> Scheduler | None:
    if options.scheduler is None:
        return None
    if options.scheduler == "slurm":
        from hostengine.schedulers.slurm import Slurm

        return Slurm(options.node_name or os.environ.get("NODE_NAME") or socket.gethostname().partition(".")[0])
    from hostengine.schedulers.kubernetes.scheduler import Kubernetes

    # The kubelet's default is the host's whole name, in lower case.
    node_name = options.node_name or os.environ.get("NODE_NAME") or socket.gethostname().lower()
    return Kubernetes(node_name, host_root, options.kubernetes)
