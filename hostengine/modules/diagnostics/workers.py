"""The engine's end of the worker processes."""

import asyncio
import json
import logging
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hostengine.core.inventory import Gpu

log = logging.getLogger(__name__)

STDOUT = 1
LOGGED_BYTES = 2000
# Nothing else is passed on, so no CUDA_VISIBLE_DEVICES or debugger's variable can redirect or slow a test.
INHERITED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_PATH", "CUDA_HOME", "HOME", "TMPDIR", "LD_PRELOAD")
INHERITED_PREFIXES = ("NCCL_", "FI_", "UCX_")
FIXED = {"CUPY_CACHE_IN_MEMORY": "1", "CUDA_CACHE_DISABLE": "1", "OPENBLAS_NUM_THREADS": "1"}

Message = dict[str, Any]


class Worker(asyncio.SubprocessProtocol):
    """One test on one GPU. It counts as holding its GPUs until the kernel says that it has exited."""

    def __init__(self, gpus: Sequence[Gpu], order: Message, on_message: Callable[[Message], None]) -> None:
        self.gpus = gpus
        self.exited = asyncio.Event()
        self.exit_code = 0
        self.stderr = b""  # Only its end.
        self.is_killed = False
        # What the process has reported, in this order.
        self.has_loaded = False  # CuPy is imported.
        self.has_worked = False  # CUDA has run a kernel.
        self.is_whole = False  # The test ran to its end.
        self.is_done = False  # It has nothing more to report.
        self.heard_at = time.monotonic()
        self._order = order | {"parent": os.getpid()}
        self._on_message = on_message
        self._partial_line = b""
        self._transport: Any = None
        self._is_stdout_closed = False
        self._has_process_ended = False

    @property
    def is_over(self) -> bool:
        return self.is_killed or self.exited.is_set()

    async def run(self, command: Sequence[str]) -> None:
        """Returns when it has exited, which one that is stuck in the kernel never does."""
        try:
            self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, env=_environment(), cwd="/", start_new_session=True
            )
        except Exception as error:  # Whatever the cause, no process holds the GPU.
            self.stderr = f"it cannot start: {error}".encode()
            self.exited.set()
            return
        try:
            line = json.dumps(self._order) + "\n"
            with suppress(RuntimeError):  # It has ended already.
                self._transport.get_pipe_transport(0).write(line.encode())
            if self.is_killed:
                self.kill()
            await self.exited.wait()
        finally:
            self.kill()
            self._transport.close()
            if self.stderr.strip():
                log.info("the worker on GPU %d wrote %r", self.gpus[0].id, self.stderr.decode(errors="replace"))

    def kill(self) -> None:
        if not self.exited.is_set():
            self.is_killed = True
        if self._transport and not self._has_process_ended:
            with suppress(OSError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != STDOUT:
            self.stderr = (self.stderr + data)[-LOGGED_BYTES:]
            return
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # A site's start-up code may print before the worker has taken stdout.
                self._receive(json.loads(line))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == STDOUT:
            self._is_stdout_closed = True
        self._check_exited()

    def process_exited(self) -> None:
        self._has_process_ended = True
        if self._transport:
            self.exit_code = self._transport.get_returncode()
        self._check_exited()

    def _receive(self, message: object) -> None:
        if not isinstance(message, dict) or self.is_killed:
            return
        self.heard_at = time.monotonic()
        self.has_loaded |= "has_loaded" in message
        self.has_worked |= "has_worked" in message
        self.is_whole |= "is_whole" in message
        self.is_done |= "is_done" in message
        self._on_message(message)

    def _check_exited(self) -> None:
        if self._has_process_ended and self._is_stdout_closed:  # Its last lines may arrive after its exit.
            self.exited.set()


def _environment() -> dict[str, str]:
    names = [name for name in os.environ if name in INHERITED or name.startswith(INHERITED_PREFIXES)]
    return {name: os.environ[name] for name in names} | FIXED
