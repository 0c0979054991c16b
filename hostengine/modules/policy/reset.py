"""The action that resets a GPU, once nothing holds it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hostengine.core.errors import Code, Refusal
from hostengine.core.states import Notice
from hostengine.engine import Engine
from hostengine.modules.policy.failure import ActionFailed

PAUSE_S = 6 * 3600  # Between two resets of one GPU. A fault that returns sooner needs a person.
IDLE_S = 600  # For its jobs to end, which after a fatal fault they soon do.
RETRY_S = 2
DEADLINE_S = 120


class Resetter(NamedTuple):
    obstacle: Callable[[], str | None]
    perform: Callable[[str, str, float], Awaitable[None]]


async def run(engine: Engine, resetter: Resetter, cause: Notice, report_wait: Callable[[str], None]) -> str:
    if cause.data["injected"]:
        raise ActionFailed("a drill resets nothing")
    if not (gpu := engine.node.inventory.gpus.get(-1 if cause.gpu is None else cause.gpu)):
        raise ActionFailed("the GPU is not known")
    binding, give_up_at, has_waited = gpu.binding, time.monotonic() + IDLE_S, False
    while True:
        # The journal is what remembers this across a restart.
        tries = (e for e in engine.journal.since(0) if e["kind"] in ("gpu_reset", "gpu_reset_failed"))
        if any(e["data"]["pci_bus_id"] == binding.bus_id and time.time() - e["time"] < PAUSE_S for e in tries):
            raise ActionFailed(f"this GPU was reset less than {PAUSE_S // 3600} hours ago")
        if not gpu.is_attached or gpu.binding != binding:
            raise ActionFailed("the GPU was detached meanwhile")
        try:
            await resetter.perform("reset", binding.bus_id, DEADLINE_S)
        except Refusal as refusal:
            # The refusal names users and their programs, which the open journal must not.
            if refusal.code is not Code.IN_USE:
                raise ActionFailed(str(refusal)) from None
            if time.monotonic() > give_up_at:
                raise ActionFailed(f"it was not seen idle in {IDLE_S} s: see `dcgmi_py holders`") from None
            if not has_waited:
                report_wait(f"for up to {IDLE_S} s, until the GPU is idle")
            has_waited = True
            await asyncio.sleep(RETRY_S)
        else:
            return "the GPU is reset"
