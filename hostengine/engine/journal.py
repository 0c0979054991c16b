"""The newest events, in the order of their numbers. Those have a gap only where events were lost."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice, takewhile
from typing import cast

from dcgmi_py import types
from dcgmi_py.types import Event
from hostengine.core import limits
from hostengine.core.notices import WARNING_KINDS, Notice
from hostengine.core.tenant import Tenant

log = logging.getLogger(__name__)

REVISABLE = 1000  # How many of the newest events `revise` looks through.


def tenant_view(tenant: Tenant) -> types.Tenant:
    return cast(types.Tenant, tenant._asdict())


class Journal:
    def __init__(self, stored: Iterable[Event], issued_seq: int = 0) -> None:
        self._events = deque(stored, maxlen=limits.EVENTS)
        self.revised: set[int] = set()  # The numbers of those that have changed since they were stored.
        self.last_seq = max(issued_seq, self._events[-1]["seq"] if self._events else 0)

    def record(self, notice: Notice) -> None:
        kind, message, gpu, uuid, data, _, tenants = notice
        self.last_seq += 1
        self._events.append(
            Event(seq=self.last_seq, time=time.time(), kind=kind, gpu=gpu, uuid=uuid, message=message, data={**data})
        )
        if tenants:
            self._events[-1]["tenants"] = [tenant_view(tenant) for tenant in tenants]
        log.log(logging.WARNING if kind in WARNING_KINDS else logging.INFO, "%s", message)

    def revise(self, old: Notice, new: Notice) -> None:
        """Add what an XID's second source tells to its event, so that one XID stays one event."""
        for back, event in enumerate(islice(reversed(self._events), REVISABLE), 1):
            if (event["kind"], event["data"]) == (old.kind, old.data):
                self._events[-back] = event | {"data": {**new.data}}
                self.revised.add(event["seq"])
                return

    def since(self, seq: int) -> list[Event]:
        if self._events and seq < self._events[0]["seq"]:  # Each write asks for all, and this is much faster.
            return list(self._events)
        newest_first = takewhile(lambda event: event["seq"] > seq, reversed(self._events))
        return list(newest_first)[::-1]
