"""Rolls `dcgmi_py maintenance` through the nodes: a canary, and then batches, until one fails."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from dcgmi_py import Client
from dcgmi_py.arguments import require
from dcgmi_py.exits import Exit
from dcgmi_py.fleet.asking import Fleet
from dcgmi_py.fleet.hosts import Host, fold
from dcgmi_py.fleet.rows import Row, printable, row_of, show_errors, show_folded
from dcgmi_py.locations import API_PORT, is_loopback, split_address
from dcgmi_py.remote import GOES_ON, Remote, is_remote, remote_program
from dcgmi_py.signals import catching_signals

# Slurm would pass these on: the token in the clear, and a host that is not the job's node.
SRUN = ("env", "-u", "DCGMI_TOKEN", "-u", "DCGMI_HOST", "srun")
# Inside the job, so that no other job can start on the node between the failure and the drain.
DRAIN_ON_FAILURE = (
    '"$@" && exit; code=$?; '
    'scontrol update nodename="$SLURMD_NODENAME" state=drain reason="fleet maintenance exited with $code"; exit $code'
)
POLL_S = 0.2
LINE_CHARACTERS = 65_536  # A longer line is shown in pieces.


def batches(fleet: Fleet, canary: str | None, size: int) -> list[list[Host]]:
    names = [host.name for host in fleet.hosts]
    require(canary is None or canary in names, f"the canary {canary} is not among the hosts")
    require(size, "--batch must be 1 or more")
    others = list(fleet.hosts)
    first = others.pop(names.index(canary) if canary else 0)
    return [[first], *(others[start : start + size] for start in range(0, len(others), size))]


def command_for(host: Host, arguments: argparse.Namespace) -> list[str]:
    flags = ["--drain", f"--drain-wait={arguments.drain_wait}"] if arguments.drain else []
    flags += ["--services"] if arguments.services else []
    words = [*flags, "--", *arguments.command]
    address = host.address or ""
    if arguments.srun:
        job = ["--exclusive", "--nodes=1", "--ntasks=1", f"--nodelist={_machine_of(host.name)}"]
        job += [f"--partition={arguments.partition}"] if arguments.partition else []
        job += [f"--immediate={arguments.drain_wait}"]
        return [*SRUN, *job, "sh", "-c", DRAIN_ON_FAILURE, "sh", *remote_program(), "maintenance", *words]
    if is_remote(address):
        return Remote(address).command("maintenance", words)
    if address.startswith("unix://") or is_loopback(_machine_of(address)):
        files = {name: getattr(arguments, f"{name}_file") for name in ("token", "ca", "cert", "key")}
        credentials = [f"--{name}-file={path}" for name, path in files.items() if path]
        return [sys.executable, "-P", "-m", "dcgmi_py", "maintenance", f"--host={address}", *credentials, *words]
    machine = _machine_of(address)
    return Remote(f"ssh://[{machine}]" if ":" in machine else f"ssh://{machine}").command("maintenance", words)


def _machine_of(address: str) -> str:
    return split_address(address.rpartition("://")[2].rpartition("@")[2].partition("/")[0], API_PORT)[0]


def roll(fleet: Fleet, plan: list[list[Host]], arguments: argparse.Namespace) -> list[Row]:
    """A signal lets the batch under way finish, since a driver that is half installed is the worst outcome."""
    rows = {row["host"]: row | {"maintenance": "not_started"} for row in fleet.ask(_health)}
    if any(row["error"] for row in rows.values()):
        _say("Nothing is started, since not every host answers. --exclude leaves some out.")
        return list(rows.values())
    with catching_signals() as signals, ThreadPoolExecutor(arguments.batch) as pool:
        for batch in plan:
            if signals:
                rows[batch[0].name]["exit_code"] = 128 + signals[0]
                break
            _say(f"Starting on {fold(host.name for host in batch)}{', the canary' if batch is plan[0] else ''}.")
            runs = [pool.submit(_run, host, command_for(host, arguments)) for host in batch]
            while wait(runs, POLL_S).not_done:
                if signals:
                    _say(f"No further node is started. {GOES_ON}")
                    break
            codes = [run.result() for run in runs]
            for host, code, after in zip(batch, codes, fleet.ask(_health, batch), strict=True):
                rows[host.name] = _judged(host, code, after)
            if any(rows[host.name]["error"] for host in batch):
                break
    return list(rows.values())


def _health(client: Client) -> Row:
    return {"overall": client.node_health()["overall"]}


def _run(host: Host, words: list[str]) -> int:
    try:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        _say(f"{host.name}: cannot run {words[0]}: {error.strerror}")
        return Exit.SPAWN_FAILED
    with process:
        while process.stdout and (line := process.stdout.readline(LINE_CHARACTERS)):
            _say(f"{host.name}: {line.rstrip()}")
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _judged(host: Host, code: int, after: Row) -> Row:
    if code:
        after = after | {"error": f"the maintenance exited with {code}", "exit_code": code}
    elif after["overall"] == "failure":
        error = "its health is a failure after the maintenance"
        after = row_of(host, overall="failure", error=error, exit_code=Exit.DIAGNOSTIC_FAILED)
    return after | {"maintenance": "failed" if after["error"] else "done"}


def _say(text: str) -> None:
    with suppress(OSError):  # A closed terminal must not cut a command off.
        sys.stderr.write(f"{printable(text.expandtabs())}\n")


def report(rows: list[Row]) -> None:
    show_folded([row for row in rows if not row["error"]], lambda row: [row["maintenance"].replace("_", " ")])
    show_errors(rows)
