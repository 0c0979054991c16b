"""DCGM's structs, from the tables in this folder. A row has a struct's name, its size and its members, as in C.

Names are those of DCGM's headers. One that ends in `@3.3` is that release's, where a later one differs under the same
name. A union is a row whose members are joined by ` | `.
"""

import csv
import ctypes
import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

Struct = Any  # Its members are known only from the tables.

SCALARS: dict[str, Any] = {
    "char": ctypes.c_char,
    "u8": ctypes.c_uint8,
    "i16": ctypes.c_int16,
    "u16": ctypes.c_uint16,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "f64": ctypes.c_double,
}
_MEMBER = re.compile(r"(?P<type>\S+) (?P<name>\w+)(?P<lengths>(?:\[\d+\])*)")


class Row(NamedTuple):
    size: int
    members: str


@cache
def rows() -> dict[str, Row]:
    tables = (each for each in files(__name__).iterdir() if each.name.endswith(".csv"))
    records = (record for table in tables for record in csv.DictReader(table.read_text().splitlines()))
    return {record["struct"]: Row(int(record["size"]), record["members"]) for record in records}


@cache
def layout(name: str, without_last: bool = False) -> Struct:
    """The ctypes class. A message may leave out the unused end of its last member, which is then handled apart."""
    text = rows()[name].members
    base = ctypes.Union if " | " in text else ctypes.Structure
    members = [_member(each) for each in re.split(r", | \| ", text)]
    if without_last:
        last, kind = members.pop()
        if issubclass(kind, ctypes.Structure):  # The buffer is at the end of that.
            members.append((last, layout(kind.__name__, without_last=True)))
    return type(name, (base,), {"_fields_": members})


def version_word(name: str, number: int) -> int:
    return rows()[name].size | number << 24


def _member(text: str) -> tuple[str, Any]:
    match = _MEMBER.fullmatch(text)
    assert match, text
    kind = SCALARS.get(match["type"]) or layout(match["type"])
    for length in reversed(re.findall(r"\d+", match["lengths"])):
        kind = kind * int(length)
    return match["name"], kind
