"""Show who has used the GPUs: time held, time busy and energy."""

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format
from dcgmi_py.output import print_json
from dcgmi_py.usage_report import add_query, print_usage, require_period

EXAMPLE = "dcgmi_py usage --by user --since 2026-11-01 --until 2026-12-01 --csv"


def configure(parser: argparse.ArgumentParser) -> None:
    add_query(parser)
    add = parser.add_argument
    add("--csv", dest="format", action="store_const", const="csv", default="text", help="as --format csv")
    add_format(parser, "csv")


def run(client: Client, arguments: argparse.Namespace) -> None:
    require_period(arguments)
    rows = client.usage(arguments.by, since=arguments.since, until=arguments.until)
    if arguments.format == "json":
        print_json(rows)
    else:
        print_usage(rows, arguments.by, arguments.format)
