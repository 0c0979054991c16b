"""Injection, which is a drill: the value stands in for the real one for a minute from now, whatever its time."""

from hostengine.core.fields import Value
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import EntityGroup, name_of
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import read_text, require_version
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.dcgm.values import FieldType, is_served, type_of
from hostengine.services.samples import NewInjection


@command(DcgmModule.CORE, 27, {"dcgm_core_msg_inject_field_value_v1": 1}, result="iv.cmdRet")
async def inject(session: Session, request: Request) -> None:
    asked = request.message.iv
    given = asked.fieldValue
    require_version(given, 1)
    gpu = name_of(asked.entityGroupId, asked.entityId)
    if asked.entityGroupId != EntityGroup.GPU or not is_served(given.fieldId):
        raise Failure(Status.NOT_SUPPORTED)
    await session.services.samples.inject(session.caller, gpu, given.fieldId, NewInjection.of(value=_value(given)))


def _value(given: Struct) -> Value:
    kind = type_of(given.fieldId)
    if given.fieldType != kind or kind is FieldType.BINARY:
        raise Failure(Status.BADPARAM)
    if kind is FieldType.STRING:
        return read_text(given.value, "str")
    return float(given.value.dbl) if kind is FieldType.DOUBLE else int(given.value.i64)
