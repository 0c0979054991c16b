"""Detach the driver, run a command, and attach again with the settings and groups as they were."""

from __future__ import annotations

import argparse
import sys

from dcgmi_py import Client, ClientError, Refused, types
from dcgmi_py.arguments import add_command, add_wait, command_of, whole_number
from dcgmi_py.exits import Exit, exit_for
from dcgmi_py.holders import origin
from dcgmi_py.maintenance import say
from dcgmi_py.maintenance.checks import check_fabric, check_gpus, check_settings
from dcgmi_py.maintenance.child import execute
from dcgmi_py.maintenance.local_services import LocalServices
from dcgmi_py.maintenance.processes import mark_self
from dcgmi_py.maintenance.progress import Progress
from dcgmi_py.output import note_leases
from dcgmi_py.signals import catching_signals

EXAMPLE = "dcgmi_py maintenance --drain --services -- ./upgrade-driver.sh"
DRAIN_WAIT_S = 86_400
STEPS_S = 900  # For the engine's own steps, before the command and after it.
RESUME_S = 60


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--drain", action="store_true", help="first drain the node and let its work end; return it if all goes well")
    help = f"for the work to end, before giving up (default {DRAIN_WAIT_S})"
    add("--drain-wait", metavar="SECONDS", type=whole_number, default=DRAIN_WAIT_S, help=help)
    help = "also stop nvidia-persistenced and Fabric Manager, start them again, and check the fabric"
    add("--services", action="store_true", help=help)
    add_wait(parser)
    add_command(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    command = command_of(arguments)
    before = client.driver()["version"]
    gpus = [gpu for gpu in client.gpus() if gpu["state"] != "detached" or gpu["reason"] == "requested"]
    note_leases(client, arguments.wait)
    mark = mark_self()
    with catching_signals() as signals:
        begun = client.begin_maintenance(
            mark, drain=arguments.drain, services=arguments.services, wait_s=arguments.wait
        )
        progress = Progress(client, begun)
        if not begun["sees_processes"]:
            say("The engine cannot see this process. If it is killed, run `dcgmi_py set --attach-driver` afterwards.")
        code = 0
        try:
            code = _await_detach(progress, arguments, signals)
            is_ready = not code and progress.latest["phase"] == "ready"
            if is_ready:
                code = _work(client, progress.latest, command, mark, signals)
            progress.release()
            if not progress.wait_while(("preparing", "ready", "restoring"), STEPS_S):
                say(f"The engine is still at its step {progress.latest['step']}, and goes on by itself.")
                sys.exit(code or Exit.TIMEOUT)
        except ClientError as error:
            say(f"The driver is NOT attached: {error}. Mend that, and run `dcgmi_py set --attach-driver`.")
            sys.exit(code or (exit_for(error.code) if isinstance(error, Refused) else Exit.UNREACHABLE))

        codes = [code, *map(_report_failure, progress.latest["failures"])]
        failed = [failure["step"] for failure in progress.latest["failures"]]
        if progress.latest["services"] and "start_services" not in failed:
            say(f"Started again: {', '.join(progress.latest['services'])}.")
        if is_ready and "attach" not in failed:
            codes.append(check_gpus(client, before, gpus))
            codes.append(check_fabric(client, signals) if arguments.services and not codes[-1] else 0)
            codes.append(check_settings(client))
        if not is_ready:
            say("The command was not run.")
            codes.append(Exit.GENERIC_ERROR)
        code = next(filter(None, codes), 0)  # The first that is not 0.
        drain_code = _end_drain(progress, code or (128 + signals[0] if signals else 0)) if arguments.drain else 0
    sys.exit(code or drain_code)


def _await_detach(progress: Progress, arguments: argparse.Namespace, signals: list[int]) -> int:
    if progress.wait_while(("drain", "wait_for_work"), arguments.drain_wait, signals, key="step"):
        progress.wait_while(("preparing",), arguments.wait + STEPS_S, signals)
    if signals:
        return 128 + signals[0]
    if progress.latest["phase"] == "preparing":
        say(f"Giving up at the step {progress.latest['step']}, which has taken too long.")
        return Exit.TIMEOUT
    return 0


def _work(client: Client, maintenance: types.Maintenance, command: list[str], mark: int, signals: list[int]) -> int:
    say("The driver is detached.")
    if maintenance["services"]:
        say(f"Stopped: {', '.join(maintenance['services'])}.")
    local = LocalServices(maintenance["restart_needs_reset"])
    try:
        code = local.stop(maintenance["services_obstacle"]) if maintenance["services_obstacle"] else 0
        _name_holders(client)
        if not code:
            code = execute(command, mark, signals)
    finally:
        start_code = local.start()
    return code or start_code


def _report_failure(failure: types.StepFailure) -> int:
    if failure["step"] == "attach":
        say(f"The driver is NOT attached: {failure['message']}. Mend that, and run `dcgmi_py set --attach-driver`.")
    else:
        say(f"The step {failure['step']} has failed: {failure['message']}.")
    return Exit.GENERIC_ERROR if failure["step"] == "start_services" else exit_for(failure["code"])


def _end_drain(progress: Progress, code: int) -> int:
    progress.finish(code)
    if not progress.wait_while(("restored",), RESUME_S):
        say("The scheduler has not answered yet. The engine goes on trying.")
        return Exit.TIMEOUT
    if progress.latest["trouble"]:
        say(f"The node is NOT returned to work: {progress.latest['trouble']}.")
        return Exit.GENERIC_ERROR
    say("This maintenance no longer drains the node.")
    return 0


def _name_holders(client: Client) -> None:
    try:
        holders = client.holders()
    except ClientError as error:
        say(f"Who else holds the driver is unknown: {error}.")
        return
    for each in holders["processes"]:
        details = ", ".join(filter(None, [f"process {each['pid']}", each["user"], origin(each)]))
        say(f"It is still held by {each['command']} ({details}).")
    if holders["modules"]:
        say(f"These modules must be unloaded before nvidia: {', '.join(holders['modules'])}.")
    if holders["blind_spot"]:
        say(f"Other holders may be unseen, as {holders['blind_spot']}.")
