"""Every field, by its id and its names: the rows of the field table, and those that collectors declare."""

from collections.abc import Iterable
from functools import cache

from hostengine.core.errors import Code, Refusal, closest, quoted
from hostengine.core.field_table import INT64_MAX as INT64_MAX
from hostengine.core.field_table import XID_FIELD, all_rows, metric_name
from hostengine.core.field_table import Field as Field
from hostengine.core.field_table import Kind as Kind
from hostengine.core.field_table import Missing as Missing
from hostengine.core.field_table import Value as Value

FIELDS = {field.id: field for field in all_rows()}
PUBLIC_FIELDS = [field for field in FIELDS.values() if field.type != "record"]  # Of GPUs.
_BY_NAME = {name.upper(): field for field in PUBLIC_FIELDS for name in (str(field.id), field.name, *field.older_names)}


def declare_field(
    number: int,
    name: str,
    tag: str,
    kind: str,
    help: str,
    *,
    type: str = "int",
    unit: str = "",
    low: int = 0,
    older_names: tuple[str, ...] = (),
    keeps_best: bool = False,
) -> int:
    """Add DCGM_FI_DEV_<name> for a collector's kind of entity, and return its id. CONTRIBUTING.md has the types."""
    if not name.startswith("DCGM_FI_"):  # A few of DCGM's names have no DEV.
        name = f"DCGM_FI_DEV_{name}"
    if number in FIELDS or name in _BY_NAME:
        raise ValueError(f"there is already a field {number} or {name}")
    FIELDS[number] = Field(
        id=number,
        name=name,
        older_names=older_names,
        tag=tag,
        type=type,
        unit=unit,
        low=low,
        high=INT64_MAX,
        ceiling="",
        kind=Kind.POLLED,
        kinds=(kind,),
        source="",
        multiplier=1,
        divisor=1,
        help=help,
        metric=metric_name(name, older_names),
        keeps_best=keeps_best,
    )
    fields_of_kind.cache_clear()
    if type != "record":
        _BY_NAME.update(dict.fromkeys((str(number), name, *older_names), FIELDS[number]))
    return number


def all_fields() -> list[Field]:
    """The public fields of every kind of entity."""
    return [field for field in FIELDS.values() if field.type != "record"]


@cache
def fields_of_kind(kind: str) -> list[Field]:
    return [field for field in FIELDS.values() if kind in field.kinds]


def find_field(name: int | str) -> Field:
    """Look a field up by its id or any of its names, in any letter case."""
    key = str(name).strip().upper()
    if key in _BY_NAME:
        return _BY_NAME[key]
    tagged = next((field.name for field in all_fields() if field.tag == key), None)
    likely = None if key.isdigit() else tagged or closest(key, _BY_NAME)
    advice = f"did you mean {likely}?" if likely else "`dcgmi_py fields` lists the fields that this engine has"
    raise Refusal(Code.UNKNOWN_FIELD, f"unknown field {quoted(name)}: {advice}")


def field_ids(names: Iterable[int | str]) -> tuple[int, ...]:
    """The ids of these fields, in order, each once."""
    return tuple(dict.fromkeys(find_field(name).id for name in names))


def named(name: str) -> int:
    """The id of DCGM_FI_DEV_<name>."""
    return find_field(f"DCGM_FI_DEV_{name}").id


XID = FIELDS[XID_FIELD]
