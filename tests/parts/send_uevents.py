"""Sends uevents to the engine's listener, and prints each that woke it. The argument is the outer namespace."""

import asyncio
import os
import socket
import struct
import sys
from ctypes.util import find_library

import uvloop

from hostengine.hotplug.uevents import follow_uevents

NETLINK_KOBJECT_UEVENT = 15
REQUEST_WITH_ACK = 5


def send(outer_namespace, action, times=1, path="/devices/pci0000:00/0000:18:00.0", subsystem="pci"):
    """Have the kernel announce this to every listener in the present network namespace."""
    if not outer_namespace.startswith("net:[") or os.readlink("/proc/self/ns/net") == outer_namespace:
        raise RuntimeError("uevents need a private network namespace: the host's udevd would act on them")
    body = f"{action}@{path}\0ACTION={action}\0DEVPATH={path}\0SUBSYSTEM={subsystem}\0".encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_KOBJECT_UEVENT) as kernel:
        for _ in range(times):
            kernel.sendto(struct.pack("=IHHII", 16 + len(body), 16, REQUEST_WITH_ACK, 0, 0) + body, (0, 0))
            if error := -struct.unpack_from("=i", kernel.recv(4096), 16)[0]:
                raise OSError(error, os.strerror(error))


async def main():
    woken = asyncio.Event()
    follow_uevents(woken.set)
    for name, action, times in (("bind", "bind", 1), ("flood", "change", 20_000), ("unbind", "unbind", 1)):
        send(sys.argv[1], action, times)
        await asyncio.wait_for(woken.wait(), 10)
        # A listener that an overflow left in error would be woken without end.
        async with asyncio.timeout(10):
            while woken.is_set():
                woken.clear()
                for _ in range(10):
                    await asyncio.sleep(0)
        print(name)


if __name__ == "__main__":
    if find_library("udev"):
        uvloop.run(main())
    else:
        print("no libudev")
