"""The driver process's end of its socket. The process ends when the engine closes the other."""

import os
import select
import threading
import time
from typing import cast

from hostengine.core.messages import GATHER_S, HEARTBEAT_S, Message, Orders, Request, frame, unframe


class Channel:
    def __init__(self, descriptor: int, gathers: bool = True) -> None:
        self._gathers = gathers
        self._descriptor = descriptor  # Importing `socket` would cost a third of a MiB.
        os.set_inheritable(descriptor, False)  # NVML may start nvidia-modprobe.
        self._sending = threading.Lock()
        self._received = bytearray()
        self._unsent: list[Message] = []

    def send(self, message: Message, can_wait: bool = False) -> None:
        """A message that can wait is held for a heartbeat that is near, so that the engine wakes once for all GPUs."""
        with self._sending:
            self._unsent.append(message)
            if can_wait and self._gathers and time.monotonic() % HEARTBEAT_S < GATHER_S:
                return
            data = frame(*self._unsent)
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except ConnectionError:
                os._exit(0)
            self._unsent.clear()

    def receive(self, until: float) -> list[Orders | Request]:
        """What the engine has sent. Waits for it up to the monotonic time `until`."""
        readable, _, _ = select.select([self._descriptor], [], [], max(0, until - time.monotonic()))
        if readable:
            try:
                data = os.read(self._descriptor, 1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                os._exit(0)
            self._received += data
        return cast(list[Orders | Request], unframe(self._received))
