"""The event journal. An event is shown only once it is stored, so that a restart keeps its number."""

from bisect import bisect_right
from collections.abc import AsyncGenerator
from contextlib import closing
from operator import itemgetter
from typing import Annotated, NamedTuple

from pydantic import Field

from dcgmi_py import types
from hostengine.core import limits
from hostengine.services.callers import Caller
from hostengine.services.inputs import require_valid
from hostengine.services.names import hide_in_event
from hostengine.services.service import Service
from hostengine.services.streams import QUIET_S, Stream

Seq = Annotated[int, Field(ge=0)]
PageSize = Annotated[int, Field(ge=1, le=limits.EVENT_PAGE)]
Batches = AsyncGenerator[list[types.Event], None]


class EventPage(NamedTuple):
    events: list[types.Event]
    has_more: bool


class EventService(Service):
    async def list_events(self, caller: Caller, since: int = 0, limit: int = limits.EVENT_PAGE) -> EventPage:
        require_valid("since", since, Seq)
        require_valid("limit", limit, PageSize)
        await self._engine.stored()
        events = self._stored_after(since, limit + 1)
        return EventPage([self._view(event, caller) for event in events[:limit]], has_more=len(events) > limit)

    async def stream_events(self, caller: Caller, since: int | None = None) -> Batches:
        """From now on, or after `since`. Yields an empty list while there are none."""
        newest = self._engine.journal.last_seq
        if since is None:
            since = newest
        require_valid("since", since, Seq)
        if since > newest:  # It belongs to a journal that was lost, so all of this one is news.
            since = 0
        stream = caller.connection.hold(Stream(self._engine, self._budgets.quotas, caller.share))
        return self._follow(stream, caller, since)

    async def _follow(self, stream: Stream, caller: Caller, seq: int) -> Batches:
        writer = self._engine.state_writer

        def has_news() -> bool:
            return writer.safe_seq > seq

        with closing(stream):
            while stream.is_open and not self._engine.is_stopping:
                await self._engine.until(has_news, QUIET_S)
                events = self._stored_after(seq, limits.EVENT_PAGE)
                # If there are none up to the last stored number, they were lost.
                seq = events[-1]["seq"] if events else max(seq, writer.safe_seq)
                yield [self._view(event, caller) for event in events]

    def _stored_after(self, seq: int, limit: int) -> list[types.Event]:
        events = self._engine.journal.since(seq, limit)
        return events[: bisect_right(events, self._engine.state_writer.safe_seq, key=itemgetter("seq"))]

    def _view(self, event: types.Event, caller: Caller) -> types.Event:
        return hide_in_event(caller, event, self._modules.tenants.settings)
