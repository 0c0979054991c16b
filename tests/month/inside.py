"""Puts a new process on the virtual clock. Run as `LINK MODULE ARGUMENT...`, it becomes that module."""

import socket
import sys
from contextlib import contextmanager
from functools import partial

from hostengine.parent import die_with_parent
from tests.month import processes, threads

READING_S = 1e-7  # As on a real clock, no two readings are the same.
XID_POLL_S = 1  # How often the simulated NVML looks for an XID, or for the end of a hang.


@contextmanager
def virtual_process(link):
    """Yields the function that runs the process's main thread. Import the engine's code only within this."""
    die_with_parent()
    threads.install()
    from hostengine.sim.nvml import library
    from tests.virtual_time import Clock, time_of

    class MovingClock(Clock):
        def monotonic(self):
            self.now += READING_S
            return self.now

    clock = MovingClock(now=0)
    processes.install(clock)
    library.POLL_S = XID_POLL_S
    with time_of(clock):
        yield partial(processes.serve, socket.socket(fileno=int(link)), clock)


if __name__ == "__main__":
    with virtual_process(sys.argv[1]) as serve:
        serve(partial(processes.run_module, sys.argv[2:]))
