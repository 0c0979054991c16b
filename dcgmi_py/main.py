"""The `dcgmi_py` command: finds the subcommand, and turns errors into messages and dcgmi's exit codes."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module

from dcgmi_py import Client, ClientError, Refused, Unreachable, __version__
from dcgmi_py.commands import COMMANDS, summary_of
from dcgmi_py.exits import ErrorExit, Exit, Failure, exit_for, not_started
from dcgmi_py.locations import REMOTE_SCHEMES, local_engine, read_token
from dcgmi_py.output import expect_json, note_simulation
from dcgmi_py.terminal import filtered_output, without_controls
from dcgmi_py.version import dcgm_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

HOST_HELP = (
    "HOST[:PORT], https://HOST[:PORT], unix://PATH, ssh://[USER@]HOST or kubectl://NAMESPACE/POD; "
    "or set $DCGMI_HOST (default: the local engine)"
)
CONNECTION_FLAGS = ("--host", "--token-file", "--ca-file", "--cert-file", "--key-file")
RUN_ON_THE_NODE = ("doctor", "maintenance", "run")  # They look at their own machine, or start a program on it.
# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED = 130
BROKEN_PIPE = 141


class Parser(argparse.ArgumentParser):
    """argparse makes a formatter for each flag, which imports shutil for the terminal's width. Only help needs that."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=80), **options)

    def format_usage(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_usage()

    def format_help(self) -> str:
        self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        with suppress(OSError):  # As argparse does: the exit code must not depend on stderr.
            print(f"PARSE ERROR: {message}\n{self.format_usage()}", end="", file=sys.stderr)
        raise ErrorExit(Exit.PARSE_ERROR, message)


def main(as_dcgmi: bool = False) -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It is closed, and `print` would fall back on the other.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    gc.freeze()  # Or Python looks for cycles in all modules as it exits, which takes longer than a request.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # For names, in an ASCII locale.
    words = sys.argv[1:]
    try:
        with _output_of(words), _exiting_on_errors():
            _run(words, as_dcgmi)
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # As in `dcgmi_py dmon | head`.
        os._exit(BROKEN_PIPE)
    except OSError as error:
        print(f"Error: cannot write the output: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(Exit.GENERIC_ERROR)


def _output_of(words: list[str]) -> AbstractContextManager[None]:
    """A command with an `output_context` controls all that is written, its errors included."""
    if not words or words[0] not in COMMANDS:
        return nullcontext()
    command = import_module(f"dcgmi_py.commands.{words[0]}")
    if not hasattr(command, "output_context"):
        return nullcontext()
    context: AbstractContextManager[None] = command.output_context(words[1:])
    return context


@contextmanager
def _exiting_on_errors() -> Iterator[None]:
    try:
        yield
    except (Failure, ClientError) as error:
        print(without_controls(f"Error: {error}"), file=sys.stderr)
        raise ErrorExit(_exit_code(error), str(error)) from None
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _run(words: list[str], as_dcgmi: bool) -> None:
    name = words[0] if words else "--help"
    if name in ("--version", "-v", "--vv"):
        heading = "dcgmi  version" if name == "--version" else "Version "
        print(dcgm_version(heading) if as_dcgmi else f"dcgmi_py  version: {__version__}")
        return
    if name in ("--help", "-h"):
        lines = "".join(f"  {command:<14}{summary_of(command)}\n" for command in COMMANDS)
        print(f"usage: dcgmi_py SUBCOMMAND [--host HOST[:PORT]] ...\n\n{lines}\nEach subcommand has its own --help.")
        sys.exit(0 if words else Exit.PARSE_ERROR)
    if name not in COMMANDS:
        raise Failure(Exit.BAD_PARAMETER, f"unknown subcommand {name!r}: start with one of {', '.join(COMMANDS)}")
    _run_command(name, words[1:])


def parser_of(name: str) -> Parser:
    command = import_module(f"dcgmi_py.commands.{name}")
    example = f"example: {command.EXAMPLE}"
    parser = Parser(prog=f"dcgmi_py {name}", description=summary_of(name), epilog=example, allow_abbrev=False)
    command.configure(parser)
    add_connection(parser, is_shown=getattr(command, "USES_ENGINE", True))
    return parser


def add_connection(parser: Parser, is_shown: bool = True) -> None:
    """A script may pass these to every command, so those that ask no engine take them too."""
    add = parser.add_argument_group("connection").add_argument
    flags = [
        add("--host", default=os.environ.get("DCGMI_HOST") or None, help=HOST_HELP),
        add("--token-file", metavar="FILE", help="for changes and secrets; or set $DCGMI_TOKEN"),
        add("--ca-file", metavar="FILE", help="the CA of the engine's TLS certificate"),
        add("--cert-file", metavar="FILE", help="a client certificate for TLS, in place of the token"),
        add("--key-file", metavar="FILE", help="its key, if that is not in the same file"),
    ]
    if not is_shown:
        for flag in flags:
            flag.help = argparse.SUPPRESS


def _run_command(name: str, words: list[str]) -> None:
    command = import_module(f"dcgmi_py.commands.{name}")
    parser = parser_of(name)
    arguments = parser.parse_args(words)
    if name in RUN_ON_THE_NODE and (arguments.host or "").partition("://")[0] in REMOTE_SCHEMES:
        _run_on_the_node(arguments.host, name, words, len(getattr(arguments, "command", ())))
    if getattr(arguments, "json", False) or getattr(arguments, "format", None) == "json":
        expect_json()

    client = Client(
        local_engine() if arguments.host is None else arguments.host,
        token=_token(arguments.token_file),
        ca_file=arguments.ca_file,
        cert_file=arguments.cert_file,
        key_file=arguments.key_file,
    )
    try:
        with filtered_output():
            command.run(client, arguments)
    finally:
        note_simulation(client)


def _run_on_the_node(address: str, name: str, words: list[str], command_length: int) -> NoReturn:
    """The last words may be a command to start, whose flags are its own."""
    from dcgmi_py.remote import Remote, run_to_its_end

    end = len(words) - command_length
    connection = Parser(add_help=False, allow_abbrev=False)
    for flag in CONNECTION_FLAGS:
        connection.add_argument(flag)
    _, flags = connection.parse_known_args(words[:end])
    there = Remote(address).command(name, [*flags, *words[end:]])
    try:
        if name == "maintenance":
            sys.exit(run_to_its_end(there))
        os.execvp(there[0], there)
    except OSError as error:
        raise not_started(there[0], error) from None


def _token(path: str | None) -> str | None:
    try:
        return read_token(path) if path else None
    except (OSError, ValueError) as error:
        raise Failure(Exit.NO_PERMISSION, f"cannot use --token-file: {error}") from None


def _exit_code(error: Exception) -> int:
    if isinstance(error, Failure):
        return error.exit
    if isinstance(error, Refused):
        return exit_for(error.code)
    return Exit.UNREACHABLE if isinstance(error, Unreachable) else Exit.BAD_USAGE
