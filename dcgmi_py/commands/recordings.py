"""Show the minutes around a fault, or a card's lifetime record."""

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, duration, require, whole_number
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import print_json
from dcgmi_py.recordings import importance, print_card, print_list, print_recording

EXAMPLE = "dcgmi_py recordings --show"
LATEST = -1


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    help = "show a recording (default: that of the latest failure); without this they are listed"
    action.add_argument("-s", "--show", metavar="ID", nargs="?", type=whole_number, const=LATEST, help=help)
    action.add_argument("--card", metavar="GPU", help="show a card's lifetime record, by id, UUID or serial")
    help = "how much of the time before the fault to show, as in 90s or 5m (default 60s)"
    parser.add_argument("--before", metavar="TIME", type=duration, help=help)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    require(arguments.before is None or arguments.show is not None, "--before goes with --show")
    as_json = arguments.format == "json"
    if arguments.card is not None:
        require(arguments.card, "--card needs a GPU's id, UUID or serial")
        (print_json if as_json else print_card)(client.card(arguments.card))
    elif arguments.show is None:
        (print_json if as_json else print_list)(client.recordings())
    else:
        recording = client.recording(_latest(client) if arguments.show == LATEST else arguments.show)
        if as_json:
            print_json(recording)
        else:
            print_recording(recording, arguments.before or 60)


def _latest(client: Client) -> int:
    """That of a failure, or else of a warning, or else of a drill."""
    entries = client.recordings()
    if not entries:
        raise Failure(Exit.NO_DATA, "there is no recording: no incident has been raised")
    return max(entries, key=importance)["id"]
