"""From the parsers. argparse's own text is not used: it changes with Python's version and the terminal's width."""

import argparse
from collections.abc import Iterator

from dcgmi_py.commands import COMMANDS, summary_of
from dcgmi_py.main import Parser, add_connection, parser_of
from hostengine import nv_hostengine
from hostengine.options import engine, exporter
from hostengine.sim import command as simulator
from hostengine.sim.faults import FAULTS
from tools.reference.markdown import code, link, prose, table

PROGRAMS = ("dcgmi_py", "hostengine", "hostengine-sim", "nv-hostengine")


def blocks() -> Iterator[str]:
    yield "# Command reference"
    yield f"The flags of {', '.join(link(code(name), name) for name in PROGRAMS)}. Each also takes `--help`."
    yield from _dcgmi_py()
    yield from _hostengine()
    yield from _simulator()
    yield "## nv-hostengine"
    parser = nv_hostengine._parser()
    yield f"{prose(parser.description)} [`dcgmi_py shims`](../scripts.md) installs it."
    yield _flags(_shown(parser))


def _dcgmi_py() -> Iterator[str]:
    yield "## dcgmi_py"
    yield "[dcgmi_py](../cli.md) has the exit codes, the ways to name a GPU, and the differences from `dcgmi`."
    yield table(["Command", "Does"], [(link(code(c), f"dcgmi_py {c}"), prose(summary_of(c))) for c in COMMANDS])
    yield "Every command takes these:"
    connection = Parser()
    add_connection(connection)
    shared = _shown(connection)
    shared_names = {action.dest for action in shared}
    yield _flags(shared)
    for name in COMMANDS:
        parser = parser_of(name)
        own = [action for action in _shown(parser) if action.dest not in shared_names]
        yield f"### dcgmi_py {name}"
        yield prose(f"{summary_of(name)[0].upper()}{summary_of(name)[1:]}.")
        yield f"```sh\n{(parser.epilog or '').removeprefix('example: ')}\n```"
        for group in parser._mutually_exclusive_groups:
            title = "Give one of" if group.required else "Give at most one of"
            yield _flags([action for action in own if action in group._group_actions], title)
            own = [action for action in own if action not in group._group_actions]
        subcommands = [action for action in own if isinstance(action, argparse._SubParsersAction)]
        yield from _subcommands(subcommands[0].choices) if subcommands else [_flags(own)]


def _subcommands(parsers: dict[str, argparse.ArgumentParser]) -> Iterator[str]:
    """The flags that all have are listed once."""
    first, *_ = parsers.values()
    shared = set.intersection(*(set(map(_usage, _shown(parser))) for parser in parsers.values()))
    yield _flags([action for action in _shown(first) if _usage(action) in shared])
    for parser in parsers.values():
        yield f"{code(parser.prog)}: {prose(parser.description or '')}."
        yield _flags([action for action in _shown(parser) if _usage(action) not in shared])


def _hostengine() -> Iterator[str]:
    parser = engine._parser()
    flags = {flag.key: flag for flag in exporter.FLAGS}
    yield "## hostengine"
    yield f"{prose(parser.description)} See [Running the engine](../running.md)."
    yield _flags([action for action in _shown(parser) if action.dest not in flags])
    yield "These are for the metrics port and the log, and most are [dcgm-exporter's](../exporter.md)."
    rows = [_exporter_row(action, flags[action.dest]) for action in _shown(parser) if action.dest in flags]
    yield table(["Flag", "Variable", "Default", "Meaning"], rows)


def _exporter_row(action: argparse.Action, flag: exporter.Flag) -> list[str]:
    variable = flag.variable.replace("…", "DCGM_EXPORTER_")
    meaning = _meaning(action)
    default = code(flag.default) if type(flag.default) in (int, str) else ""
    meaning = meaning.removesuffix(f" (default {flag.default})")
    return [_usage(action), variable and code(variable), default, meaning]


def _simulator() -> Iterator[str]:
    parser = simulator._parser()
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    shared = [action for action in _shown(parser) if action is not commands]
    rows = []
    for name, command in commands.choices.items():
        own = [action for action in _shown(command) if action not in shared]
        operands = [_operand(action) for action in own if not action.option_strings]
        flags = [f"{_usage(action)} {_meaning(action)}".strip() for action in own if action.option_strings]
        rows.append((code(" ".join([name, *operands])), prose(command.description), "<br>".join(flags)))
    yield "## hostengine-sim"
    yield f"{prose(parser.description)} See [Simulator](../simulator.md)."
    yield _flags(shared)
    yield table(["Command", "Does", "Flags"], rows)
    yield table(["FAULT", "VALUE"], [(code(name), prose(meaning)) for name, meaning in FAULTS.items()])


def _shown(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help"]


def _flags(actions: list[argparse.Action], title: str = "Flag") -> str:
    return table([title, "Meaning"], [(_usage(action), _meaning(action)) for action in actions])


def _usage(action: argparse.Action) -> str:
    *others, last = action.option_strings or [""]
    return code(*others, f"{last} {_operand(action)}".strip())


def _operand(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    choices = "|".join(map(str, action.choices or ()))
    name = str(action.metavar or choices or action.dest.upper())
    return f"[{name}]" if action.nargs in ("?", "*") else name


def _meaning(action: argparse.Action) -> str:
    if isinstance(action, argparse._VersionAction):  # Its help is argparse's.
        return "print the version"
    return prose((action.help or "") % vars(action))
