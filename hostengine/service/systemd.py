"""Tells systemd that the engine is ready, and that its loop still turns."""

import asyncio
import os
import socket
from contextlib import suppress


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, since no child speaks for the service.
        address, microseconds = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._watchdog_s = int(microseconds) / 1e6 if microseconds.isdecimal() else 0

    def tell(self, state: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
                channel.sendto(state.encode(), self._address)

    async def reassure(self) -> None:
        """It says nothing of the GPUs: a restart of the engine would cure neither a lost one nor a missing driver."""
        while self._watchdog_s:
            self.tell("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_s / 4)
