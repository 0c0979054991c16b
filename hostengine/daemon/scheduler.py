"""Chooses the scheduler. Its code is loaded only here, and only if it is wanted."""

from pathlib import Path

from hostengine.daemon import StartError
from hostengine.options import Options
from hostengine.schedulers.scheduler import Scheduler


def create_scheduler(options: Options, host_root: Path) -> Scheduler | None:
    if options.scheduler is None:
        return None
    raise StartError(f"--scheduler {options.scheduler} is not available")
