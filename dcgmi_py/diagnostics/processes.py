"""The programs that a diagnostic starts: none outlives the command, however that ends."""

import ctypes
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from dcgmi_py import Client, Unreachable
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import read_token

PYTHON = (sys.executable, "-P", "-m")
PR_SET_PDEATHSIG = 1
TAIL_BYTES = 4000
END_S = 15
START_S = 150  # The engine gives a slow driver less than this.


@contextmanager
def running(
    command: Sequence[str], output: IO[bytes], errors: IO[bytes], **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    prctl = ctypes.CDLL(None).prctl
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=os.environ | variables,
            start_new_session=True,  # Ctrl-C then reaches only this command, which stops the program cleanly.
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    except OSError as error:
        raise Failure(Exit.SPAWN_FAILED, f"cannot start {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(END_S)
        process.kill()


def last_lines(file: IO[bytes], count: int = 12, without: str | None = None) -> str:
    size = os.fstat(file.fileno()).st_size
    tail = os.pread(file.fileno(), TAIL_BYTES, max(0, size - TAIL_BYTES))
    text = tail.decode(errors="replace")
    lines = [line for line in text.strip().splitlines() if not (without and without in line)]
    return "\n".join(lines[-count:])


@contextmanager
def temporary_engine() -> Iterator[Client]:
    """Starts a temporary engine on loopback, with its own state folder and free ports."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(tempfile.TemporaryFile())
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            api, metrics = (f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second))
        try:
            flags = shlex.split(os.environ.get("DCGMI_ENGINE_FLAGS", ""))
        except ValueError as error:
            raise Failure(Exit.BAD_USAGE, f"cannot read $DCGMI_ENGINE_FLAGS: {error}") from None
        flags += ["--state-dir", folder, "--listen", api, "--metrics-listen", metrics]
        engine = stack.enter_context(running([*PYTHON, "hostengine", *flags], log, log))
        deadline = time.monotonic() + START_S
        while engine.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError, Unreachable):  # The token is there only once the engine has its ports.
                client = Client(api, token=read_token(os.path.join(folder, "token")))
                if client.driver().get("cause") != "starting":
                    break
            time.sleep(0.1)
        else:
            raise Failure(Exit.SPAWN_FAILED, f"no engine is running, and none could be started: {last_lines(log, 3)}")
        yield client
