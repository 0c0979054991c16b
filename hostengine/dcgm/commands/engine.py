"""The engine itself, and its hold on the driver."""

from hostengine.dcgm.declaration import DcgmModule, Request, command, served_modules
from hostengine.dcgm.members import require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status

LEASE_WAIT_S = 30  # For a multi-node diagnostic. libdcgm gives up on a reply after 60 s.
NOT_LOADED = 0
LOADED = 3
PAUSED = 5
SEVERITIES = range(7)
DEBUG = 5
LOGGERS = range(2)  # The file and syslog. The engine has one log for both.


@command(DcgmModule.CORE, 75, {"dcgm_core_msg_attach_driver_v1": 1})
async def attach_driver(session: Session, request: Request) -> None:
    await session.services.node.attach_driver(session.caller, LEASE_WAIT_S)


@command(DcgmModule.CORE, 76, {"dcgm_core_msg_detach_driver_v1": 1})
async def detach_driver(session: Session, request: Request) -> None:
    await session.services.node.detach_driver(session.caller, LEASE_WAIT_S)


@command(DcgmModule.CORE, 47, {"dcgm_core_msg_module_status_v1": 1}, result="info.cmdRet")
async def module_statuses(session: Session, request: Request) -> None:
    reply = request.message.info.st
    require_version(reply, 1)
    statuses = dict.fromkeys(served_modules(), LOADED)
    if (await session.services.profiling.get_profiling(session.caller))["paused"]:
        statuses[DcgmModule.PROFILING] = PAUSED
    reply.numStatuses = len(DcgmModule)
    for module in DcgmModule:
        reply.statuses[module].id = module
        reply.statuses[module].status = statuses.get(module, NOT_LOADED)


@command(DcgmModule.CORE, 48, {"dcgm_core_msg_hostengine_health_v1": 1}, result="info.cmdRet")
async def engine_health(session: Session, request: Request) -> None:
    node = await session.services.node.get_node(session.caller)
    request.message.info.overallHealth = 1 if node["storage_error"] else 0


@command(DcgmModule.CORE, 58, {"dcgm_core_msg_pause_resume_v1": 1})
async def pause_or_resume(session: Session, request: Request) -> None:
    """Only profiling can get in another tool's way, and to stop the rest would leave the node unwatched."""
    if request.message.pause:
        await session.services.profiling.pause_profiling(session.caller)
    else:
        await session.services.profiling.resume_profiling(session.caller)


@command(DcgmModule.CORE, 2, {"dcgm_core_msg_set_severity_v1@3.3": 1, "dcgm_core_msg_set_severity_v2": 2})
async def set_logging_severity(session: Session, request: Request) -> None:
    wanted = request.message.logging
    if wanted.targetLogger not in LOGGERS or wanted.targetSeverity not in SEVERITIES:
        raise Failure(Status.BADPARAM)
    await session.services.process.set_debug_log(session.caller, wanted.targetSeverity >= DEBUG)


@command(DcgmModule.INTROSPECT, 4, {"dcgm_introspect_msg_he_mem_usage_v1": 1})
async def engine_memory(session: Session, request: Request) -> None:
    reply = request.message.memoryInfo
    require_version(reply, 1)
    reply.bytesUsed = await session.services.process.get_engine_memory(session.caller)


@command(DcgmModule.INTROSPECT, 5, {"dcgm_introspect_msg_he_cpu_util_v1": 1})
async def engine_cpu(session: Session, request: Request) -> None:
    reply = request.message.cpuUtil
    require_version(reply, 1)
    use = await session.services.process.get_engine_cpu(session.caller)
    reply.user = use.user
    reply.kernel = use.kernel
    reply.total = use.user + use.kernel
