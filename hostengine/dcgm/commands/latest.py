"""The latest values of many fields on many entities. libdcgm also builds a GPU's attributes from these."""

import asyncio
from collections.abc import Sequence

from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.diagnostics.status_fields import STATUS_FIELDS, StatusSample, status_samples
from hostengine.dcgm.entities import members_of, name_of
from hostengine.dcgm.members import counted
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status, status_of
from hostengine.dcgm.values import (
    GLOBAL_FIELDS,
    SMALLEST_ENTRY,
    buffer_bytes,
    entry,
    is_served,
    microseconds,
    refused_entry,
)
from hostengine.services.values import Timed

LIVE = 1
ENTITIES_A_TURN = 8

Answers = dict[int, Timed | StatusSample | Status | None]  # By field. None if nothing samples it.


def _struct(version: int) -> str:
    return f"dcgm_core_msg_entities_get_latest_values_v{version}"


@command(DcgmModule.CORE, 22, {_struct(1): 1}, result="ev.cmdRet", has_buffer=True)
@command(DcgmModule.CORE, 52, {_struct(2): 2}, result="ev.cmdRet", has_buffer=True)
@command(DcgmModule.CORE, 63, {_struct(3): 3}, result="ev.cmdRet", has_buffer=True)
@command(DcgmModule.CORE, 79, {_struct(4): 4}, result="ev.cmdRet", has_buffer=True)
async def latest_values(session: Session, request: Request) -> bytes:
    """Clients count on an entry for each field of each entity, in the order in which they asked."""
    asked = request.message.ev
    asked.bufferSize = 0
    is_live = bool(asked.flags & LIVE)
    pairs: Sequence[tuple[int, int]]
    pairs = [(each.entityGroupId, each.entityId) for each in counted(asked.entities, asked.entitiesCount)]
    pairs = pairs or await members_of(session, asked.groupId, with_detached=True)
    fields = counted(asked.fieldIdList, asked.fieldIdCount)
    fields = fields or (await session.services.watches.get_field_group(session.caller, asked.fieldGroupId))["fields"]
    if not pairs:
        raise Failure(Status.GROUP_IS_EMPTY)
    room = buffer_bytes(_struct(request.version), request.message)
    if len(pairs) * len(fields) * SMALLEST_ENTRY > room:
        raise Failure(Status.INSUFFICIENT_SIZE)

    own = [field for field in fields if is_served(field) and field not in GLOBAL_FIELDS]
    of_node: Answers = {}
    for field in GLOBAL_FIELDS.intersection(fields):
        of_node |= await _read(session, None, [field], is_live)
    for field in STATUS_FIELDS.intersection(fields):
        samples = await status_samples(session, field)
        of_node[field] = samples[-1] if samples else Status.NO_DATA
    buffer = bytearray()
    for start in range(0, len(pairs), ENTITIES_A_TURN):
        if start and not await session.services.take_turn(session.caller):
            raise Failure(Status.NO_DATA)
        some = pairs[start : start + ENTITIES_A_TURN]
        rows = await asyncio.gather(*(_read(session, pair, own, is_live) for pair in some))
        for pair, row in zip(some, rows, strict=True):
            entries = _entries(pair, fields, row | of_node, is_before_4_6=request.version < 4)
            session.hold(len(entries))
            buffer += entries
        if len(buffer) > room:
            raise Failure(Status.INSUFFICIENT_SIZE)
    asked.bufferSize = len(buffer)
    return bytes(buffer)


async def _read(session: Session, pair: tuple[int, int] | None, fields: list[int], is_live: bool) -> Answers:
    if not fields:
        return {}
    try:
        entity = None if pair is None else name_of(*pair)
        return {**await session.services.values.get_latest(session.caller, entity, fields, is_live)}
    except Failure as failure:
        return dict.fromkeys(fields, failure.status)
    except Refusal as refusal:
        if refusal.code is Code.LIMIT:  # That says nothing of the entity, and libdcgm would show it as blanks.
            raise
        return dict.fromkeys(fields, status_of(refusal))


def _entries(pair: tuple[int, int], fields: list[int], answers: Answers, is_before_4_6: bool) -> bytes:
    entries = []
    for field in fields:
        answer = answers.get(field, Status.NOT_SUPPORTED)
        if isinstance(answer, tuple):
            entries.append(entry(pair, field, microseconds(answer.time), answer.value))
        else:
            entries.append(refused_entry(pair, field, answer or Status.NOT_WATCHED, is_before_4_6))
    return b"".join(entries)
