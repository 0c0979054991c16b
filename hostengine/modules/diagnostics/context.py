"""What every run needs of the engine and of the other modules."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing
from hostengine.core.inventory import Gpu
from hostengine.engine import Engine
from hostengine.modules.diagnostics.pool import WorkerPool
from hostengine.modules.diagnostics.report import EndedTest
from hostengine.modules.diagnostics.software import Values
from hostengine.rules import Examiner

BlindSpot = Callable[[], Awaitable[str | None]]  # Why a process on a GPU may be out of the engine's sight.


class RunContext(NamedTuple):
    engine: Engine
    pool: WorkerPool
    examiner: Examiner
    blind_spot: BlindSpot
    host_root: Path
    ended_tests: deque[EndedTest]

    async def read(self, gpu: Gpu, fields: Iterable[int]) -> Values:
        """Fresh values, never cached ones."""
        try:
            reply = await self.engine.requests.send(gpu, fields, is_thorough=True)
        except Refusal:
            return dict.fromkeys(fields, Missing.TIMED_OUT)
        return reply.values
