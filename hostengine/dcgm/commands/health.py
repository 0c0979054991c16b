"""Health watches and checks."""

from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import our_group, pairs_by_name
from hostengine.dcgm.incidents import (
    SYSTEMS,
    Entry,
    ErrorCode,
    Result,
    System,
    displayable,
    entries_of,
    fitted,
    for_release_3,
    not_checked,
)
from hostengine.dcgm.layouts import Struct, version_word
from hostengine.dcgm.members import write_text
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.rules import all_systems
from hostengine.services.health import MAX_INTERVAL_S, MIN_INTERVAL_S, NewHealthWatch

ALL_SYSTEMS = 0xFFFFFFFF
# Each release of `dcgmi` has these in `-s a`, and differs in the rest.
ALL_OF_DCGMI = System.PCIE | System.NVLINK | System.MEM | System.INFOROM | System.THERMAL | System.POWER


@command(DcgmModule.HEALTH, 1, {"dcgm_health_msg_get_systems_v1": 1})
async def get_health_systems(session: Session, request: Request) -> None:
    watch = await session.services.health.get_health_watch(session.caller, our_group(request.message.groupId))
    bits = {SYSTEMS.get(system, System.DRIVER) for system in watch["systems"]}
    request.message.systems = ALL_SYSTEMS if set(watch["systems"]) == set(all_systems()) else sum(bits)


@command(DcgmModule.HEALTH, 8, {"dcgm_health_msg_set_systems_v2": 2})
async def set_health_systems(session: Session, request: Request) -> None:
    asked = request.message.healthSet
    group = our_group(asked.groupId)
    systems = _systems_in(asked.systems)
    interval_s = min(max(asked.updateInterval / 1e6, MIN_INTERVAL_S), MAX_INTERVAL_S)
    health = session.services.health
    try:
        await health.set_health_watch(session.caller, group, NewHealthWatch.of(systems=systems, interval_s=interval_s))
    except Refusal as refusal:
        if refusal.code not in (Code.UNAUTHORIZED, Code.CONFLICT) or not systems:
            raise
        # Clients set before they check, so it is enough that the watch which they may not change has it all.
        watched = (await health.get_health_watch(session.caller, group))["systems"]
        if not set(all_systems() if systems == ["all"] else systems) <= set(watched):
            raise


@command(DcgmModule.HEALTH, 7, {"dcgm_health_msg_check_v4@3.3": 4})
async def check_health_for_release_3(session: Session, request: Request) -> None:
    response = request.message.response
    response.version = version_word("dcgmHealthResponse_v4@3.3", 4)
    _fill(response, [for_release_3(entry) for entry in await _check(session, request)])


@command(DcgmModule.HEALTH, 9, {"dcgm_health_msg_check_v5": 5})
async def check_health(session: Session, request: Request) -> None:
    response = request.message.response
    response.version = version_word("dcgmHealthResponse_v5", 5)
    _fill(response, await _check(session, request))


def _systems_in(mask: int) -> list[str]:
    if mask & ALL_OF_DCGMI == ALL_OF_DCGMI:
        return ["all"]
    if mask & (System.NVSWITCH_FATAL | System.NVSWITCH_NONFATAL | System.IMEX):
        mask |= System.NVLINK
    systems = [system for system, bit in SYSTEMS.items() if mask & bit]
    if mask and not systems:  # DCGM has no check for PMU, MCU and SM either, but lets them pass.
        raise Failure(Status.NOT_SUPPORTED)
    return systems


async def _check(session: Session, request: Request) -> list[Entry]:
    response = request.message.response
    response.overallHealth = Result.FAIL  # For a client that does not look at the return code.
    response.incidentCount = 0
    group_id = our_group(request.message.groupId)
    try:
        health = await session.services.health.get_health(session.caller, group_id)
    except Refusal as refusal:
        if refusal.code is not Code.NOT_CONFIGURED:
            raise
        # DCGM's code for this is also that for an unknown group, and `dcgmi` would say so.
        return [not_checked("the group has no health watch", code=ErrorCode.CANNOT_SET_WATCHES)]
    group = await session.services.groups.get_group(session.caller, group_id)
    pending = [not_checked(f"{member} is not attached") for member in group["pending"]]
    return entries_of(health, await pairs_by_name(session)) + pending


def _fill(response: Struct, entries: list[Entry]) -> None:
    kept = fitted(entries, len(response.incidents))
    response.overallHealth = max((entry.result for entry in kept), default=Result.PASS)
    response.incidentCount = len(kept)
    for incident, entry in zip(response.incidents, kept, strict=False):
        incident.entityInfo = entry.entity
        incident.system = entry.system
        incident.health = entry.result
        incident.error.code = entry.code
        write_text(incident.error, "msg", displayable(entry.message))
