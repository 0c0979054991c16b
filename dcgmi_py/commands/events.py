"""Show or follow the event journal."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from dcgmi_py import Client, ClientError
from dcgmi_py.arguments import add_format, comma_list, whole_number
from dcgmi_py.journal import GAP, LOST
from dcgmi_py.output import note, note_simulation, print_json, timestamp
from dcgmi_py.tenants import named_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Event, Gpu

EXAMPLE = "dcgmi_py events -f --kind xid"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="go on printing events, across restarts; in JSON, one to a line")
    add("--since", metavar="SEQ", type=whole_number, default=0, help="only events after this one")
    add("--kind", metavar="KINDS", type=comma_list, help="only these kinds, as in xid,gpu_lost")
    add("--gpuid", metavar="GPU", help="only this GPU's events, also from before a restart")
    add("-j", "--json", dest="format", action="store_const", const="json", default="text", help="as --format json")
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    gpu = None if arguments.gpuid is None else client.gpu(arguments.gpuid)

    def is_wanted(event: Event) -> bool:
        if gpu and not _is_about(gpu, event):
            return False
        return not arguments.kind or event["kind"] in arguments.kind

    events = _events(client, arguments)
    if arguments.format == "json" and not arguments.follow:
        print_json([event for event in events if is_wanted(event)])
        return
    for event in events:
        if not is_wanted(event):
            if event["kind"] in (GAP, LOST):  # What is gone may have been wanted.
                note(f"{event['message']}.")
            continue
        note_simulation(client)
        line = f"{event['seq']:<6} {timestamp(event['time'])}  {event['kind']:<20} {event['message']}"
        if tenants := named_in(event):
            line += f" (affected: {tenants})"
        print(json.dumps(event) if arguments.format == "json" else line, flush=arguments.follow)


def _is_about(gpu: Gpu, event: Event) -> bool:
    """An older event's id may have been another GPU's, so the UUID decides where there is one."""
    if gpu["uuid"]:
        return event["uuid"] == gpu["uuid"]
    return event["uuid"] is None and event["gpu"] == gpu["id"]


def _events(client: Client, arguments: argparse.Namespace) -> Iterator[Event]:
    since = arguments.since
    if arguments.kind:
        # List the kinds that the journal has, so that a misspelt one does not read as "it never happened".
        journal = client.events()
        kinds = {event["kind"] for event in journal}
        if absent := sorted(set(arguments.kind) - kinds):
            note(f"the journal has no event of the kind {', '.join(absent)}. It has {', '.join(sorted(kinds))}.")
        yield from (event for event in journal if event["seq"] > arguments.since)
        since = max([since, *(event["seq"] for event in journal)])
    elif not arguments.follow:
        yield from client.events(since=since)
    if arguments.follow:
        yield from client.follow_events(since=since, on_break=_note_break)


def _note_break(error: ClientError) -> None:
    note(f"{error}. Trying again until it answers.")
