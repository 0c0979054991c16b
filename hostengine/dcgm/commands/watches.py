"""Watching and unwatching fields."""

import math
from collections.abc import Iterable
from contextlib import suppress

from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS
from hostengine.core.errors import Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.diagnostics.status_fields import STATUS_FIELDS
from hostengine.dcgm.entities import EntityGroup, name_of, our_group
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.dcgm.values import GLOBAL_FIELDS, is_served
from hostengine.services.jobs import NewProcessWatch
from hostengine.services.watches import DCGM_FIELD_IDS, FieldWatch

CORE = DcgmModule.CORE
PROCESS_FIELDS = 1
JOB_FIELDS = 2
PROCESS_INTERVALS_S = (1, 3600)
SPARE_SAMPLES = 1.1  # DCGM keeps this many times the samples that were asked for.


@command(CORE, 24, {"dcgm_core_msg_watch_field_value_v1": 1}, result="fv.cmdRet")
async def watch_field_v1(session: Session, request: Request) -> None:
    asked = request.message.fv
    await _watch(session, _target(asked, asked.gpuId), [asked.fieldId], asked)


@command(CORE, 53, {"dcgm_core_msg_watch_field_value_v2": 2}, result="fv.cmdRet")
async def watch_field(session: Session, request: Request) -> None:
    asked = request.message.fv
    target = _target(asked, asked.entityId)
    asked.wereFirstWatcher = True
    with suppress(Refusal):
        entity = target if isinstance(target, str) else None
        await session.services.values.get_sampling(session.caller, entity, asked.fieldId)
        asked.wereFirstWatcher = False
    await _watch(session, target, [asked.fieldId], asked)


@command(CORE, 26, {"dcgm_core_msg_unwatch_field_value_v1": 1}, result="uf.cmdRet")
async def unwatch_field(session: Session, request: Request) -> None:
    asked = request.message.uf
    await session.services.watches.unwatch_fields(session.caller, _target(asked, asked.gpuId), [asked.fieldId])


@command(CORE, 29, {"dcgm_core_msg_watch_fields_v1": 1}, result="watchInfo.cmdRet")
async def watch_field_group(session: Session, request: Request) -> None:
    asked = request.message.watchInfo
    for group, fields in await _fields_by_group(session, asked):
        await _watch(session, group, fields, asked)


@command(CORE, 30, {"dcgm_core_msg_watch_fields_v1": 1}, result="watchInfo.cmdRet")
async def unwatch_field_group(session: Session, request: Request) -> None:
    for group, fields in await _fields_by_group(session, request.message.watchInfo):
        await session.services.watches.unwatch_fields(session.caller, group, fields)


@command(CORE, 45, {"dcgm_core_msg_watch_predefined_fields_v1": 1}, result="info.cmdRet")
async def watch_predefined(session: Session, request: Request) -> None:
    """A job needs no watch: what it records is sampled from its start."""
    asked = request.message.info.wpf
    require_version(asked, 1)
    group = await session.services.groups.get_group(session.caller, our_group(asked.groupId))
    if asked.watchPredefType == PROCESS_FIELDS:
        new = NewProcessWatch.of(interval_s=_interval_s(asked, *PROCESS_INTERVALS_S))
        await session.services.jobs.watch_processes(session.caller, group["id"], new)
    elif asked.watchPredefType != JOB_FIELDS:
        raise Failure(Status.BADPARAM)


@command(CORE, 25, {"dcgm_core_msg_update_all_fields_v1": 1}, result="uf.cmdRet")
async def update_all(session: Session, request: Request) -> None:
    """As in DCGM, no field is read before it is due."""
    if request.message.uf.waitForUpdate:
        await session.services.watches.get_first_readings(session.caller)


def _target(asked: Struct, entity_id: int) -> int | str:
    if asked.fieldId not in DCGM_FIELD_IDS and not is_served(asked.fieldId):
        raise Failure(Status.UNKNOWN_FIELD)
    if asked.entityGroupId == EntityGroup.NONE and not is_served(asked.fieldId):
        return ALL_GPUS  # libdcgm names no entity for a global field, also for one that we lack.
    return ALL_GPUS if asked.fieldId in GLOBAL_FIELDS | STATUS_FIELDS else name_of(asked.entityGroupId, entity_id)


async def _fields_by_group(session: Session, asked: Struct) -> list[tuple[int, list[int]]]:
    """A global field is watched on the whole node, since the group may have nothing that could read it."""
    fields = (await session.services.watches.get_field_group(session.caller, asked.fieldGroupId))["fields"]
    group = our_group(asked.groupId)
    of_node = [field for field in fields if field in GLOBAL_FIELDS]
    if group == ALL_GPUS or not of_node:
        return [(group, fields)]
    return [(group, [field for field in fields if field not in GLOBAL_FIELDS]), (ALL_GPUS, of_node)]


async def _watch(session: Session, target: int | str, fields: Iterable[int], asked: Struct) -> None:
    if math.isnan(asked.maxKeepAge):
        raise Failure(Status.BADPARAM)
    interval_s = _interval_s(asked)
    age_s = max(1.0, asked.maxKeepAge, SPARE_SAMPLES * asked.maxKeepSamples * interval_s)
    served = list(filter(is_served, fields))
    new = FieldWatch.of(fields=served, interval_s=interval_s, max_age_s=min(age_s, limits.MAX_AGE_S))
    await session.services.watches.watch_fields(session.caller, target, new)


def _interval_s(asked: Struct, low: float = limits.MIN_INTERVAL_S, high: float = limits.MAX_INTERVAL_S) -> float:
    """Clients ask for a microsecond, or for a year, to mean as often or as seldom as can be."""
    if asked.updateFreq < 0:
        raise Failure(Status.BADPARAM)
    return float(min(max(asked.updateFreq / 1e6, low), high))
