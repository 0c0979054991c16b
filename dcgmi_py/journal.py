"""Follows the event journal across broken connections and restarts of the engine."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing

from dcgmi_py.errors import ClientError, Refused, Unreachable
from dcgmi_py.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Event

GAP = "journal_gap"  # The kinds of event that the client makes itself.
LOST = "journal_lost"

RETRY_S = 0.5
JOURNAL_LENGTH = 10_000


class Follower:
    """A journal that was begun anew gives the same numbers again, so an event is known by its number and its time."""

    def __init__(self, http: Transport, since: int | None) -> None:
        self._http = http
        if since is None:
            known = http.read_pages("/v1/events")[-1:]
            since = known[0]["seq"] if known else 0
        else:
            known = self._first_from(since)
        self._seq = since
        self._seen = deque((_identity(event) for event in known if event["seq"] == since), maxlen=JOURNAL_LENGTH)
        self._seen_before_loss: set[tuple[int, float]] = set()
        self._silent_since: float | None = None

    def events(self, wait_s: float | None, on_break: Callable[[ClientError], object] | None) -> Generator[Event]:
        while True:
            try:
                yield from self._one_connection()
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and error.code != "limit":  # A place for a stream may come free.
                    raise
                if self._silent_since is None:
                    self._silent_since = time.monotonic()
                    if on_break:
                        on_break(error)
                if wait_s is not None and time.monotonic() - self._silent_since >= wait_s:
                    raise
            time.sleep(RETRY_S)

    def _one_connection(self) -> Generator[Event]:
        if self._is_another_journal():
            message = f"the journal that had event {self._seq} is lost or replaced: all of the new one follows"
            notice = _notice(LOST, 0, message, last_seen=self._seq)
            self._seen_before_loss = set(self._seen)  # It may be a backup of the old one.
            self._seq = 0
            yield notice
        events = self._http.stream("/v1/events/stream", has_secrets=True, on_open=self._end_silence, since=self._seq)
        with closing(events):
            for event in events:
                if event["seq"] <= self._seq:  # The journal was replaced just after the check.
                    return
                if self._seq and event["seq"] > self._seq + 1:
                    yield _gap(self._seq + 1, event["seq"] - 1)
                self._seq = event["seq"]
                self._seen.append(_identity(event))
                if _identity(event) not in self._seen_before_loss:
                    yield event

    def _is_another_journal(self) -> bool:
        if not self._seq:
            return False
        found = self._first_from(self._seq)
        if not found:
            return True
        return bool(self._seen) and found[0]["seq"] == self._seq and _identity(found[0]) != self._seen[-1]

    def _first_from(self, seq: int) -> list[Event]:
        page: list[Event] = self._http.request("GET", "/v1/events", since=seq - 1 if seq > 0 else seq, limit=1)
        return page

    def _end_silence(self) -> None:
        self._silent_since = None


def _identity(event: Event) -> tuple[int, float]:
    return event["seq"], event["time"]


def _gap(first: int, last: int) -> Event:
    return _notice(GAP, last, f"the journal no longer has events {first} to {last}", first=first, last=last)


def _notice(kind: str, seq: int, message: str, **data: int) -> Event:
    """Its `seq` is the one to resume after, as any event's is."""
    return {
        "seq": seq,
        "time": time.time(),
        "kind": kind,
        "gpu": None,
        "uuid": None,
        "message": message,
        "data": {**data},
    }
