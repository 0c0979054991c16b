"""The kept samples of one field: listed, summarized or counted. libdcgm asks for values since a time in this way."""

from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager

from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import Missing, Value
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.diagnostics.status_fields import STATUS_FIELDS, status_samples
from hostengine.dcgm.entities import name_of
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.dcgm.summary import Summary
from hostengine.dcgm.values import (
    GLOBAL_FIELDS,
    INT64_BLANK,
    SMALLEST_ENTRY,
    FieldType,
    buffer_bytes,
    entry,
    is_served,
    microseconds,
    type_of,
)
from hostengine.services.samples import RESOLUTION_S

CORE = DcgmModule.CORE
ASCENDING = 1
DESCENDING = 2
WATCHED = 1
CLIENT_WATCHER = 0
NVML_NOT_SUPPORTED = 3
SAMPLE_BYTES = 160  # As Python's objects, and then also as an entry.

Sample = tuple[int, Value | bytes]  # The time is in microseconds.


class Progress(dict[tuple[str | None, int], tuple[int, int]]):
    """For each entity and field that a client polls: where its next request will start, and where it ought to.

    A sample reaches the cache up to a tenth of a second after its time, and would be lost between two requests.
    """


def _struct(version: int) -> str:
    return f"dcgm_core_msg_get_multiple_values_for_field_v{version}"


@command(CORE, 23, {_struct(1): 1}, result="fv.cmdRet", has_buffer=True)
@command(CORE, 54, {_struct(2): 2}, result="fv.cmdRet", has_buffer=True)
async def multiple_values(session: Session, request: Request) -> bytes:
    asked = request.message.fv
    room = buffer_bytes(_struct(request.version), request.message)
    count = min(asked.count, room // SMALLEST_ENTRY)
    asked.count = 0
    asked.bufferSize = 0
    if count < 1 or asked.order not in (ASCENDING, DESCENDING):
        raise Failure(Status.BADPARAM)
    entity = _entity(asked)
    with _no_data_while_detached():
        if asked.order == ASCENDING:
            samples = await _oldest(session, entity, asked, count)
        else:
            samples = await _newest(session, entity, asked, count)
        if not samples:
            raise await _why_none(session, entity, asked.fieldId)
    buffer = bytearray()
    for position, sample in enumerate(samples, 1):
        buffer += entry((asked.entityGroupId, asked.entityId), asked.fieldId, *sample)
        if position % 2000 == 0:
            await _take_turn(session)
    asked.count = len(samples)
    asked.bufferSize = len(buffer)
    return bytes(buffer)


@command(CORE, 42, {"dcgm_core_msg_get_field_summary_v1": 1}, result="info.cmdRet")
async def summarize(session: Session, request: Request) -> None:
    asked = request.message.info.fsr
    require_version(asked, 1)
    kind = type_of(asked.fieldId)
    if kind not in (FieldType.INT64, FieldType.DOUBLE):
        raise Failure(Status.FIELD_UNSUPPORTED_BY_API)
    entity = _entity(asked)
    summary = Summary()
    if not summary.figures(asked.summaryTypeMask):
        raise Failure(Status.BADPARAM)
    with _no_data_while_detached():
        async for page in _pages(session, entity, asked.fieldId, asked.startTime, asked.endTime):
            for time_us, value in page:
                assert not isinstance(value, str | bytes)
                summary.add(time_us, value)
        if not summary.count:
            raise await _why_none(session, entity, asked.fieldId)
    figures = summary.figures(asked.summaryTypeMask)
    asked.response.fieldType = kind
    asked.response.summaryCount = len(figures)
    for place, figure in zip(asked.response.values, figures, strict=False):
        if kind is FieldType.DOUBLE:
            place.fp64 = figure
        else:
            place.i64 = int(figure) if abs(figure) < INT64_BLANK else INT64_BLANK


@command(CORE, 28, {"dcgm_core_msg_get_cache_manager_field_info_v2": 2}, result="fi.cmdRet")
async def field_info(session: Session, request: Request) -> None:
    """Reads are neither counted nor timed by field."""
    info = request.message.fi.fieldInfo
    require_version(info, 4)
    entity = _entity(info)
    sampling = await session.services.values.get_sampling(session.caller, entity, info.fieldId)
    info.flags = WATCHED if sampling.watches else 0
    info.lastStatus = NVML_NOT_SUPPORTED if sampling.latest is Missing.NOT_SUPPORTED else 0
    info.monitorIntervalUsec = microseconds(sampling.interval_s)
    info.maxAgeUsec = microseconds(max((age_s for _, age_s in sampling.watches), default=0))
    info.fetchCount = INT64_BLANK
    info.execTimeUsec = INT64_BLANK
    watchers = [(CLIENT_WATCHER, 0, *map(microseconds, each)) for each in sampling.watches]
    info.numWatchers = min(len(watchers), len(info.watchers))
    info.watchers[: info.numWatchers] = watchers[: info.numWatchers]
    info.numSamples = info.oldestTimestamp = info.newestTimestamp = 0
    async for page in _pages(session, entity, info.fieldId, 0, 0):
        info.numSamples += len(page)
        info.oldestTimestamp = info.oldestTimestamp or page[0][0]
        info.newestTimestamp = page[-1][0]


def _entity(asked: Struct) -> str | None:
    if asked.fieldId in STATUS_FIELDS:
        return None
    if not is_served(asked.fieldId):
        raise Failure(Status.NOT_SUPPORTED)
    return None if asked.fieldId in GLOBAL_FIELDS else name_of(asked.entityGroupId, asked.entityId)


async def _oldest(session: Session, entity: str | None, asked: Struct, count: int) -> list[Sample]:
    progress = session.state(Progress)
    key = (entity, asked.fieldId)
    expected, resumed = progress.get(key, (None, 0))
    start_us = resumed if asked.startTs == expected else asked.startTs
    samples: list[Sample] = []
    async with aclosing(_pages(session, entity, asked.fieldId, start_us, asked.endTs)) as pages:
        async for page in pages:
            wanted = page[: count - len(samples)]
            session.hold(len(wanted) * SAMPLE_BYTES)
            samples += wanted
            if len(samples) == count:
                break
    if asked.endTs and len(samples) < count:
        progress[key] = (asked.endTs + 1, samples[-1][0] + 1 if samples else start_us)
    return samples


async def _newest(session: Session, entity: str | None, asked: Struct, count: int) -> list[Sample]:
    samples: deque[Sample] = deque(maxlen=count)
    async for page in _pages(session, entity, asked.fieldId, asked.startTs, asked.endTs):
        session.hold(min(len(page), count - len(samples)) * SAMPLE_BYTES)
        samples += page
    return list(reversed(samples))


async def _pages(
    session: Session, entity: str | None, field: int, start_us: int, end_us: int
) -> AsyncGenerator[list[Sample], None]:
    """Both ends are included, and an end of 0 is open. No page is empty."""
    if field in STATUS_FIELDS:
        ended = [(microseconds(time), value) for time, value in await status_samples(session, field)]
        if wanted := _between(ended, start_us, end_us):
            yield wanted
        return
    pages = await session.services.values.list_values(session.caller, entity, field, start_us / 1e6 - RESOLUTION_S)
    is_first = True
    async with aclosing(pages):
        async for page in pages:
            if not is_first:
                await _take_turn(session)
            is_first = False
            samples = [(microseconds(time), value) for time, value in page]
            if wanted := _between(samples, start_us, end_us):
                yield wanted
            if end_us and samples[-1][0] >= end_us:
                return


def _between(samples: Iterable[Sample], start_us: int, end_us: int) -> list[Sample]:
    return [each for each in samples if start_us <= each[0] <= (end_us or each[0])]


async def _take_turn(session: Session) -> None:
    if not await session.services.take_turn(session.caller):
        raise Failure(Status.NO_DATA)


async def _why_none(session: Session, entity: str | None, field: int) -> Failure:
    if field in STATUS_FIELDS:
        return Failure(Status.NO_DATA)
    sampling = await session.services.values.get_sampling(session.caller, entity, field)
    return Failure(Status.NOT_SUPPORTED if sampling.latest is Missing.NOT_SUPPORTED else Status.NO_DATA)


@contextmanager
def _no_data_while_detached() -> Iterator[None]:
    """At any other code, libdcgm would give up on the rest of the group."""
    try:
        yield
    except Refusal as refusal:
        if refusal.code is Code.DETACHED:
            raise Failure(Status.NO_DATA) from None
        raise
