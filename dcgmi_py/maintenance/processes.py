"""Finds the processes of a maintenance's command, for the CLI and for the engine.

The CLI sets its soft RLIMIT_LOCKS, which Linux has not enforced since 2.4, to a random number: the mark. Every process
that it starts inherits that, through setsid, a double fork, an empty environment and closed descriptors. Nothing goes
by pid, so a reused one misleads nobody.
"""

import os
import resource
import secrets
from contextlib import suppress
from typing import NamedTuple

from dcgmi_py.kernel_files import read_text

RLIMIT_LOCKS = 10
LOWEST_MARK = 2**32
HIGHEST_MARK = 2**53  # Any reader of JSON keeps it exact.
ROUNDS = 20
# An installer may start these, and they are meant to stay. The kernel keeps 15 characters of a name.
DAEMONS = ("nvidia-persiste", "nv-fabricmanage", "nvlsm", "nvidia-imex", "nvidia-powerd", "nvidia-gridd")


class Process(NamedTuple):
    pid: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} (process {self.pid})"


def mark_self() -> int:
    mark = LOWEST_MARK + secrets.randbelow(HIGHEST_MARK - LOWEST_MARK)
    with suppress(ValueError):  # The hard limit is lower. The engine then finds no process, and says so.
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))
    return mark


def unmark_self(mark: int) -> None:
    soft, hard = resource.getrlimit(RLIMIT_LOCKS)
    if soft == mark:
        resource.setrlimit(RLIMIT_LOCKS, (hard, hard))


def find_marked(proc: str, mark: int) -> list[Process]:
    """Those that still run, but for the driver's daemons. Raises OSError if /proc cannot be read."""
    seen: set[str] = set()
    found = []
    for _ in range(ROUNDS):
        has_missed_one = False
        for pid in set(filter(str.isdecimal, os.listdir(proc))) - seen:
            seen.add(pid)
            try:
                if _has_mark(f"{proc}/{pid}", mark):
                    found += _unless_daemon(proc, pid)
            except (FileNotFoundError, ProcessLookupError):
                has_missed_one = True  # It may have forked just before its end, after the listing.
        if found or not has_missed_one:
            return sorted(found)
    raise OSError("processes end faster than they can be read")


def _has_mark(folder: str, mark: int) -> bool:
    _, is_listed, limits = read_text(f"{folder}/limits").partition("Max file locks")
    if not is_listed:  # The file is empty for one that is just ending.
        raise ProcessLookupError
    return limits.split()[0] == str(mark)


def _unless_daemon(proc: str, pid: str) -> list[Process]:
    before, _, after = read_text(f"{proc}/{pid}/stat").rpartition(")")
    name = before.partition("(")[2]
    fields = after.split()
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):  # With more threads, only the first has ended.
        raise ProcessLookupError
    if name in DAEMONS:
        return []
    return [Process(int(pid), "".join(each if each.isprintable() else "?" for each in name))]
