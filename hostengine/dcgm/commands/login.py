"""What a client sends first."""

import platform

from dcgmi_py.version import DCGM_RELEASES, __version__
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.session import Session


@command(DcgmModule.CORE, 10, {"dcgm_core_msg_hostengine_version_v1": 1})
async def engine_version(session: Session, request: Request) -> None:
    build = f"version:{DCGM_RELEASES['4']};arch:{platform.machine()};buildtype:hostengine {__version__}"
    request.message.version.rawBuildInfoString = build.encode()


@command(DcgmModule.CORE, 36, {"dcgm_core_msg_client_login_v1": 1}, result="info.cmdRet")
async def log_in(session: Session, request: Request) -> None:
    """Anyone may ask to persist, as `dcgmi` does even to read. What is then made is kept only if its caller may."""
    session.caller.connection.persists = bool(request.message.info.persistAfterDisconnect)
