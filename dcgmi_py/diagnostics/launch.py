"""Starts one MPI rank on each node, and reads the progress and the results from the first rank's output."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
import zlib
from collections.abc import Sequence
from typing import IO, Any, TypedDict

from dcgmi_py.arguments import require
from dcgmi_py.bounded import size_text
from dcgmi_py.diagnostics.processes import PYTHON, last_lines, running
from dcgmi_py.diagnostics.rank import HEARTBEAT, MARK
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import API_PORT
from dcgmi_py.output import progress
from dcgmi_py.signals import catching_signals

MAX_HOSTS = 1024  # The longest list that an engine takes.
LAUNCH_S = 120
LEAST_SILENCE_S = 10
UNREAD_BYTES = 64 * 2**20
SLACK_S = 420  # Beyond time_to_run. The engines' own deadlines come first.

_ENTRY = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)(?::([0-9]{1,5}))?(?:=([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*))?")


class HostEntry(TypedDict):
    name: str
    host: str
    port: int
    gpus: list[str] | None


def parse_hosts(text: str) -> list[HostEntry]:
    hosts: list[HostEntry] = []
    for entry in filter(None, (entry.strip() for entry in text.split(";"))):
        match = _ENTRY.fullmatch(entry)
        if not match:
            raise Failure(Exit.BAD_USAGE, f"{entry!r} is not HOST[:PORT][=0,1,4-7]. A ; goes between hosts")
        host = match[1]
        port = int(match[2] or API_PORT)
        is_repeated = any(other["host"].lower() == host.lower() and other["port"] == port for other in hosts)
        require(not is_repeated, f"{entry} is listed twice")
        gpus = _gpu_names(match[3]) if match[3] else None
        hosts.append(HostEntry(name=entry.partition("=")[0], host=host, port=port, gpus=gpus))
    require(0 < len(hosts) <= MAX_HOSTS, f"--hostList must have 1 to {MAX_HOSTS} hosts")
    return hosts


def _gpu_names(text: str) -> list[str]:
    """The API takes a range in braces, as in {4-7}."""
    return [f"{{{part}}}" if "-" in part else part for part in text.split(",")]


def command_line(
    launcher: str, flags: Sequence[str], hosts: Sequence[HostEntry], order: dict[str, object]
) -> list[str]:
    """Both launchers put the ranks on the hosts in the order of the list. srun reads that from $SLURM_HOSTFILE."""
    rank = [*PYTHON, "dcgmi_py.diagnostics.rank"]
    # Only the first rank gets the order, and broadcasts it: mpirun hangs on a very long command line.
    first = [*rank, zlib.compress(json.dumps(order).encode()).hex()]
    if launcher == "srun":
        return ["srun", f"--ntasks={len(hosts)}", "--distribution=arbitrary", "--kill-on-bad-exit", *flags, *first]
    program = os.environ.get("DCGM_MNDIAG_MPIRUN_PATH", "mpirun")
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    words = [program, "--oversubscribe", "--bind-to", "none", *as_root, *flags]
    words += ["-np", "1", "--host", hosts[0]["host"], *first]
    for host in hosts[1:]:
        words += [":", "-np", "1", "--host", host["host"], *rank]
    return words


def _read_from(file: IO[bytes], offset: int) -> bytes:
    unread = os.fstat(file.fileno()).st_size - offset
    if unread > UNREAD_BYTES:
        raise Failure(Exit.SPAWN_FAILED, f"the launcher's output is over the limit of {size_text(UNREAD_BYTES)}")
    return os.pread(file.fileno(), unread, offset)


class Heartbeats:
    """When each rank was last heard."""

    def __init__(self, errors: IO[bytes]) -> None:
        self._errors = errors
        self._offset = 0
        self._heard: dict[int, float] = {}

    def silent(self, nodes: int, seconds: float, now: float) -> list[int]:
        """Silence counts only while others are heard, so a stalled launcher puts the blame on no node."""
        text = _read_from(self._errors, self._offset).rpartition(b"\n")[0]
        self._offset += len(text)
        for node in re.findall(rf"{HEARTBEAT}(\d+)", text.decode(errors="replace")):
            self._heard = self._heard or dict.fromkeys(range(nodes), now)
            self._heard[int(node)] = now
        latest = max(self._heard.values(), default=now)
        return [node for node in range(nodes) if latest - self._heard.get(node, latest) > seconds]


def launch(command: Sequence[str], hosts: Sequence[HostEntry], lease_s: float) -> dict[str, Any]:
    """Returns `reports` and `troubles`, each with an entry or None for every node."""
    with (
        tempfile.NamedTemporaryFile("w") as host_file,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
        catching_signals() as signals,
    ):
        print(*(host["host"] for host in hosts), sep="\n", file=host_file, flush=True)
        state: dict[str, Any] = {"phase": "the ranks are starting"}
        start = time.monotonic()
        offset = 0
        allowed_s = float(LAUNCH_S)
        heartbeats = Heartbeats(errors)
        silence_s = max(lease_s, LEAST_SILENCE_S)
        with running(command, output, errors, SLURM_HOSTFILE=host_file.name) as launcher:
            while "reports" not in state:
                has_ended = launcher.poll() is not None
                elapsed = time.monotonic() - start
                whole_lines = _read_from(output, offset).rpartition(b"\n")[0]
                offset += len(whole_lines)
                for news in re.findall(f"^{re.escape(MARK)}(.*)", whole_lines.decode(errors="replace"), re.M):
                    state |= json.loads(news)
                if settings := state.get("settings"):
                    allowed_s = max(settings["deadline"], settings["time_to_run"]) + LAUNCH_S + SLACK_S
                progress(f"{state['phase']}: {elapsed:.0f} s")
                if "reports" not in state and (signals or has_ended or elapsed > allowed_s):
                    progress("")
                    if signals:
                        raise Failure(Exit.DIAGNOSTIC_KILLED, "the diagnostic was stopped by a signal")
                    how = f"ended with {launcher.returncode}" if has_ended else f"took over {allowed_s:g} s"
                    words = last_lines(errors, 30, without=HEARTBEAT) or last_lines(output)
                    raise Failure(Exit.SPAWN_FAILED if has_ended else Exit.TIMEOUT, f"{command[0]} {how}:\n{words}")
                if "reports" not in state and (silent := heartbeats.silent(len(hosts), silence_s, elapsed)):
                    progress("")
                    names = ", ".join(hosts[node]["name"] for node in silent)
                    message = f"{names} hung or lost its network: silent for {silence_s:g} s, while the others answer"
                    raise Failure(Exit.NODE_NOT_AVAILABLE, message)
                time.sleep(0.2)
            progress("")
    return state
