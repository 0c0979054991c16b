"""Wakes the engine when the kernel announces a change of a PCI device or a module."""

import asyncio
import logging
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)

MAX_BURST = 256


def follow_uevents(wake: Callable[[], None]) -> None:
    """Call `wake` after each burst of uevents. Without them the engine still sees everything, a poll later."""
    try:
        import pyudev

        # The kernel's own events need no udevd.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        monitor.filter_by("pci")
        monitor.filter_by("module")
        monitor.start()
    except (ImportError, OSError) as error:
        log.info("no uevents here (%s): polling alone", error)
        return

    def drain() -> None:
        try:
            for _ in range(MAX_BURST):
                if monitor.poll(timeout=0) is None:
                    break
        except OSError:
            # After an overflow every poll fails, until the socket's error has been read.
            with socket.fromfd(monitor.fileno(), socket.AF_NETLINK, socket.SOCK_RAW) as twin:
                twin.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        wake()

    asyncio.get_running_loop().add_reader(monitor.fileno(), drain)
