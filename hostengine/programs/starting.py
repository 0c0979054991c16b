"""Starts a runner so that a cancellation cannot kill it."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def finish_start(start: Awaitable[T]) -> T:
    """A cancellation meanwhile is raised at the caller's next wait, where it can send SIGTERM.

    asyncio itself would send SIGKILL, and the runner's program may by then have children, which would go free.
    """
    starting = asyncio.ensure_future(start)
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        await asyncio.wait([starting])
        caller = asyncio.current_task()
        if not caller or starting.exception():
            raise
        caller.cancel()
        return starting.result()
