"""Compose's variables: the environment, the .env file, and ${NAME:-default} and the like."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from dcgmi_py.bounded import size_text
from dcgmi_py.doctor.host import FILE_BYTES
from dcgmi_py.text import read_text
from dcgmi_py.yaml_file import MalformedFile, UnusableFile

_USE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?:(?P<name>[A-Za-z_]\w*)(?P<sign>:?[-+?]|(?=\})))?)")
_SETTING = re.compile(
    r"^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*[=:][ \t]*"
    r"""(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))""",
    re.M,
)


def load(
    file: Path, environment: Mapping[str, str] | None = None, earlier: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The environment, which is this process's unless given, wins over the file, and the file over earlier ones."""
    environment = os.environ if environment is None else environment
    variables = {**(earlier or {}), **environment}
    # Compose takes any bytes here, and most variables have nothing to do with GPUs.
    text = read_text(file, UnusableFile, FILE_BYTES, errors="replace") if os.path.isfile(file) else ""
    characters = 0
    for setting in _SETTING.finditer(text):
        name, literal, quoted, plain = setting.groups()
        plain = re.split(r"[ \t]#", plain or "")[0].rstrip(" \t")
        try:
            if name not in environment:
                variables[name] = literal or expand(quoted or plain, variables)
                characters += len(variables[name])
            if characters > FILE_BYTES:
                raise ValueError(f"takes the file over the limit of {size_text(FILE_BYTES)}, with its variables put in")
        except ValueError as error:
            line = text.count("\n", 0, setting.start()) + 1
            raise MalformedFile(f"{file}:{line}: {name} {error}") from None
    return variables


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Raises ValueError."""
    if text.count("$") > 200:
        raise ValueError("has too many variables")
    use = _USE.search(text)
    if not use:
        return text
    if use["dollar"]:
        value = "$"
        end = use.end()
    elif use["bare"]:
        value = variables.get(use["bare"], "")
        end = use.end()
    else:
        brace = _closing_brace(text, use.end())
        if brace is None or not use["name"]:
            raise ValueError("has a ${ that is not ${NAME}, ${NAME:-default} or the like")
        value = _substitute(use["name"], use["sign"], text[use.end() : brace], variables)
        end = brace + 1
    expanded = text[: use.start()] + value + expand(text[end:], variables)
    if len(expanded) > FILE_BYTES:  # Each line of a .env file can double it.
        raise ValueError(f"grows too long, over the limit of {size_text(FILE_BYTES)}")
    return expanded


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for position in range(start, len(text)):
        if text[position] == "{":
            depth += 1
        elif text[position] == "}":
            depth -= 1
        if depth == 0:
            return position
    return None


def _substitute(name: str, sign: str, word: str, variables: Mapping[str, str]) -> str:
    """As a shell expands ${NAME:-word}. With the colon, an empty variable counts as unset."""
    value = variables.get(name, "")
    is_set = bool(value) if ":" in sign else name in variables
    if sign.endswith("?") and not is_set:
        raise ValueError(f"needs the variable {name}: {word or 'set it'}")
    if sign.endswith("-") and not is_set:
        return expand(word, variables)
    if sign.endswith("+") and is_set:
        return expand(word, variables)
    return value
