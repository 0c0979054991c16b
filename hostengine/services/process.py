"""The engine's own process. Only DCGM's protocol asks for these: REST's clients have /metrics and --debug."""

import asyncio
import logging
import os
import resource
import time
from pathlib import Path
from typing import NamedTuple

from hostengine.services.callers import Caller
from hostengine.services.service import Service

CPU_SAMPLE_S = 0.25


class CpuUse(NamedTuple):
    """Parts of all CPUs together, from 0 to 1."""

    user: float
    kernel: float


class ProcessService(Service):
    async def get_engine_memory(self, caller: Caller) -> int:
        """The resident bytes."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    async def get_engine_cpu(self, caller: Caller) -> CpuUse:
        start = time.monotonic()
        before = resource.getrusage(resource.RUSAGE_SELF)
        await asyncio.sleep(CPU_SAMPLE_S)
        after = resource.getrusage(resource.RUSAGE_SELF)
        available_s = (time.monotonic() - start) * (os.cpu_count() or 1)
        user_s = after.ru_utime - before.ru_utime
        kernel_s = after.ru_stime - before.ru_stime
        return CpuUse(user_s / available_s, kernel_s / available_s)

    async def set_debug_log(self, caller: Caller, is_on: bool) -> None:
        """Until the next reload or start."""
        logging.getLogger("hostengine").setLevel(logging.DEBUG if is_on else logging.INFO)
