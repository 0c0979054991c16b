"""Runs scontrol, sinfo and squeue, and reads their answers."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from typing import NamedTuple

from hostengine.schedulers.scheduler import SchedulerError

DEADLINE_S = 30  # Slurm's commands give up by themselves after MessageTimeout, which is 10 s by default.
MAX_QUOTED = 200
# These would filter an answer, change its form, or ask another cluster.
IGNORED_VARIABLES = ("SCONTROL_", "SINFO_", "SQUEUE_", "SLURM_CLUSTERS")

END_OF_ROW = "\x1e"  # A reason may have several lines.
NODE_FORMAT = f"NodeList:|,StateComplete:|,Gres:|,TimeStamp:|,Reason:{END_OF_ROW}"
NODE_ROW = re.compile(r"([^\s|]+)\|([a-z_+]+)\|([^|]*)\|(\d+|Unknown|None)\|(.*)", re.DOTALL)
JOB_HEADER = "JOBID|STATE"
JOB_ROW = re.compile(r"(\d+(?:[_+]\d+)?)\|([A-Z_]+)")


class Refused(SchedulerError):
    """The command ended with an error."""


class Node(NamedTuple):
    name: str
    states: frozenset[str]  # The base state and its flags, such as idle and drain.
    has_gpus: bool
    reason: str
    reason_time: int  # By the controller's clock, or 0.


class Job(NamedTuple):
    id: str  # With its place in an array (7_2), or in a heterogeneous job (7+1).
    state: str


async def read_nodes(*filters: str) -> dict[str, Node]:
    """By name, since sinfo lists a node once for each of its partitions."""
    output = await run("sinfo", "--local", "--all", "--Node", "--noheader", f"--Format={NODE_FORMAT}", *filters)
    *rows, rest = output.split(f"{END_OF_ROW}\n")
    if rest:
        raise _unreadable("sinfo", rest)
    return {node.name: node for node in map(_parse_node, rows)}


def _parse_node(row: str) -> Node:
    match = NODE_ROW.fullmatch(row)
    if not match:
        raise _unreadable("sinfo", row)
    name, states, gres, time, reason = match.groups()
    return Node(
        name,
        frozenset(states.split("+")),
        has_gpus=any(resource.partition(":")[0] == "gpu" for resource in gres.split(",")),
        reason="" if reason == "none" else reason,
        reason_time=int(time) if time.isdigit() else 0,
    )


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
    environment = {name: value for name, value in os.environ.items() if not name.startswith(IGNORED_VARIABLES)}
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            start_new_session=True,
        )
    except OSError as error:
        raise SchedulerError(f"{program} cannot be run: {error.strerror}") from error
    try:
        async with asyncio.timeout(DEADLINE_S):
            output, errors = await process.communicate()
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


def _kill(process: asyncio.subprocess.Process) -> None:
    """With its group, since many sites wrap these commands in scripts."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
