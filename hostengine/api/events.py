"""Routes for the event journal."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from dcgmi_py import types
from hostengine.api import sse
from hostengine.api.responses import PiecewiseResponse, Response
from hostengine.api.routing import Header, Router
from hostengine.core import limits
from hostengine.services import Caller, Services
from hostengine.services.events import Batches, PageSize, Seq

router = Router("/v1/events", tag="events")


@router.get("")
async def list_events(
    services: Services,
    caller: Caller,
    response: Response,
    since: Seq = 0,
    limit: PageSize = limits.EVENT_PAGE,
) -> list[types.Event]:
    """A page of the events after the one whose `seq` is `since`, oldest first. The header `Link` names the next one.

    Who an XID's process was needs the token, or on the Unix socket being its user.
    """
    events, has_more = await services.events.list_events(caller, since, limit)
    if has_more:
        response.headers["Link"] = f'</v1/events?since={events[-1]["seq"]}&limit={limit}>; rel="next"'
    return events


@router.get("/stream", event_model=types.Event)
async def stream_events(
    services: Services,
    caller: Caller,
    since: Seq | None = None,
    last_event_id: Annotated[Seq | None, Header] = None,
) -> PiecewiseResponse:
    """Events as they happen: from now on, or after `Last-Event-ID` or `since`."""
    batches = await services.events.stream_events(caller, since if last_event_id is None else last_event_id)
    return sse.stream(_as_messages(batches))


async def _as_messages(batches: Batches) -> AsyncIterator[str]:
    async with aclosing(batches):
        async for events in batches:
            yield "".join(f"id: {event['seq']}\n{sse.data(event)}" for event in events) or sse.KEEPALIVE
