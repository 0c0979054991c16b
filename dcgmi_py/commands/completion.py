"""Print the completion script for bash, zsh or fish.

The scripts are made from the commands' own parsers. They never call the engine, so Tab never waits.
"""

import argparse
import re
from collections.abc import Iterable, Iterator
from shlex import quote
from typing import NamedTuple

from dcgmi_py import Client
from dcgmi_py.commands import COMMANDS, summary_of
from dcgmi_py.main import parser_of

EXAMPLE = "dcgmi_py completion bash > ~/.local/share/bash-completion/completions/dcgmi_py"
USES_ENGINE = False

PATHS = ("FILE", "PATH", "DIR", "FOLDER")

BASH = """\
_dcgmi_py() {
    local word=${COMP_WORDS[COMP_CWORD]} flag=${COMP_WORDS[COMP_CWORD-1]} words= i
    COMPREPLY=()
    for ((i = 2; i < COMP_CWORD; i++)); do
        [[ ${COMP_WORDS[i]} == -- ]] || continue
        if declare -F _command_offset >/dev/null; then
            _command_offset $((i + 1))
        elif ((i + 1 == COMP_CWORD)); then
            mapfile -t COMPREPLY < <(compgen -c -- "$word")
        else
            compopt -o default
        fi
        return
    done
    # bash splits --flag=value into three words.
    if [[ $word == = ]]; then word=; elif [[ $flag == = ]]; then flag=${COMP_WORDS[COMP_CWORD-2]}; fi
    if ((COMP_CWORD == 1)); then
        words=@COMMANDS@
    else
        case "${COMP_WORDS[1]} $flag $word" in
@CASES@
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -F _dcgmi_py dcgmi_py"""

ZSH = """\
#compdef dcgmi_py
_dcgmi_py() {
    local dashes=${words[(i)--]}
    local -a subcommands=(@COMMANDS@)
    if ((CURRENT == 2)); then
        _describe subcommand subcommands
    elif ((dashes < CURRENT)); then
        shift $dashes words
        ((CURRENT -= dashes))
        _normal
    else
        shift words
        ((CURRENT--))
        case $words[1] in
@CASES@
        esac
    fi
}
# From $fpath, this file is itself the first call.
if [[ $funcstack[1] == _dcgmi_py ]]; then _dcgmi_py "$@"; else compdef _dcgmi_py dcgmi_py; fi"""

FISH = """\
function __dcgmi_py_in
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"; and not contains -- -- $words
end
function __dcgmi_py_command
    set -l words (commandline -opc)
    set -l dashes (contains -i -- -- $words); or return
    set -e words[1..$dashes]
    complete -C (string join -- ' ' (string escape -- $words) (commandline -ct) | string collect -a)
end
complete -c dcgmi_py -e
complete -c dcgmi_py -f -a '(__dcgmi_py_command)'"""


class Argument(NamedTuple):
    """A positional one has no flags."""

    flags: list[str]
    help: str
    takes_value: bool
    needs_value: bool
    choices: list[str]
    is_path: bool


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(SCRIPTS), help="the shell that will load the script")


def run(client: Client, arguments: argparse.Namespace) -> None:
    print(SCRIPTS[arguments.shell]({name: _arguments(parser_of(name)) for name in COMMANDS}))


def _arguments(parser: argparse.ArgumentParser) -> list[Argument]:
    return [
        Argument(
            flags=list(action.option_strings),
            help=" ".join(((action.help or "") % vars(action)).split()),
            takes_value=action.nargs != 0,
            needs_value=action.nargs not in (0, "?", "*"),
            choices=[str(choice) for choice in action.choices or ()],
            is_path=action.metavar in PATHS,
        )
        for action in parser._actions  # argparse has no public way to list them.
        if action.help != argparse.SUPPRESS
    ]


def _bash(commands: dict[str, list[Argument]]) -> str:
    def offer(words: Iterable[str], is_path: bool = False) -> str:
        return "compopt -o default" if is_path else f"words={quote(' '.join(words))}"

    cases = []
    for name, arguments in commands.items():
        flags = [flag for argument in arguments for flag in argument.flags]
        for each in arguments:
            if each.flags and each.needs_value:
                patterns = "|".join(f"{quote(f'{name} {flag} ')}*" for flag in each.flags)
                cases.append(f"{patterns}) {offer(each.choices, each.is_path)}")
        if positionals := [each for each in arguments if not each.flags]:
            choices = [choice for each in positionals for choice in each.choices]
            cases.append(f"'{name} '*' -'*) {offer(flags)}")
            cases.append(f"'{name} '*) {offer(choices or flags, any(each.is_path for each in positionals))}")
        else:
            cases.append(f"'{name} '*) {offer(flags)}")
    return _filled(BASH, quote(" ".join([*commands, "--help", "--version"])), cases)


def _zsh(commands: dict[str, list[Argument]]) -> str:
    cases = [
        f"{name}) _arguments : {' '.join(quote(spec) for each in arguments for spec in _zsh_specs(each))}"
        for name, arguments in commands.items()
    ]
    return _filled(ZSH, " ".join(quote(f"{name}:{summary_of(name)}") for name in commands), cases)


def _zsh_specs(argument: Argument) -> list[str]:
    choices = f"({' '.join(argument.choices)})" if argument.choices else " "
    value = f"{':' if argument.needs_value else '::'} :{'_files' if argument.is_path else choices}"
    if not argument.flags:
        return [value]
    help = re.sub(r"[][\\:]", r"\\\g<0>", argument.help)
    if not argument.takes_value:
        return [f"{flag}[{help}]" for flag in argument.flags]
    return [f"{flag}{'=' if flag.startswith('--') else ''}[{help}]{value}" for flag in argument.flags]


def _fish(commands: dict[str, list[Argument]]) -> str:
    lines = [FISH]
    for name, arguments in commands.items():
        lines.append(f"complete -c dcgmi_py -n __dcgmi_py_in -a {name} -d {_fish_quote(summary_of(name))}")
        lines += [f"complete -c dcgmi_py -n '__dcgmi_py_in {name}' {' '.join(_fish_options(a))}" for a in arguments]
    return "\n".join(lines)


def _fish_options(argument: Argument) -> Iterator[str]:
    for flag in argument.flags:
        style = "-l" if flag.startswith("--") else "-s" if len(flag) == 2 else "-o"
        yield f"{style} {flag.lstrip('-')}"
    if argument.flags and argument.needs_value:
        yield "-r"
    yield "-F" if argument.is_path else "-f"
    if argument.choices:
        yield f"-a {_fish_quote(' '.join(argument.choices))}"
    yield f"-d {_fish_quote(argument.help)}"


def _fish_quote(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"  # Unlike other shells, fish has escapes in '...'.


def _filled(template: str, commands: str, cases: list[str]) -> str:
    return template.replace("@COMMANDS@", commands).replace("@CASES@", "\n".join(f"{'':12}{c} ;;" for c in cases))


SCRIPTS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
