"""List the reserved GPUs and the queue, or end a reservation."""

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, whole_number
from dcgmi_py.output import print_columns, print_json, timestamp
from dcgmi_py.reservations import describe

EXAMPLE = "dcgmi_py reservations --end 7"


def configure(parser: argparse.ArgumentParser) -> None:
    help = "free its GPUs or its place, and leave its command running; an admin can end anyone's"
    parser.add_argument("--end", metavar="ID", type=whole_number, help=help)
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    if arguments.end is not None:
        client.end_reservation(arguments.end)
    reservations = client.reservations()
    if arguments.format == "json":
        print_json(reservations)
    elif not reservations:
        print("No GPU is reserved, and nobody waits.")
    else:
        rows = [
            (str(each["id"]), ",".join(map(str, each["gpus"])) or "-", timestamp(each["since"]), describe(each))
            for each in sorted(reservations, key=lambda each: each["place"] or 0)
        ]
        print_columns([("ID", "GPUs", "Since", "Reservation"), *rows])
