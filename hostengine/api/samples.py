"""Routes for cached, live and injected values."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from dcgmi_py import types
from hostengine.api import sse
from hostengine.api.responses import PiecewiseResponse
from hostengine.api.routing import Router, split_list
from hostengine.core.errors import Refusal
from hostengine.services import Caller, Services
from hostengine.services.inputs import Interval
from hostengine.services.samples import NewInjection, NewStream, Pages, Rounds

router = Router("/v1", tag="samples")


@router.get("/gpus/{gpu}/fields/{field}/samples", response_model=list[types.Sample])
async def list_samples(
    services: Services, caller: Caller, gpu: str, field: str, since: float | None = None
) -> PiecewiseResponse:
    """The history that watches keep, oldest first. For a field that is sampled with none, its newest value."""
    pages = await services.samples.list_samples(caller, gpu, field, since)
    return PiecewiseResponse(_as_one_list(pages))


@router.get("/entities/{entity:path}/fields/{field}/samples", response_model=list[types.Sample])
async def list_entity_samples(
    services: Services, caller: Caller, entity: str, field: str, since: float | None = None
) -> PiecewiseResponse:
    """As for a GPU, but for an entity of any kind. Its name may have `/` in it."""
    pages = await services.samples.list_entity_samples(caller, entity, field, since)
    return PiecewiseResponse(_as_one_list(pages))


@router.get("/samples/stream", event_model=types.Round)
async def stream_samples(
    services: Services,
    caller: Caller,
    fields: list[str] | None = None,
    field_group: int | None = None,
    group: int | None = None,
    entities: list[str] | None = None,
    interval_s: Interval = 1,
) -> PiecewiseResponse:
    """Samples all GPUs, a group or some entities while the connection lasts. Each event is one round of values."""
    new = NewStream.of(
        fields=split_list(fields),
        field_group=field_group,
        group=group,
        entities=split_list(entities),
        interval_s=interval_s,
    )
    return sse.stream(_as_messages(await services.samples.stream_samples(caller, new)))


@router.get("/gpus/{gpu}/readings")
async def get_readings(services: Services, caller: Caller, gpu: str, fields: list[str] | None = None) -> types.Row:
    """Reads these fields now, or all of them. Each has its value, or the reason why it has none."""
    return await services.samples.get_readings(caller, gpu, split_list(fields))


@router.get("/entities/{entity:path}/readings")
async def get_entity_readings(
    services: Services, caller: Caller, entity: str, fields: list[str] | None = None
) -> types.Row:
    """The latest values of these fields, or of all that it has. Those that nothing samples are read first."""
    return await services.samples.get_entity_readings(caller, entity, split_list(fields))


@router.get("/injections")
async def list_injections(services: Services, caller: Caller) -> list[types.Injection]:
    return await services.samples.list_injections(caller)


@router.put("/gpus/{gpu}/fields/{field}/injection", needs_token=True)
async def inject(services: Services, caller: Caller, field: str, gpu: str, body: NewInjection) -> types.Injection:
    """For drills. Health, policies, streams and /metrics see the value, marked as injected, until it expires."""
    return await services.samples.inject(caller, gpu, field, body)


@router.delete("/injections", status_code=204, needs_token=True)
async def remove_injections(services: Services, caller: Caller) -> None:
    await services.samples.remove_injections(caller)


async def _as_one_list(pages: Pages) -> AsyncIterator[str]:
    yield "["
    separator = ""
    async for page in pages:
        yield separator + json.dumps(page).removeprefix("[").removesuffix("]")
        separator = ","
    yield "]"


async def _as_messages(rounds: Rounds) -> AsyncIterator[str]:
    try:
        async with aclosing(rounds):
            async for values in rounds:
                yield sse.data(values) if values else sse.KEEPALIVE
    except Refusal as refusal:
        yield sse.error(refusal)
