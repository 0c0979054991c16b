"""Runs one of the administrator's programs. A request only ever names one: it gives no path and no argument."""

import asyncio
import json
import logging
import os
import re
import signal
import stat
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostengine.core.errors import quoted
from hostengine.modules.policy.failure import ActionFailed

log = logging.getLogger(__name__)

DEADLINE_S = 30
LOGGED_BYTES = 1000
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def find(folder: Path, name: str) -> Path:
    """The program, if it can run and nobody but the administrator can have changed it."""
    if not _NAME.fullmatch(name):
        raise ActionFailed(f"{quoted(name)} is not the name of a file in {folder}: give no path and no arguments")
    try:
        path = (folder / name).resolve(strict=True)
        for part in {path, *path.parents, folder.resolve(), *folder.resolve().parents, *folder.parents}:
            _require_guarded(part, may_be_shared=part not in (path, path.parent, folder.resolve()))
        if not path.is_file() or not os.access(path, os.X_OK):
            raise ActionFailed(f"{folder / name} is not an executable file")
        with path.open("rb") as file:
            start = file.readline(256)
    except (OSError, RuntimeError) as error:
        raise ActionFailed(f"cannot use {folder / name}: {getattr(error, 'strerror', error)}") from None
    interpreter = re.match(rb"#![ \t]*([^ \t\n\0]+)", start)
    if interpreter and start.endswith(b"\r\n"):
        raise ActionFailed(f"{folder / name} has Windows line ends")
    if not (start.startswith(b"\x7fELF") or (interpreter and os.access(interpreter[1], os.X_OK))):
        raise ActionFailed(f"{folder / name} must be a binary, or start with #! and an interpreter that exists")
    return path


async def run(folder: Path, name: str, event: Mapping[str, Any]) -> str:
    facts = {"GPU": event["gpu"], "UUID": event["uuid"], "MESSAGE": event["message"]}
    facts |= {key.upper(): event["data"][key] for key in ("group", "condition", "value")}
    facts["INJECTED"] = int(event["data"]["injected"])
    environment = {"PATH": PATH} | {f"HOSTENGINE_{key}": str(value) for key, value in facts.items()}
    path, output = await asyncio.to_thread(find, folder, name), Tail()
    try:
        transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: output, path, stderr=subprocess.STDOUT, env=environment, cwd="/", start_new_session=True
        )
    except OSError as error:
        raise ActionFailed(f"it cannot start: {error.strerror}") from None
    try:
        stdin: Any = transport.get_pipe_transport(0)
        with suppress(RuntimeError):  # It has ended already.
            stdin.write(f"{json.dumps(event)}\n".encode())
            stdin.close()
        await asyncio.wait_for(output.exited.wait(), DEADLINE_S)
    except TimeoutError:
        raise ActionFailed(f"it was killed after {DEADLINE_S} s") from None
    finally:
        if not output.exited.is_set():
            with suppress(OSError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        transport.close()
        if output.data:
            log.info("the program %s wrote %r", name, output.data.decode(errors="replace"))
    if code := transport.get_returncode():
        raise ActionFailed(f"signal {-code}" if code < 0 else f"exit code {code}")
    return "exit code 0"


class Tail(asyncio.SubprocessProtocol):
    """The end of a program's output, however much it writes."""

    def __init__(self) -> None:
        self.data = b""
        self.exited = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.data = (self.data + data)[-LOGGED_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()


def _require_guarded(path: Path, may_be_shared: bool) -> None:
    status = path.stat()
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not (may_be_shared and status.st_mode & stat.S_ISVTX)
    if is_open or status.st_uid not in (0, os.geteuid()):
        raise ActionFailed(f"{path} must belong to root or the engine's user, and be writable by its owner alone")
