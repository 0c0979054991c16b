"""Starts the worker processes, holds each to its deadlines, and knows which have yet to exit."""

import time
from collections.abc import Sequence
from math import inf

from dcgmi_py.types import Finding
from hostengine.core.supervisor import KILL_S
from hostengine.engine import Engine
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.diagnostics.workers import Worker

STARTUP_S = 120  # For CuPy to load, and again for CUDA to run its first kernel.
SILENCE_S = 60  # A worker in a team sends a heartbeat each second, also while it waits for the others.


class WorkerPool:
    def __init__(self, engine: Engine, command: Sequence[str], part: str) -> None:
        self._engine = engine
        self._command = command
        self._part = part
        self._started: list[Worker] = []

    @property
    def workers(self) -> list[Worker]:
        """Those that have not exited, even if their run is over."""
        return [worker for worker in self._started if not worker.exited.is_set()]

    async def run(self, worker: Worker, deadline_s: float, is_in_team: bool) -> Finding | None:
        """Returns a finding if the worker was late, crashed or is stuck."""
        until = self._engine.until
        self._started = [*self.workers, worker]
        self._engine.spawn(worker.run(self._command), self._part)
        await until(lambda: worker.has_loaded or worker.is_over, STARTUP_S)
        deadline = time.monotonic() + deadline_s
        # A node that hangs by itself must show that before the other nodes give up on it.
        first_kernel_s = min(STARTUP_S, deadline_s / 2 if is_in_team else deadline_s)
        silence_s = min(SILENCE_S, deadline_s / 3) if is_in_team else inf
        if worker.has_loaded and await until(lambda: worker.has_worked or worker.is_over, first_kernel_s):
            while not worker.is_over and (left_s := min(deadline, worker.heard_at + silence_s) - time.monotonic()) > 0:
                await until(lambda: worker.is_over, left_s)
        is_silent = worker.has_worked and time.monotonic() >= worker.heard_at + silence_s
        was_killed = worker.is_killed
        is_late = not worker.is_over
        worker.kill()
        if not await until(worker.exited.is_set, KILL_S):
            return finding("hang", "the worker is stuck in the kernel, and outlives SIGKILL")
        if worker.is_done or was_killed:
            return None
        if is_late and is_silent:
            # No failure: CUDA says that any of its calls may block, so a GPU that only waits may be silent too.
            doubt = "it may have hung, or be waiting for another. Run `dcgmi_py diag -r 2` on it"
            return finding("team", f"this GPU was silent in the exchange for {silence_s:g} s: {doubt}")
        if is_late:
            return _missed_deadline(worker, first_kernel_s, deadline_s, is_in_team)
        return _early_exit(worker)


def _missed_deadline(worker: Worker, first_kernel_s: float, deadline_s: float, is_in_team: bool) -> Finding:
    if not worker.has_loaded:
        return finding("worker", f"CuPy did not load within {STARTUP_S} s")
    if not worker.has_worked:
        return finding("hang", f"CUDA did not answer on this GPU within {first_kernel_s:g} s")
    if is_in_team:
        return finding("team", f"the nodes did not finish in {deadline_s:g} s, though this GPU answers")
    return finding("hang", f"the test did not end within {deadline_s:g} s")


def _early_exit(worker: Worker) -> Finding:
    lines = worker.stderr.decode(errors="replace").strip().split("\n")
    last_line = lines[-1][-300:]
    return finding("worker", f"the worker ended with {worker.exit_code} before its test did. {last_line}".strip())
