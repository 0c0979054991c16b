"""`hostengine` itself, on the virtual clock: `LINK SCHEDULER_FILE BUG FLAG...`. BUG may be empty."""

import asyncio
import sys
from importlib import import_module
from pathlib import Path

from tests.month.inside import virtual_process

# What the forked children import, so that they start without that cost.
PRELOADED = ("driver.process", "sim.cuda.cupy", "sim.vfio", "worker.process")


def main(scheduler_file, bug, *flags):
    import uvloop

    from hostengine.daemon import scheduler
    from tests.month.bugs import BUGS
    from tests.month.scheduler import ScriptedScheduler

    uvloop.run = asyncio.run  # libuv has a clock of its own.
    scheduler.create_scheduler = lambda options, root: ScriptedScheduler(Path(scheduler_file))
    for name in PRELOADED:
        import_module(f"hostengine.{name}")
    if bug:
        BUGS[bug]()
    sys.argv = ["hostengine", *flags]
    import_module("hostengine.main").main()


if __name__ == "__main__":
    with virtual_process(sys.argv[1]) as serve:
        serve(lambda: main(*sys.argv[2:]))
