"""A value as clients see it."""

from dcgmi_py.types import Reading
from hostengine.core.fields import Missing, Value


def reading(field: int, value: Value, is_injected: bool = False) -> Reading:
    if isinstance(value, Missing):
        return Reading(field=field, value=None, reason=value)
    found = Reading(field=field, value=value, reason=None)
    return found | {"injected": True} if is_injected else found
