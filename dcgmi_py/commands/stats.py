"""Record and report statistics of jobs and processes."""

from __future__ import annotations

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, add_group, number, require, whole_number
from dcgmi_py.exits import Exit, exiting_with
from dcgmi_py.job_report import print_report
from dcgmi_py.output import counted, print_columns, print_json, timestamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Job, JobEntry

EXAMPLE = "dcgmi_py stats -s job42 -g 0"


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("-s", "--jstart", metavar="JOB", help="start recording a job on the group's GPUs")
    action("-x", "--jstop", metavar="JOB", help="stop recording it")
    action("-j", "--job", metavar="JOB", help="print its report, also while it runs")
    action("-r", "--jremove", metavar="JOB", help="forget it")
    action("-a", "--jremoveall", action="store_true", help="forget every job")
    action("-l", "--list", action="store_true", help="list the jobs")
    action("-e", "--enable", action="store_true", help="record each process on the group's GPUs; jobs need no -e")
    action("-d", "--disable", action="store_true", help="stop recording processes")
    action("-p", "--pid", type=whole_number, help="print the report of a process")
    add_group(parser)
    add = parser.add_argument
    add("-v", "--verbose", action="store_true", help="one table for each GPU")
    interval = "with -e (default 1000, and no faster)"
    add("-u", "--update-interval", metavar="MS", type=number, default=1000, help=interval)
    add("-m", "--max-keep-age", type=number, help=argparse.SUPPRESS)  # No report depends on a history.
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    with exiting_with(duplicate=Exit.DUPLICATE_KEY):
        if arguments.job is not None:
            title = f"Successfully retrieved statistics for job: {arguments.job}."
            _report(client.job(arguments.job), title, arguments)
        elif arguments.pid is not None:
            found = client.process(arguments.pid)
            title = f"Successfully retrieved process info for PID: {arguments.pid}."
            _report(found, f"{title} Process ran on {counted(len(found['gpus']), 'GPU')}.", arguments)
        elif arguments.list:
            _list(client.jobs(), arguments.format)
        else:
            print(_change(client, arguments))


def _change(client: Client, arguments: argparse.Namespace) -> str:
    if arguments.jstart is not None:
        return f"Successfully started recording stats for {client.start_job(arguments.jstart, arguments.group)['id']}"
    if arguments.jstop is not None:
        return f"Successfully stopped recording stats for {client.stop_job(arguments.jstop)['id']}"
    if arguments.jremove is not None:
        client.delete_job(arguments.jremove)
        return f"Successfully removed job {arguments.jremove}"
    if arguments.jremoveall:
        client.delete_jobs()
        return "Successfully removed all jobs."
    if arguments.disable:
        client.unwatch_processes(arguments.group)
        return "Successfully stopped process watches."
    require(0 < arguments.update_interval <= 3_600_000, "-u is in milliseconds, from 1 to 3600000")
    client.watch_processes(arguments.group, interval_s=max(1, arguments.update_interval / 1000))
    return "Successfully started process watches."


def _list(jobs: list[JobEntry], format: str) -> None:
    if format == "json":
        print_json(jobs)
        return
    rows = [("Job", "Group", "GPUs", "Start", "End")]
    for job in jobs:
        end = timestamp(job["end"]) if job["end"] else "running"
        rows.append((job["id"], str(job["group"]), str(len(job["uuids"])), timestamp(job["start"]), end))
    print_columns(rows)


def _report(job: Job, title: str, arguments: argparse.Namespace) -> None:
    if arguments.format == "json":
        print_json(job)
        return
    print(title)
    print_report(job, arguments.verbose, arguments.pid)
