"""Finds and follows the processes that reservations belong to. All of this can block.

A client opens a memfd with a random key in its name. Only its own user and root can see that name, so it shows which
process asks, in whatever pid namespace. Its children inherit it, and the reservation passes to one of them.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dcgmi_py.kernel_files import read_text
from dcgmi_py.locations import RESERVATION_MEMFD
from hostengine.hotplug.users import printable
from hostengine.modules.reservations.stored import Process

LISTINGS = 3  # A daemon forks twice as it starts, and can slip between a listing and the look at its parent.


class Status(NamedTuple):
    program: str
    parent: int
    started: int


class Seen(NamedTuple):
    process: Process
    program: str


def identify(pid: int, started: int, key: str, peer_uid: int | None) -> tuple[Process, int] | None:
    """The process that a client has described, and its uid. None if nothing shows that it is the client's."""
    with suppress(FileNotFoundError, ProcessLookupError):
        status = _status(pid)
        # An engine without root sees no descriptors of other users, but the socket says who calls.
        if status and status.started == started and (_uid(pid) == peer_uid or _has_key(pid, key)):
            return Process(pid, started, key, started), _uid(pid)
        for found, status in _holders(key, 0):  # The client has a pid namespace of its own.
            return Process(found, status.started, key, status.started), _uid(found)
    return None


def follow(process: Process) -> Seen | None:
    """The process, or else one that has inherited its descriptor. None if all have ended."""
    status = _status(process.pid)
    if status and status.started == process.started:
        return Seen(process, status.program)
    for pid, status in _holders(process.key, process.first_started):
        return Seen(replace(process, pid=pid, started=status.started), status.program)
    return None


def lineage(pid: int) -> set[int]:
    """The pid and those of its ancestors."""
    pids = set()
    while pid not in pids and (status := _status(pid)):
        pids.add(pid)
        pid = status.parent
    return pids


def _holders(key: str, started_from: int) -> Iterator[tuple[int, Status]]:
    tried: set[int] = set()
    for _ in range(LISTINGS):
        new = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - tried
        tried |= new
        for pid in sorted(new):
            status = _status(pid)
            if status and status.started >= started_from and _has_key(pid, key):
                yield pid, status


def _status(pid: int) -> Status | None:
    try:
        head, _, tail = read_text(f"/proc/{pid}/stat").rpartition(")")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = tail.split()
    # A process whose first thread has ended looks like a zombie, though its other threads go on.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Status(printable(head.partition("(")[2]), int(fields[1]), int(fields[19]))


def _uid(pid: int) -> int:
    return int(read_text(f"/proc/{pid}/status").partition("\nUid:")[2].split()[1])


def _has_key(pid: int, key: str) -> bool:
    target = f"/memfd:{RESERVATION_MEMFD}{key} (deleted)"
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{name}") == target:
                    return True
    return False
