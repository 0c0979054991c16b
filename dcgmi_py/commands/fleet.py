"""Ask many nodes at once: their status, diagnostics, a job, usage, or a rolling maintenance."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable
from functools import partial

from dcgmi_py import Client, usage_report
from dcgmi_py.arguments import add_command, comma_list, duration, require, whole_number
from dcgmi_py.diagnostics import parameters
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.fleet import diag, hosts, job, maintenance, status, usage
from dcgmi_py.fleet.asking import Fleet
from dcgmi_py.fleet.rows import Row, exit_code, show, show_errors
from dcgmi_py.output import note, print_json
from dcgmi_py.signals import catching_signals

EXAMPLE = "dcgmi_py fleet status --hosts 'gpu[01-16]'"
USES_ENGINE = False


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, help: str, act: Callable[..., list[Row]], *formats: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        command.set_defaults(act=act)
        command.add_argument("--format", choices=["text", "json", *formats], default="text", help="json: a row a host")
        _add_hosts(command)
        return command

    command = add("status", "fold equal nodes into one line, and name the odd ones", _status)
    command.add_argument("--strict", action="store_true", help="exit with 226 if a node is odd or not healthy")

    command = add("diag", "run a diagnostic everywhere, and compare the rates", _diag)
    flag = command.add_argument
    flag("-r", "--run", metavar="LEVEL|TESTS", type=comma_list, required=True, help="as for `dcgmi_py diag`")
    parameters.add_parameters(command, "diagnostic.test_duration=60")
    help = "a GPU that is this much under the median of its model is slow (default 10)"
    flag("--slower-than", metavar="PERCENT", type=whole_number, default=10, help=help)
    flag("--strict", action="store_true", help="exit with 226 if a GPU is slow")

    add("job", "join the nodes' reports of a job", _job).add_argument("job", metavar="JOB", help="its id")
    usage_report.add_query(add("usage", "sum the nodes' ledgers", _usage, "csv"))

    command = add("maintenance", "run `dcgmi_py maintenance` on a canary and then on the rest", _maintenance)
    flag = command.add_argument
    flag("--canary", metavar="HOST", help="it goes first, and alone (default: the first host)")
    flag("--batch", metavar="N", type=whole_number, default=1, help="nodes at a time after the canary (default 1)")
    way = command.add_mutually_exclusive_group().add_argument
    way("--drain", action="store_true", help="drain each node first, and return it if all goes well")
    way("--srun", action="store_true", help="run as an exclusive job of Slurm on each node")
    flag("--drain-wait", metavar="TIME", type=duration, default=86_400, help="for a node's work to end (default 1d)")
    flag("--services", action="store_true", help="also stop and start the driver's daemons")
    flag("--dry-run", action="store_true", help="print the order and the commands, and run nothing")
    add_command(command)


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hosts")
    source = group.add_mutually_exclusive_group().add_argument
    source("-w", "--hosts", metavar="LIST", help="as in gpu[01-16],login; or set $DCGMI_HOSTS")
    source("--hostfile", metavar="FILE", help="a host or a list on each line")
    source("--partition", metavar="NAME", help="the nodes of a Slurm partition")
    source("--selector", metavar="LABELS", help="the Kubernetes nodes with these labels")
    add = group.add_argument
    add("-x", "--exclude", metavar="LIST", help="leave these out")
    help = "default: kubectl for --selector, tls with a port or a certificate, http on loopback, and else ssh"
    add("--via", choices=["ssh", "kubectl", "tls", "http"], help=help)
    add("--namespace", metavar="NAME", default="gpu-operator", help="of the engine's pods (default %(default)s)")
    add("--timeout", metavar="TIME", type=duration, help="for a host to answer (default 5s; 20s by ssh or kubectl)")
    add("--parallel", metavar="N", type=whole_number, help="hosts at a time (default 1024; 128 by ssh or kubectl)")
    file = partial(add, metavar="FILE", default=argparse.SUPPRESS)
    file("--token-file", help="the site's token; or set $DCGMI_TOKEN")
    file("--ca-file", help="the CA of the engines' TLS certificates")
    file("--cert-file", help="a client certificate, in place of the token")
    file("--key-file", help="its key, if that is not in the same file")


def run(client: Client, arguments: argparse.Namespace) -> None:
    fleet = Fleet(client, hosts.chosen(arguments), arguments.timeout, arguments.parallel)
    rows = arguments.act(fleet, arguments)
    if fleet.is_simulated:
        note("GPUs of this fleet are simulated.")
    sys.stdout.flush()
    sys.exit(exit_code(rows))


def _print(rows: list[Row], report: Callable[[list[Row]], None], arguments: argparse.Namespace) -> list[Row]:
    (print_json if arguments.format == "json" else report)(rows)
    return rows


def _status(fleet: Fleet, arguments: argparse.Namespace) -> list[Row]:
    rows = fleet.ask(status.ask)
    status.compare(rows)
    for row in rows:
        if arguments.strict and not row["error"] and not status.is_good(row):
            row["exit_code"] = Exit.DIAGNOSTIC_FAILED
    return _print(rows, status.report, arguments)


def _diag(fleet: Fleet, arguments: argparse.Namespace) -> list[Row]:
    require(0 < arguments.slower_than < 100, "--slower-than is from 1 to 99")
    level = parameters.level_of(arguments.run)
    request = {
        "level": level,
        "tests": arguments.run if level is None else [],
        "parameters": parameters.parse(arguments.parameters),
        "force": arguments.force,
    }
    with catching_signals() as signals:
        rows = fleet.ask(partial(diag.ask, request, signals), is_long=True)
    diag.compare(rows, arguments.slower_than)
    for row in rows:
        if arguments.strict and row.get("slow"):
            row["exit_code"] = row["exit_code"] or Exit.DIAGNOSTIC_FAILED
    return _print(rows, diag.report, arguments)


def _job(fleet: Fleet, arguments: argparse.Namespace) -> list[Row]:
    rows = _print(fleet.ask(partial(job.ask, arguments.job)), job.report, arguments)
    if not any(row["error"] or row["job"] for row in rows):
        raise Failure(Exit.NO_DATA, f"no host has a record of the job {arguments.job!r}")
    return rows


def _usage(fleet: Fleet, arguments: argparse.Namespace) -> list[Row]:
    usage_report.require_period(arguments)
    rows = fleet.ask(lambda node: {"usage": node.usage(arguments.by, since=arguments.since, until=arguments.until)})
    if arguments.format == "json":
        print_json(rows)
        return rows
    missing = [row["host"] for row in rows if row["error"]]
    if len(missing) < len(rows):
        usage_report.print_usage(usage.joined(rows), arguments.by, arguments.format)
    if arguments.format == "text":
        show_errors(rows, "missing from the total, ")
    elif missing:
        note(f"missing from the sums: {hosts.fold(missing)}")
    return rows


def _maintenance(fleet: Fleet, arguments: argparse.Namespace) -> list[Row]:
    require(arguments.command[:1] == ["--"] and arguments.command[1:], "give the command after --")
    arguments.command = arguments.command[1:]
    plan = maintenance.batches(fleet, arguments.canary, arguments.batch)
    if not arguments.dry_run:
        return _print(maintenance.roll(fleet, plan, arguments), maintenance.report, arguments)
    require(arguments.format == "text", "--dry-run has no JSON")
    for number, batch in enumerate(plan):
        show(f"Batch {number}:" if number else "Canary:")
        for host in batch:
            words = shlex.join(maintenance.command_for(host, arguments)) if host.address else "it has no engine's pod"
            show(f"    {host.name}: {words}")
    return []
