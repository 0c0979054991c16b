"""Routes for cached and live samples."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from math import inf
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from dcgmi_py import types
from hostengine.api import sse
from hostengine.api.inputs import Interval, TheEngine, split_list
from hostengine.core import changes
from hostengine.core.entities import find_gpu
from hostengine.core.errors import Code
from hostengine.core.fields import Missing, Value, find_field
from hostengine.core.inventory import Gpu
from hostengine.core.plan import LiveWatch
from hostengine.engine import Engine

router = APIRouter(tags=["samples"])

READ_S = 0.05  # A round goes out this long after its readings were due.
RESOLUTION_S = 1e-5  # A time loses about this much on its way to Unix seconds and back.


@router.get("/gpus/{gpu}/fields/{field}/samples", response_model=list[types.Sample])
async def list_samples(
    engine: TheEngine, gpu: str, field: str, since: Annotated[float | None, Query(allow_inf_nan=False)] = None
) -> StreamingResponse:
    """The history that watches keep, oldest first. For a field that is sampled with none, its newest value."""
    found, field_id = find_gpu(engine.node.inventory, gpu), find_field(field).id
    return StreamingResponse(_history(engine, found, field_id, since), media_type="application/json")


@router.get("/samples/stream", **sse.documented(types.Round))
async def stream_samples(
    engine: TheEngine,
    fields: Annotated[list[str] | None, Query()] = None,
    field_group: int | None = None,
    group: int | None = None,
    entities: Annotated[list[str] | None, Query()] = None,
    interval_s: Interval = 1,
) -> StreamingResponse:
    """Samples all GPUs, a group or some entities while the connection lasts. Each event is one round of values."""
    chosen = changes.chosen_fields(engine.node, split_list(fields), field_group)
    watch = changes.live_watch(engine.node, chosen, interval_s, group, split_list(entities))
    return sse.EventStream(_rounds(engine, watch), engine.stream(watch))


async def _history(engine: Engine, gpu: Gpu, field_id: int, since: float | None) -> AsyncIterator[str]:
    """A page at a time, so that millions of samples neither stall the loop nor are copied."""
    offset, start = engine.clock.offset, time.monotonic()
    after, separator = -inf if since is None else since - offset + RESOLUTION_S, ""
    yield "["
    while after < start and (page := engine.node.samples(gpu, field_id, start, after)):
        yield separator + json.dumps([types.Sample(time=at + offset, value=value) for at, value in page])[1:-1]
        after, separator = page[-1][0], ","
        await asyncio.sleep(0)
    yield "]"


async def _rounds(engine: Engine, watch: LiveWatch) -> AsyncIterator[str]:
    node, interval = engine.node, watch.interval_s
    while not engine.is_stopping:
        await engine.first_reading(watch)  # Waits at the start, and for a GPU that has just attached.
        if not node.definitions.has_group(watch.group):
            error = types.Error(code=Code.UNKNOWN_GROUP, message=f"group {watch.group} was deleted")
            yield f"event: error\n{sse.data(error)}"
            return
        now = time.monotonic()
        rows = [
            types.Row(gpu=gpu.id, uuid=gpu.uuid, readings=[_reading(f, node.latest(gpu, f, now)) for f in watch.fields])
            for gpu in node.watched_by(watch)
        ]
        yield sse.data(types.Round(time=now + engine.clock.offset, fields=list(watch.fields), rows=rows))
        due = (round(time.monotonic() / interval) + 1) * interval + min(READ_S, interval / 4)
        while (wait_s := due - time.monotonic()) > sse.KEEPALIVE_S:
            await asyncio.sleep(sse.KEEPALIVE_S)
            yield sse.KEEPALIVE
        await asyncio.sleep(wait_s)


def _reading(field: int, value: Value) -> types.Reading:
    if isinstance(value, Missing):
        return types.Reading(field=field, value=None, reason=value)
    return types.Reading(field=field, value=value, reason=None)
