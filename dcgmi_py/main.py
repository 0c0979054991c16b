"""The `dcgmi_py` command: finds the subcommand, and turns errors into messages and dcgmi's exit codes."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from importlib import import_module

from dcgmi_py import Client, ClientError, Refused, Unreachable, __version__
from dcgmi_py.exits import Exit, Failure, exit_for
from dcgmi_py.locations import read_token
from dcgmi_py.output import note_simulation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Each is a module in commands/, with `configure(parser)` and `run(client, arguments)`. Only the chosen one is loaded.
COMMANDS = {
    "config": "show, set or enforce power limits, clocks and modes",
    "diag": "test the GPUs, from a look of seconds to a burn-in",
    "discovery": "list the GPUs and MIG instances, and show their identity and limits",
    "dmon": "print fields as they are sampled",
    "events": "show or follow the event journal",
    "fieldgroup": "manage named lists of fields",
    "fields": "list the fields, with each GPU's value or why it has none",
    "group": "manage groups of GPUs",
    "health": "watch and check the health of GPUs, and acknowledge incidents",
    "mndiag": "test the links between the GPUs of many nodes",
    "nvlink": "show the state and the errors of NVLinks",
    "policy": "set conditions on GPUs, and what is done when they are violated",
    "profile": "list the profiling fields, or pause them for a profiler",
    "set": "detach or attach the driver",
    "stats": "record and report statistics of jobs and processes",
    "test": "inject a value, for a drill",
    "topo": "show how the GPUs are joined, or choose the closest",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(Exit.PARSE_ERROR, f"PARSE ERROR: {message}\n{self.format_usage()}")


def main() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It is closed, and `print` would fall back on the other.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
    except (Failure, ClientError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_exit_code(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # As in `dcgmi_py dmon | head`.
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        print(f"Error: cannot write the output: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(Exit.GENERIC_ERROR)


def _run(words: list[str]) -> None:
    name = words[0] if words else "--help"
    if name in ("--version", "-v", "--vv"):
        print(f"dcgmi_py  version: {__version__}")
        return
    if name in ("--help", "-h"):
        lines = "".join(f"  {command:<12}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: dcgmi_py SUBCOMMAND [--host HOST[:PORT]] ...\n\n{lines}\nEach subcommand has its own --help.")
        sys.exit(0 if words else Exit.PARSE_ERROR)
    if name not in COMMANDS:
        raise Failure(Exit.BAD_PARAMETER, f"unknown subcommand {name!r}: start with one of {', '.join(COMMANDS)}")

    command = import_module(f"dcgmi_py.commands.{name}")
    parser = Parser(prog=f"dcgmi_py {name}", description=COMMANDS[name], allow_abbrev=False)
    command.configure(parser)
    connection = parser.add_argument_group("connection")
    connection.add_argument("--host", help="HOST[:PORT] or https://HOST[:PORT] (localhost:5555)")
    connection.add_argument("--token-file", metavar="FILE", help="for changes and secrets; or set $DCGMI_TOKEN")
    connection.add_argument("--ca-file", metavar="FILE", help="the CA of the engine's TLS certificate")
    arguments = parser.parse_args(words[1:])

    client = Client(
        "localhost" if arguments.host is None else arguments.host,
        token=_token(arguments.token_file),
        ca_file=arguments.ca_file,
    )
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # For names, in an ASCII locale.
    try:
        command.run(client, arguments)
    finally:
        note_simulation(client)


def _token(path: str | None) -> str | None:
    try:
        return read_token(path) if path else os.environ.get("DCGMI_TOKEN") or None
    except (OSError, ValueError) as error:
        raise Failure(Exit.NO_PERMISSION, f"cannot use --token-file: {error}") from None


def _exit_code(error: Exception) -> int:
    if isinstance(error, Failure):
        return error.exit
    if isinstance(error, Refused):
        return exit_for(error.code)
    return Exit.UNREACHABLE if isinstance(error, Unreachable) else Exit.BAD_USAGE
