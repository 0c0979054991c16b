"""Injected values. One stands in for the real value for a while, is marked wherever it shows, and is never stored."""

from hostengine.core import limits
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.core.fields import XID, Field, Value
from hostengine.core.inventory import Gpu
from hostengine.core.names import require_attached
from hostengine.core.node import Node
from hostengine.core.xids import Raised, Sighting, xid_notice


def inject(node: Node, gpu: Gpu, field: Field, given: Value, duration_s: float, now: float) -> None:
    require_attached([gpu])
    require_range("duration_s", duration_s, 1, limits.INJECTION_S)
    value = _convert(field, given)
    node.injections.setdefault(gpu.entity, {})[field.id] = (value, now + duration_s)
    node.injected_at[gpu.entity, field.id] = now
    text = f"has the injected value {value!r} for {field.name}, for {duration_s:g} s"
    node.notices.append(gpu.notice("value_injected", text, field=field.id, value=value, duration_s=duration_s))
    if field is XID:
        sighting = Sighting(gpu.binding.bus_id, now, int(value), "injected")
        node.notices.append(xid_notice(gpu, sighting, now))
        node.raise_xid(Raised(gpu, sighting), now)


def remove_all(node: Node) -> None:
    drilled = map(node.describe, node.injections)
    node.notices += [each.notice("injections_removed", "has its real values again") for each in drilled]
    node.injections = {}


def _convert(field: Field, given: Value) -> Value:
    if not field.is_numeric:
        if not str(given).isprintable() or len(str(given)) > limits.NAME_LENGTH:
            raise Refusal(Code.INVALID, f"{field.name} takes at most {limits.NAME_LENGTH} printable characters")
        return str(given)
    try:
        value = _parse_number(given) if isinstance(given, str) else given
    except ValueError:
        raise Refusal(Code.INVALID, f"{field.name} takes a number, not {quoted(given)}") from None
    require_range(field.name, value, field.low, field.high)
    if field.type == "int" and value != int(value):
        raise Refusal(Code.INVALID, f"{field.name} takes a whole number, not {quoted(given)}")
    return int(value) if field.type == "int" else float(value)


def _parse_number(text: str) -> float:
    try:
        return int(text, 0)  # A bit mask may come in hexadecimal.
    except ValueError:
        return float(text)
