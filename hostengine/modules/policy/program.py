"""Runs one of the administrator's programs. A request only ever names one: it gives no path and no argument."""

import asyncio
import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostengine.core.errors import quoted
from hostengine.modules.policy.failure import ActionFailed
from hostengine.programs import files, runner
from hostengine.programs.starting import finish_start

log = logging.getLogger(__name__)

DEADLINE_S = 30
LOGGED_BYTES = 1000

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def is_file_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def find(folder: Path, name: str) -> Path:
    """The program, if it can run and nobody but the administrator can have changed it."""
    if not is_file_name(name):
        raise ActionFailed(f"{quoted(name)} is not the name of a file in {folder}: give no path and no arguments")
    try:
        return files.find(folder, name)
    except files.UnusableProgram as error:
        raise ActionFailed(str(error)) from None


async def run(folder: Path, name: str, event: Mapping[str, Any]) -> str:
    """One try."""
    environment = _environment(event)
    path = await asyncio.to_thread(find, folder, name)
    command = [sys.executable, "-P", "-S", runner.__file__, str(os.getpid()), str(DEADLINE_S), str(path), *environment]
    loop = asyncio.get_running_loop()
    start = loop.subprocess_exec(RunnerOutput, *command, cwd="/", start_new_session=True)
    try:
        transport, received = await finish_start(start)
    except OSError as error:
        raise ActionFailed(f"it cannot start: {error.strerror}") from None
    try:
        stdin: Any = transport.get_pipe_transport(0)
        with suppress(RuntimeError):  # It has ended already.
            stdin.write(f"{json.dumps(event)}\n".encode())
            stdin.close()
        await received.is_complete.wait()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            transport.terminate()
        await received.is_complete.wait()
        raise
    output = received.output.decode(errors="replace")
    if not received.result:
        raise ActionFailed("it was cut off", output=output)
    result, number = received.result.decode().split()
    outcome = _describe(result, int(number))
    if result != runner.EXITED or int(number) != 0:
        raise ActionFailed(outcome, output=output)
    if output:
        log.info("the program %s wrote %r", name, output)
    return outcome


class RunnerOutput(asyncio.SubprocessProtocol):
    """The runner's result, and the end of the program's output, however much it writes."""

    def __init__(self) -> None:
        self.result = b""
        self.output = b""
        self.is_complete = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self.result += data
        else:
            self.output = (self.output + data)[-LOGGED_BYTES:]

    def pipe_connection_lost(self, fd: int, error: Exception | None) -> None:
        if fd == 1:
            self.is_complete.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport.close()  # No sooner, as that would kill the runner, and leave the program's children free.
        self.is_complete.set()


def _environment(event: Mapping[str, Any]) -> list[str]:
    data = event["data"]
    variables = {
        "SEQ": event["seq"],
        "GPU": event["gpu"],
        "UUID": event["uuid"],
        "MESSAGE": event["message"],
        "GROUP": data["group"],
        "CONDITION": data["condition"],
        "VALUE": data["value"],
        "INJECTED": int(data["injected"]),
    }
    if "repair" in data:
        variables |= {"REPAIR": data["repair"], "RULE": data["rule"], "VALUE": ""}
    elif "rule" in data:  # It is an incident.
        variables |= {key.upper(): data[key] for key in ("rule", "system", "severity", "remedy")}
        variables["VALUE"] = ""
    if "entity" in data:  # It is no GPU.
        variables |= {"ENTITY": data["entity"], "GPU": "", "UUID": ""}
    return [f"PATH={files.PATH}", *(f"HOSTENGINE_{name}={value}" for name, value in variables.items())]


def _describe(result: str, number: int) -> str:
    match result:
        case runner.EXITED:
            return f"exit code {number}"
        case runner.SIGNALLED:
            return f"signal {number}"
        case runner.TIMED_OUT:
            return f"it was killed after {number} s"
        case _:
            return f"it cannot start: {os.strerror(number)}"
