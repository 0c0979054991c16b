"""Running and stopping a diagnostic. The reply to a run comes at its end."""

import asyncio
import ctypes
import time
from dataclasses import dataclass

from dcgmi_py import types
from dcgmi_py.diagnostics.results import exit_code
from dcgmi_py.exits import Exit
from dcgmi_py.version import DCGM_RELEASES
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.diagnostics import by_gpu, by_test
from hostengine.dcgm.diagnostics.request import HEARTBEATS, read_request
from hostengine.dcgm.diagnostics.results import why_incomplete
from hostengine.dcgm.layouts import Struct, version_word
from hostengine.dcgm.members import write_text
from hostengine.dcgm.refusals import remedy
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.services.diagnostics import Stop
from hostengine.services.rights import authorize

SILENCE_S = 600  # As in DCGM. Its client sends a heartbeat every 8 s.
WAIT_S = 1
RESPONSE_VERSIONS = {5: 7, 6: 8, 7: 9, 8: 10, 9: 10, 10: 11, 11: 11, 12: 12}  # By the version of the message.
# With any other outcome the results speak for themselves. A client would take these three for a pass.
STATUS_OF_EXIT = {
    Exit.DIAGNOSTIC_STOPPED: Status.DIAG_STOPPED,
    Exit.TIMEOUT: Status.TIMEOUT,
    Exit.TEST_DID_NOT_RUN: Status.NVVS_NO_AVAILABLE_TEST,
}


@dataclass
class Heartbeat:
    last: float = 0


@command(DcgmModule.DIAG, 1, {f"dcgm_diag_msg_run_v{version}": version for version in RESPONSE_VERSIONS})
async def run_diagnostic(session: Session, request: Request) -> None:
    response = request.message.diagResponse
    version = RESPONSE_VERSIONS[request.version]
    ctypes.memset(ctypes.addressof(response), 0, ctypes.sizeof(response))
    response.version = version_word(f"dcgmDiagResponse_v{version}", version)
    writer = by_test if hasattr(response, "tests") else by_gpu
    if writer is by_gpu:
        by_gpu.mark_unused(response)
    try:
        report = await _start(session, request.message)
    except Refusal as refusal:
        text = str(refusal)
        if refusal.code is Code.UNAUTHORIZED:
            text = f"This client may not start a diagnostic: {remedy(session.caller)}."
        writer.write_system_error(response, text)
        if refusal.code is Code.NOT_SUPPORTED:  # For that code, dcgmi blames the driver and drops the text.
            raise Failure(Status.NVVS_NO_AVAILABLE_TEST) from None
        raise
    report = await _outcome(session, report, needs_heartbeats=bool(request.message.runDiag.flags & HEARTBEATS))
    await asyncio.to_thread(writer.write_report, response, report)
    if hasattr(response, "dcgmVersion"):
        write_text(response, "dcgmVersion", DCGM_RELEASES["4"])
        write_text(response, "driverVersion", report["driver_version"] or "")
    if status := STATUS_OF_EXIT.get(exit_code([report])):
        writer.write_system_error(response, why_incomplete(report))
        raise Failure(status)


@command(DcgmModule.DIAG, 2, {"dcgm_diag_msg_stop_v1": 1})
async def stop_diagnostic(session: Session, request: Request) -> None:
    await session.services.diagnostics.stop_diagnostics(session.caller, Stop())


@command(DcgmModule.DIAG, 3, {"dcgm_core_msg_diag_send_heartbeat_v1": 1})
async def note_heartbeat(session: Session, request: Request) -> None:
    session.state(Heartbeat).last = time.monotonic()


async def _start(session: Session, message: Struct) -> types.Diagnostic:
    authorize(session.caller, "start_diagnostic")  # Before any work on its texts.
    if message.action:
        raise Refusal(Code.NOT_SUPPORTED, "a diagnostic resets no GPU: `dcgmi_py set --reset` does")
    new = await read_request(session, message.runDiag)
    return await session.services.diagnostics.start_diagnostic(session.caller, new)


async def _outcome(session: Session, report: types.Diagnostic, needs_heartbeats: bool) -> types.Diagnostic:
    diagnostics = session.services.diagnostics
    caller = session.caller
    heartbeat = session.state(Heartbeat)
    heartbeat.last = time.monotonic()
    while report["state"] == "running":
        if caller.connection.has_hung_up:
            report = await diagnostics.stop_diagnostic(caller, report["id"], Stop(reason="its client has left"))
        elif needs_heartbeats and time.monotonic() - heartbeat.last > SILENCE_S:
            silence = Stop(reason=f"its client sent no heartbeat for {SILENCE_S} s")
            report = await diagnostics.stop_diagnostic(caller, report["id"], silence)
        else:
            report = await diagnostics.wait_for_diagnostic(caller, report["id"], WAIT_S)
    return report
