"""What the web configuration and dcgm-exporter's YAML file have in common: their reading, and Go's durations."""

import re
from collections.abc import Collection
from pathlib import Path

from dcgmi_py import yaml_file
from dcgmi_py.text import read_text
from dcgmi_py.yaml_file import MalformedFile, UnusableFile, Value
from hostengine.core.errors import closest, quoted

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}

_AMOUNT = rf"([0-9]{{1,20}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(UNIT_SECONDS)})"


def read_yaml(path: Path) -> Value:
    """Raises UnusableFile."""
    return yaml_file.parse(read_text(path, UnusableFile, errors="replace"), str(path))


def seconds(duration: str) -> float:
    """From Go's form, such as 1m30s."""
    if duration != "0" and not re.fullmatch(f"(?:{_AMOUNT})+", duration):
        raise ValueError(f"{quoted(duration)} is not a time with its unit, such as 500ms or 1m30s")
    return sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(_AMOUNT, duration))


def unknown_key(section: Value, key: str, known: Collection[str]) -> MalformedFile:
    likely = closest(key, known)
    advice = f"did you mean {likely}?" if likely else f"it takes {', '.join(known)}"
    place = section.get(key).place
    return MalformedFile(f"{place}: {quoted(key)} is not supported in {section.name or 'the file'}: {advice}")
