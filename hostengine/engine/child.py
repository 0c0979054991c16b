"""The engine's end of one driver process."""

import asyncio
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from hostengine.core.messages import Message, Orders, Request, frame, unframe

log = logging.getLogger(__name__)

ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}  # glibc would make one for each of the process's threads.


class Child:
    """Nothing here waits for the process, which may be stopped, or stuck in the kernel."""

    def __init__(
        self, command: Sequence[str], on_messages: Callable[[list[Message]], None], on_exit: Callable[[int], None]
    ) -> None:
        self._on_messages = on_messages
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent = bytearray()
        self._orders: Orders = {}
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Its own session keeps the terminal's Ctrl-C for the engine.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=ONE_HEAP | os.environ, start_new_session=True
            )
        try:
            threading.Thread(target=self._wait, daemon=True).start()
        except RuntimeError as error:  # At a limit on tasks.
            self.kill()
            raise OSError(error) from None
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._read)

    def order(self, orders: Orders) -> None:
        """Called at every step, so what does not fit into the socket now goes at the next one."""
        if orders != self._orders:
            self._orders = orders
            self._unsent += frame(orders)
        self._flush()

    def send(self, request: Request) -> None:
        self._unsent += frame(request)
        self._flush()

    def _flush(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError, ConnectionError):
                del self._unsent[: self._socket.send(self._unsent)]

    def kill(self) -> None:
        self._process.kill()

    def _read(self) -> bool:
        """Pass on what has arrived. Returns whether there may be more."""
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(self._socket.fileno())
            return False
        self._received += data
        try:
            messages = unframe(self._received)
        except Exception:
            log.exception("cannot understand the driver process: restart the engine if its package was upgraded")
            self._received.clear()
            self.kill()
            return False
        self._on_messages(cast(list[Message], messages))
        return True

    def _wait(self) -> None:
        # This returns only when every thread has left the kernel, and so every device file is closed.
        self._loop.call_soon_threadsafe(self._finish, self._process.wait())

    def _finish(self, code: int) -> None:
        while self._read():  # Its last messages tell which GPU it was reading.
            pass
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._on_exit(code)
