"""Inject a value, for a drill."""

import argparse

from dcgmi_py import Client
from dcgmi_py.arguments import add_format, number, require
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.output import print_json, timestamp

EXAMPLE = "dcgmi_py test --inject --gpuid 0 -f 150 -v 95"


def configure(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("--inject", action="store_true", help="put a value in place of the real one; policies act on it")
    action("--list", action="store_true", help="list the injected values")
    action("--clear", action="store_true", help="remove every injected value")
    action("--introspect", "--pause", "--resume", dest="unsupported", action="store_true", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--gpuid", metavar="GPU", default="1", help="default 1, as in dcgmi")
    add("-f", "--field", help="by id or name; 230 raises an XID")
    add("-v", "--value", help="in the field's unit")
    add("--duration", metavar="SECONDS", type=number, default=60, help="until it expires (default 60)")
    add("--offset", type=number, help=argparse.SUPPRESS)  # dcgmi needs it to keep a real sample from winning.
    add_format(parser)


def run(client: Client, arguments: argparse.Namespace) -> None:
    if arguments.unsupported:
        raise Failure(Exit.NOT_SUPPORTED, "test has only --inject, --list and --clear")
    given = (arguments.field is not None, arguments.value is not None)
    require(given == (arguments.inject, arguments.inject), "--inject needs -f and -v, and only it takes them")
    if arguments.clear:
        client.remove_injections()
        print("Every field has its real value again.")
        return
    if arguments.inject:
        found = [client.inject(arguments.gpuid, arguments.field, arguments.value, duration_s=arguments.duration)]
    else:
        found = client.injections()
    if arguments.format == "json":
        print_json(found[0] if arguments.inject else found)
        return
    print("Successfully injected field info." if arguments.inject else f"Injected values: {len(found)}.")
    for each in found:
        print(f"GPU {each['gpu']}: field {each['field']} reads {each['value']} until {timestamp(each['expires'])}.")
