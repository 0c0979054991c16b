"""Reads parameters by model from a file like DCGM's diag-skus.yaml."""

import re
from collections.abc import Iterator

from dcgmi_py import yaml_file
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.text import read_text
from dcgmi_py.yaml_file import UnusableFile, Value

MAX_KEYS = 1024  # For one model. With YAML's aliases, a small file could otherwise hold billions.
MAX_MODELS = 1024


def read_models(path: str) -> dict[str, dict[str, str]]:
    """By PCI device id, which the subsystem's may follow. As in DCGM, a later entry adds to an earlier one."""
    try:
        return parse_models(read_text(path, UnusableFile, errors="replace", waits_for_pipe=True), str(path))
    except UnusableFile as error:
        raise Failure(Exit.BAD_USAGE, str(error)) from None


def parse_models(text: str, file_name: str) -> dict[str, dict[str, str]]:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # From an example that was copied off a web page.
    return _models(yaml_file.parse(text, file_name).get("skus"))


def _models(skus: Value) -> dict[str, dict[str, str]]:
    entries = skus.entries()
    if not 0 < len(entries) <= MAX_MODELS:
        raise skus.malformed(f"must be a list, with entries for 1 to {MAX_MODELS} models")
    models: dict[str, dict[str, str]] = {}
    for entry in entries:
        parameters = models.setdefault(_device_id(entry.get("id")), {})
        tests = {key: value for key, value in entry.members().items() if key not in ("id", "name")}
        for count, (name, value) in enumerate(_flatten(tests)):
            if count >= MAX_KEYS:
                raise entry.malformed(f"is over the limit of {MAX_KEYS} keys")
            parameters[name] = value
    return models


def _device_id(value: Value) -> str:
    match = re.fullmatch("(?:0x)?((?:[0-9a-f]{4}){1,2})", value.text().lower())
    if not match:
        raise value.malformed("must be four hex digits, or eight with the subsystem")
    return match[1]


def _flatten(members: dict[str, Value], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Keys become TEST.PARAMETER or TEST.SUBTEST.PARAMETER."""
    for name, value in members.items():
        if value.has_shape("mapping") and not value.members():
            yield prefix + name, ""
        elif value.has_shape("mapping") and prefix.count(".") < 2:
            yield from _flatten(value.members(), f"{prefix}{name}.")
        else:
            yield prefix + name, value.text()
