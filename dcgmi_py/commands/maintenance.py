"""Detach the driver, run a command, and attach again."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from dcgmi_py import Client, ClientError, Refused, types
from dcgmi_py.arguments import add_command, add_wait, command_of
from dcgmi_py.errors import NotRunning
from dcgmi_py.exits import Exit, exit_for, not_started
from dcgmi_py.forgotten import restoring
from dcgmi_py.holding import origin
from dcgmi_py.output import note_leases
from dcgmi_py.signals import catching_signals

EXAMPLE = "dcgmi_py maintenance --services -- ./upgrade-driver.sh"
SERVICES = ("nvidia-fabricmanager", "nvidia-persistenced")  # In the order that they stop.
SERVICE_S = 180
RESTART_S = 30  # The command may have restarted the engine.
FABRIC_S = 120
FABRIC = "DCGM_FI_DEV_FABRIC_MANAGER_STATUS"
FABRIC_STATES = {1: "has not started", 2: "is still under way"}
PR_SET_CHILD_SUBREAPER = 36
ORPHANS_S = 300


def configure(parser: argparse.ArgumentParser) -> None:
    help = "also stop nvidia-persistenced and Fabric Manager, start them again, and check the fabric"
    parser.add_argument("--services", action="store_true", help=help)
    add_wait(parser)
    add_command(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    command, before = command_of(arguments), client.driver()["version"]
    gpus = [gpu for gpu in client.gpus() if gpu["state"] != "detached" or gpu["reason"] == "requested"]
    targets, stopped = client.config_targets(), list[str]()
    note_leases(client, arguments.wait)
    with catching_signals() as signals:
        try:
            with catching_signals(interrupts=True):  # It may wait long for a lease.
                client.detach_driver(wait_s=arguments.wait)
        except (ClientError, KeyboardInterrupt) as error:
            # The latch may hold even so, and the node must not be left unwatched for a command that never ran.
            if getattr(error, "code", "detach_failed") == "detach_failed":
                with suppress(ClientError):
                    client.attach_driver(wait_s=0)
            raise
        try:
            _say("The driver is detached.")
            code = _stop_services(stopped) if arguments.services else 0
            _name_holders(client)
            code = code or _execute(command, signals)
        finally:
            troubles = [_systemctl("start", service) for service in reversed(stopped)]
            troubles.append(_come_back(client, before, gpus))
            for advice in restoring(targets, arguments.host):
                _say(advice)
        if arguments.services and not troubles[-1]:
            troubles.append(_check_fabric(client, signals))
    sys.exit(code or next(filter(None, troubles), 0))


def _say(text: str) -> None:
    """Beside the command's own output, and not in it. A terminal that has gone must not keep the driver detached."""
    with suppress(OSError):
        print(f"maintenance: {text}", file=sys.stderr, flush=True)


def _execute(command: list[str], signals: list[int]) -> int:
    if signals:
        return 128 + signals[0]
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        _say(str(failure := not_started(command[0], error)))
        return failure.exit
    passed_on = 0
    while process.poll() is None:
        for number in signals[passed_on:]:
            passed_on += 1
            if number not in (signal.SIGINT, signal.SIGQUIT) or not sys.stdin.isatty():  # A terminal signals both.
                process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
    code = process.returncode if process.returncode >= 0 else 128 - process.returncode
    _say(f"The command exited with {code}.")
    if signals:
        _await_orphans(signals)
    return code


def _await_orphans(signals: list[int]) -> None:
    """A signal may end a script and leave its installer running, which an attach would get in the way of."""
    deadline, count, has_said = time.monotonic() + ORPHANS_S, len(signals), False
    with suppress(ChildProcessError):
        while time.monotonic() < deadline and len(signals) == count:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if not has_said:
                    _say(f"Waiting up to {ORPHANS_S} s for what it started. Another signal attaches at once.")
                has_said = True
                time.sleep(0.2)


def _name_holders(client: Client) -> None:
    try:
        holders = client.holders()
    except ClientError as error:
        return _say(f"Who else holds the driver is unknown: {error}.")
    for each in holders["processes"]:
        details = ", ".join(filter(None, [f"process {each['pid']}", each["user"], origin(each)]))
        _say(f"It is still held by {each['command']} ({details}).")
    if holders["modules"]:
        _say(f"These modules must be unloaded before nvidia: {', '.join(holders['modules'])}.")
    if holders["blind_spot"]:
        _say(f"Other holders may be unseen, as {holders['blind_spot']}.")
    return None


def _stop_services(stopped: list[str]) -> int:
    for service in SERVICES:
        if (state := _systemctl("is-active", service)) == Exit.SPAWN_FAILED:
            return state
        if state == 0:
            stopped.append(service)
            if code := _systemctl("stop", service):
                return code
    return 0


def _systemctl(verb: str, service: str) -> int:
    try:
        words = ["systemctl", "--quiet", verb, service]
        code = subprocess.run(words, timeout=SERVICE_S, stdin=subprocess.DEVNULL, start_new_session=True).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        _say(f"Cannot run `systemctl {verb} {service}`: {error}.")
        return Exit.SPAWN_FAILED
    if verb != "is-active":
        _say(f"`systemctl {verb} {service}` {f'failed with {code}' if code else 'is done'}.")
    return code and Exit.GENERIC_ERROR


def _come_back(client: Client, before: str | None, gpus: list[types.Gpu]) -> int:
    deadline = time.monotonic() + RESTART_S
    try:
        while True:
            try:
                version, now = client.attach_driver()["version"], client.gpus()
                break
            except NotRunning:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
    except ClientError as error:
        _say(f"The driver is NOT attached: {error}. Mend that, and run `dcgmi_py set --attach-driver`.")
        return exit_for(error.code) if isinstance(error, Refused) else Exit.UNREACHABLE
    change = "as before" if version == before else f"in place of {before}" if before else "now"
    _say(f"Driver {version} is attached {change}. GPUs that report: {sum(gpu['state'] == 'ok' for gpu in now)}.")
    code = 0
    for gpu in gpus:
        key = "uuid" if gpu["uuid"] else "pci_bus_id"
        found = next((other for other in now if other[key] == gpu[key]), None)  # type: ignore[literal-required]
        if not found or found["state"] != "ok":
            state = f"it is {found['state']} ({found['reason']})" if found else "it is not found"
            _say(f"GPU {gpu['id']} at {gpu['pci_bus_id']} did not come back: {state}.")
            code = Exit.GPU_IS_LOST
    return code


def _check_fabric(client: Client, signals: list[int]) -> int:
    deadline = time.monotonic() + FABRIC_S
    while True:
        gpus = (gpu["id"] for gpu in client.gpus() if gpu["state"] == "ok")
        readings = {gpu: client.readings(gpu, [FABRIC])["readings"][0] for gpu in gpus}
        unready = {g: r for g, r in readings.items() if r["value"] not in (0, 3) and r["reason"] != "not_supported"}
        if signals or time.monotonic() > deadline or not any(r["value"] in FABRIC_STATES for r in unready.values()):
            break
        time.sleep(1)
    for gpu, reading in unready.items():
        value = reading["value"]
        state = FABRIC_STATES.get(value, "has failed") if isinstance(value, int) else f"is unknown: {reading['reason']}"
        _say(f"GPU {gpu}'s registration with the NVLink fabric {state}. Fabric Manager must be the driver's version.")
    if not unready:
        joined = sum(reading["value"] == 3 for reading in readings.values())
        _say(f"GPUs in the NVLink fabric: {joined}." if joined else "No GPU reports an NVLink fabric.")
    return Exit.GENERIC_ERROR if unready else 0
