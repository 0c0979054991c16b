"""The engine's end of the worker processes."""

import asyncio
import json
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hostengine.core.inventory import Gpu

log = logging.getLogger(__name__)

LOGGED_BYTES = 2000
# Nothing else is passed on, so no CUDA_VISIBLE_DEVICES or debugger's variable can redirect or slow a test.
INHERITED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_PATH", "CUDA_HOME", "HOME", "TMPDIR", "LD_PRELOAD")
INHERITED_PREFIXES = ("NCCL_", "FI_", "UCX_")
OWN = {"CUPY_CACHE_IN_MEMORY": "1", "CUDA_CACHE_DISABLE": "1", "OPENBLAS_NUM_THREADS": "1"}

Message = dict[str, Any]


class Worker(asyncio.SubprocessProtocol):
    """One test on one GPU. It counts as holding its GPUs until the kernel says that it has exited."""

    def __init__(self, gpus: Sequence[Gpu], order: Message, hear: Callable[[Message], None]) -> None:
        self.gpus, self.exited = gpus, asyncio.Event()
        self.has_loaded = self.has_worked = self.is_whole = self.is_done = self.is_killed = False
        self.output, self.code = b"", 0
        self._order, self._hear, self._received = order | {"parent": os.getpid()}, hear, b""
        self._transport: Any = None
        self._has_closed = self._has_ended = False

    @property
    def is_over(self) -> bool:
        return self.is_killed or self.exited.is_set()

    async def run(self, command: Sequence[str]) -> None:
        """Returns when it has exited, which one that is stuck in the kernel never does."""
        environment = {k: v for k, v in os.environ.items() if k in INHERITED or k.startswith(INHERITED_PREFIXES)}
        try:
            self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, env=environment | OWN, cwd="/", start_new_session=True
            )
        except OSError as error:
            self.output = f"it cannot start: {error}".encode()
            self.exited.set()
            return
        try:
            with suppress(RuntimeError):  # It has ended already.
                self._transport.get_pipe_transport(0).write(f"{json.dumps(self._order)}\n".encode())
            if self.is_killed:
                self.kill()
            await self.exited.wait()
        finally:
            self.kill()
            self._transport.close()
            if self.output.strip():
                log.info("the worker on GPU %d wrote %r", self.gpus[0].id, self.output.decode(errors="replace"))

    def kill(self) -> None:
        self.is_killed |= not self.exited.is_set()
        if self._transport and not self._has_ended:
            with suppress(OSError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != 1:
            self.output = (self.output + data)[-LOGGED_BYTES:]
            return
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # A site's start-up code may print before the worker has taken stdout.
                if isinstance(message := json.loads(line), dict) and not self.is_killed:
                    self.has_loaded |= "has_loaded" in message
                    self.has_worked |= "has_worked" in message
                    self.is_whole |= "is_whole" in message
                    self.is_done |= "is_done" in message
                    self._hear(message)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._has_closed |= fd == 1
        self._settle()

    def process_exited(self) -> None:
        self._has_ended, self.code = True, self._transport.get_returncode() if self._transport else 0
        self._settle()

    def _settle(self) -> None:
        if self._has_ended and self._has_closed:  # Its last lines may arrive after its exit.
            self.exited.set()
