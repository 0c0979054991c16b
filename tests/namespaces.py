"""Gives this process a network and mounts of its own, so that nothing that it sends or mounts reaches anybody else."""

import ctypes
import fcntl
import os
import shlex
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter():
    """Call it before any thread starts. Returns the network namespace that was left."""
    outer, uid, gid = os.readlink("/proc/self/ns/net"), os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWNS):
        raise SystemExit(f"this needs private namespaces: {os.strerror(ctypes.get_errno())}")
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
        Path("/proc/self", name).write_text(text)
    raise_loopback()
    return outer


def raise_loopback():
    with socket.socket() as link:
        fcntl.ioctl(link, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def mounts_for_other_users():
    """Python and the project may be in a home that others cannot enter. These commands cover it, and put them back."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[1])})
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001}
    for path in needed:
        yield shlex.join(["mount", "--mkdir", "--bind", str(path), f"/run/kept{path}"])
    for folder in sorted(closed):
        yield shlex.join(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "none", str(folder)])
    for path in needed:
        yield shlex.join(["mount", "--mkdir", "--bind", f"/run/kept{path}", str(path)])
