"""Show the GPUs, their processes, incidents and events, live."""

import argparse

from dcgmi_py import Client

EXAMPLE = "dcgmi_py top --once"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="print one frame, as when the output is no terminal")


def run(client: Client, arguments: argparse.Namespace) -> None:
    from dcgmi_py.top.screen import show  # `completion` loads every command, and has no use for rich.

    show(client, arguments.once)
