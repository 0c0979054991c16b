"""The newest events, in the order of their numbers. Those have a gap only where events were lost."""

import logging
import pickle
import sys
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, cast, overload

from dcgmi_py import types
from dcgmi_py.types import Event
from hostengine.core import limits
from hostengine.core.notices import WARNING_KINDS, Notice
from hostengine.core.tenant import Tenant

log = logging.getLogger(__name__)

REVISABLE = 1000  # How many of the newest events `revise` looks through.


def tenant_view(tenant: Tenant) -> types.Tenant:
    return cast(types.Tenant, tenant._asdict())


class Packed(NamedTuple):
    """An event's dictionaries take up to four times as much memory."""

    seq: int
    kind: str
    body: bytes

    @classmethod
    def of(cls, event: Event) -> "Packed":
        return cls(event["seq"], sys.intern(event["kind"]), pickle.dumps(event))

    def unpack(self) -> Event:
        return cast(Event, pickle.loads(self.body))  # These bytes have never left the process.


class Snapshot(Sequence[Event]):
    """All events at one moment, for any thread. A write looks at only a few of them."""

    def __init__(self, events: Iterable[Packed]) -> None:
        self._events = list(events)

    def __len__(self) -> int:
        return len(self._events)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> "Snapshot": ...
    def __getitem__(self, index: int | slice) -> "Event | Snapshot":
        return Snapshot(self._events[index]) if isinstance(index, slice) else self._events[index].unpack()


class Journal:
    def __init__(self, stored: Iterable[Event], issued_seq: int = 0) -> None:
        self._events = deque(map(Packed.of, stored), maxlen=limits.EVENTS)
        self.revised: set[int] = set()  # The numbers of those that have changed since they were stored.
        self.last_seq = max(issued_seq, self._events[-1].seq if self._events else 0)

    def record(self, notice: Notice) -> None:
        kind, message, gpu, uuid, data, _, tenants = notice
        self.last_seq += 1
        seq = self.last_seq
        event = Event(seq=seq, time=time.time(), kind=kind, gpu=gpu, uuid=uuid, message=message, data={**data})
        if tenants:
            event["tenants"] = [tenant_view(tenant) for tenant in tenants]
        self._events.append(Packed.of(event))
        log.log(logging.WARNING if kind in WARNING_KINDS else logging.INFO, "%s", message)

    def revise(self, old: Notice, new: Notice) -> None:
        """Add what an XID's second source tells to its event, so that one XID stays one event."""
        for back, packed in enumerate(islice(reversed(self._events), REVISABLE), 1):
            if packed.kind == old.kind and packed.unpack()["data"] == old.data:
                self._events[-back] = Packed.of(packed.unpack() | {"data": {**new.data}})
                self.revised.add(packed.seq)
                return

    def since(self, seq: int, limit: int = limits.EVENTS) -> list[Event]:
        """The oldest of those that come after it."""
        first = bisect_right(self._events, seq, key=attrgetter("seq"))
        return [packed.unpack() for packed in islice(self._events, first, first + limit)]

    def snapshot(self) -> Snapshot:
        return Snapshot(self._events)
