"""Runs scontrol, sinfo and squeue, and reads their answers."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from typing import NamedTuple

from dcgmi_py.bounded import CHUNK_BYTES
from dcgmi_py.captured import OUTPUT_BYTES, TOO_MUCH
from dcgmi_py.slurm.nodes import SINFO, Node, environment, parse_nodes
from hostengine.schedulers.scheduler import SchedulerError

DEADLINE_S = 30  # Slurm's commands give up by themselves after MessageTimeout, which is 10 s by default.
MAX_QUOTED = 200

JOB_HEADER = "JOBID|STATE"
JOB_ROW = re.compile(r"(\d+(?:[_+]\d+)?)\|([A-Z_]+)")


class Refused(SchedulerError):
    """The command ended with an error."""


class Job(NamedTuple):
    id: str  # With its place in an array (7_2), or in a heterogeneous job (7+1).
    state: str


async def read_nodes(*filters: str) -> dict[str, Node]:
    output = await run(*SINFO, *filters)
    try:
        return parse_nodes(output)
    except ValueError as error:
        raise _unreadable("sinfo", str(error)) from None


async def read_jobs(node_name: str) -> list[Job]:
    """Those that are configuring, running, suspended or completing. The header tells no jobs from no answer."""
    output = await run("squeue", "--local", "--all", f"--nodelist={node_name}", "--format=%i|%T")
    header, _, rows = output.partition("\n")
    if header != JOB_HEADER:
        raise _unreadable("squeue", output)
    return [_parse_job(row) for row in rows.splitlines()]


def _parse_job(row: str) -> Job:
    match = JOB_ROW.fullmatch(row)
    if not match:
        raise _unreadable("squeue", row)
    return Job(*match.groups())


def _unreadable(program: str, text: str) -> SchedulerError:
    return SchedulerError(f"the answer of {program} cannot be read: {text[:MAX_QUOTED]!r}")


async def run(program: str, *arguments: str) -> str:
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=environment(),
            start_new_session=True,
        )
    except OSError as error:
        raise SchedulerError(f"{program} cannot be run: {error.strerror}") from error
    try:
        async with asyncio.timeout(DEADLINE_S):
            output, errors = await asyncio.gather(_read(process.stdout, process), _read(process.stderr, process))
            if max(len(output), len(errors)) > OUTPUT_BYTES:
                raise SchedulerError(f"{program} failed: {TOO_MUCH}")
            await process.wait()
    except TimeoutError:
        _kill(process)
        raise SchedulerError(f"{program} did not answer within {DEADLINE_S} s") from None
    except asyncio.CancelledError:
        _kill(process)
        raise
    if process.returncode:
        message = " ".join((errors or output).decode(errors="replace").split())[-MAX_QUOTED:]
        raise Refused(f"{program} failed: {message or f'exit code {process.returncode}'}")
    return output.decode(errors="replace")


async def _read(pipe: asyncio.StreamReader | None, process: asyncio.subprocess.Process) -> bytes:
    """To its end, which comes soon after the limit, since the program is killed there."""
    assert pipe
    try:
        start = await pipe.readexactly(OUTPUT_BYTES + 1)
    except asyncio.IncompleteReadError as ended:
        return ended.partial
    _kill(process)
    while await pipe.read(CHUNK_BYTES):
        pass
    return start


def _kill(process: asyncio.subprocess.Process) -> None:
    """With its group, since many sites wrap these commands in scripts."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
