"""Reads the YAML and JSON files of Docker, Compose and CDI as those programs do. All raise UnusableFile."""

import json
from pathlib import Path

from dcgmi_py.doctor.host import FILE_BYTES
from dcgmi_py.text import read_text
from dcgmi_py.yaml_file import MalformedFile, UnusableFile, Value, only_document, parse_all


def read(path: Path) -> Value:
    return only_document(read_all(path))


def read_all(path: Path) -> list[Value]:
    """CDI and Compose read even a .json file as YAML, which allows more."""
    return _parse(read_text(path, UnusableFile, FILE_BYTES, waits_for_pipe=True), path)


def read_json(path: Path) -> Value:
    """As Docker reads it: strict JSON, whose strings may have any bytes."""
    text = read_text(path, UnusableFile, FILE_BYTES, errors="replace", waits_for_pipe=True)
    try:
        json.loads(text if text.strip() else "{}", parse_int=str)
    except json.JSONDecodeError as error:
        raise MalformedFile(f"{path}:{error.lineno}:{error.colno}: {error.msg}") from None
    except RecursionError:
        raise MalformedFile(f"{path}: it is nested too deeply") from None
    return only_document(_parse(text, path))


def _parse(text: str, path: Path) -> list[Value]:
    if path.suffix == ".json":
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    return parse_all(text, str(path))
