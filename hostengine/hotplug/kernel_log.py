"""Gives each record of the kernel's log to the matchers, once.

The log has errors that NVML never announces, and those from while NVML was not loaded.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from hostengine.core.kernel_lines import (
    MATCHERS,
    MODULE_LOADED,
    ErrorLine,
    LogAccess,
    LogGap,
    LoggedFault,
    Match,
    Trouble,
)
from hostengine.core.parts import Parts
from hostengine.core.xids import Sighting
from hostengine.hotplug.kmsg import Kmsg, Record
from hostengine.hotplug.processes import owner_of

PART = "collector/kernel_log"
READS_PER_POLL = 1000
READS_AT_START = 100_000
LINE_LENGTH = 1024  # The kernel's own limit.
RECENT_LINES = 1000
SMALLEST_LOG = 1000  # Records.
UNSTORED = 100  # Unmatched records that `last` may lag by, since each change of it is a write.

_LINE_BREAK = re.compile(r"\\x0a(?:NVRM: )?")  # Within one record.
# A card is probed before the module says that it has loaded, and a reload is not the reboot that a fatal error needs.
_OUTLAST_A_LOAD = (Trouble.PROBE_FAILED, Trouble.DRIVER_FATAL)


class RecentLine(NamedTuple):
    """One that was given to the matchers."""

    number: int
    time: float
    text: str
    is_known: bool  # One of them has read it.
    bus_id: str | None
    uid: int | None  # Of the process that it names.


class KernelLog:
    def __init__(self, root: Path, parts: Parts) -> None:
        self.last = -1  # The number of a record up to which all are dealt with, by this engine or one before it.
        self.recent: deque[RecentLine] = deque(maxlen=RECENT_LINES)
        self.checked_at = time.monotonic()  # When it was last read, or found to have no news.
        self._kmsg = Kmsg(root)
        self._ahead = Kmsg(root)  # Each reader of the log has its own place in it.
        self._newest = -1
        self._root = root
        self._parts = parts

    @property
    def error(self) -> str | None:
        return self._kmsg.access.error

    def has_news(self) -> bool:
        """Whether `poll` would find something. This is for one other thread, and takes nothing away from `poll`."""
        ahead = self._ahead
        if not ahead.is_open:
            ahead.open()
        ahead.read(READS_PER_POLL)
        if ahead.latest != self._kmsg.latest or ahead.access != self._kmsg.access:
            return True
        self.checked_at = time.monotonic()
        return False

    def poll(self) -> Sequence[Match | LogGap | LogAccess]:
        """What was logged since the last call. The first also has the log's past, since the module was loaded."""
        self.checked_at = time.monotonic()
        before = self._kmsg.access
        entries = self._read()
        return entries if self._kmsg.access == before else [self._kmsg.access, *entries]

    def _read(self) -> Sequence[Match | LogGap]:
        is_past = not self._kmsg.is_open
        if is_past:
            self._kmsg.open()
        records = self._kmsg.read(READS_AT_START if is_past else READS_PER_POLL)
        if not records:
            return []
        prefixes = tuple(prefix for matcher in MATCHERS for prefix in matcher.prefixes)
        wanted = [record for record in records if record.is_from_kernel and record.text.startswith(prefixes)]
        skipped = self._count_skipped(records, starts_with_wanted=wanted[:1] == records[:1])
        matches: list[Match] = []
        find_owner = cache(partial(owner_of, self._root))
        for record in wanted:
            line = _printable(record.text)
            if is_past and line.startswith(MODULE_LOADED):
                matches = list(filter(_outlasts_a_load, matches))
            # The log's clock drifts from ours, so its time is used only where there is no better one.
            logged_at = min(time.monotonic(), record.logged_at) if is_past else time.monotonic()
            match = self._match(line, logged_at)
            if isinstance(match, LoggedFault):
                match = match._replace(is_past=is_past)
            if match and not is_past:  # A pid of the past may be another's by now.
                match = _with_owner(match, find_owner)
            bus_id = match.bus_id if isinstance(match, (Sighting, ErrorLine)) else None
            uid = match.culprit.uid if isinstance(match, Sighting) else None
            self.recent.append(RecentLine(record.number, logged_at, line, match is not None, bus_id, uid))
            if match and record.number > self.last:
                matches.append(match)
                self.last = record.number
            elif isinstance(match, ErrorLine):
                matches.append(match._replace(is_new=False))
        if skipped or self._newest >= self.last + UNSTORED or self.last < 0:
            self.last = self._newest
        return [*matches, LogGap(skipped)] if skipped else matches

    def _match(self, line: str, logged_at: float) -> Match | None:
        for matcher in MATCHERS:
            try:
                if line.startswith(matcher.prefixes) and (match := matcher.read(line, logged_at)):
                    return match
            except Exception as error:  # The line may have been a fault, and does not come again.
                self._parts.fail_with(PART, error, has_lost_data=True)
        return None

    def _count_skipped(self, records: list[Record], starts_with_wanted: bool) -> int:
        skipped = 0
        # What went before this boot's first engine is missed only if the matchers' own lines have pushed it out.
        is_first_read = self._newest < 0 and self.last < 0
        if is_first_read and starts_with_wanted and records[0].number > SMALLEST_LOG:
            skipped = records[0].number
        self._newest = max(self._newest, self.last)
        for record in records:
            if 0 <= self._newest < record.number:
                skipped += record.number - self._newest - 1
            self._newest = max(self._newest, record.number)
        return skipped


def _outlasts_a_load(match: Match) -> bool:
    if isinstance(match, ErrorLine):
        return match.trouble in _OUTLAST_A_LOAD
    return isinstance(match, LoggedFault)


def _with_owner(match: Match, find_owner: Callable[[int], tuple[int | None, str | None]]) -> Match:
    """At once, since an XID's process is about to end."""
    if not isinstance(match, Sighting) or not match.culprit.pid:
        return match
    uid, job = find_owner(match.culprit.pid)
    return match._replace(culprit=match.culprit._replace(uid=uid, job=job))


def _printable(text: str) -> str:
    line = _LINE_BREAK.sub(" ", text).strip()[:LINE_LENGTH]
    return line if line.isprintable() else "".join(filter(str.isprintable, line))
