"""Injection, which is a drill: the value stands in for the real one for a minute from now, whatever its time."""

from hostengine.core.fields import Value, named
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import EntityGroup, name_of
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import read_text, require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.dcgm.values import FP64_BLANK, INT64_BLANK, FieldType, is_served, type_of
from hostengine.services.samples import NewInjection

DOUBLE_BIT_IN_MEMORY = named("ECC_DBE_VOL_DEV")
DOUBLE_BIT_TOTAL = named("ECC_DBE_VOL_TOTAL")


@command(DcgmModule.CORE, 27, {"dcgm_core_msg_inject_field_value_v1": 1}, result="iv.cmdRet")
async def inject(session: Session, request: Request) -> None:
    asked = request.message.iv
    given = asked.fieldValue
    require_version(given, 1)
    gpu = name_of(asked.entityGroupId, asked.entityId)
    if asked.entityGroupId != EntityGroup.GPU or not is_served(given.fieldId):
        raise Failure(Status.NOT_SUPPORTED)
    new = NewInjection.of(value=_value(given))
    await session.services.samples.inject(session.caller, gpu, given.fieldId, new)
    if given.fieldId == DOUBLE_BIT_IN_MEMORY:  # DCGM's policy goes by that field, and ours by the total.
        await session.services.samples.inject(session.caller, gpu, DOUBLE_BIT_TOTAL, new)


def _value(given: Struct) -> Value:
    kind = type_of(given.fieldId)
    if given.fieldType != kind or kind is FieldType.BINARY:
        raise Failure(Status.BADPARAM)
    if kind is FieldType.STRING:
        return read_text(given.value, "str")
    if kind is FieldType.DOUBLE:
        return _unless_blank(given.value.dbl, FP64_BLANK)
    return _unless_blank(given.value.i64, INT64_BLANK)


def _unless_blank(number: float, first_blank: float) -> float:
    """A rule would take a blank for a huge number."""
    if number >= first_blank:
        raise Failure(Status.BADPARAM)
    return number
