"""Routes for the event journal. An event waits to be stored before it is shown, so that a restart keeps its number."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.responses import StreamingResponse

from dcgmi_py import types
from hostengine.api import sse
from hostengine.api.inputs import TheEngine
from hostengine.engine import Engine

router = APIRouter(prefix="/events", tags=["events"])

PAGE = 500


@router.get("")
async def list_events(engine: TheEngine, since: Annotated[int, Query(ge=0)] = 0) -> list[types.Event]:
    """The events after the one whose `seq` is `since`, oldest first."""
    return await _stored_events(engine, since)


@router.get("/stream", **sse.documented(types.Event))
async def stream_events(
    engine: TheEngine,
    since: Annotated[int | None, Query(ge=0)] = None,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> StreamingResponse:
    """Events as they happen: from now on, or after `Last-Event-ID` or `since`."""
    newest = engine.journal.last_seq
    seq = next(seq for seq in (last_event_id, since, newest) if seq is not None)
    # A number from the future belongs to a journal that was since lost, so all of this one is news.
    return sse.EventStream(_follow(engine, seq if seq <= newest else 0), engine.stream())


async def _stored_events(engine: Engine, since: int) -> list[types.Event]:
    events = engine.journal.since(since)
    await engine.stored()
    return events


async def _follow(engine: Engine, seq: int) -> AsyncIterator[str]:
    def has_news() -> bool:
        return engine.journal.last_seq > seq

    while not engine.is_stopping:
        if await engine.until(has_news, sse.KEEPALIVE_S):
            events = (await _stored_events(engine, seq))[:PAGE]
            seq = events[-1]["seq"]
            yield "".join(f"id: {event['seq']}\n{sse.data(event)}" for event in events)
        else:
            yield sse.KEEPALIVE
