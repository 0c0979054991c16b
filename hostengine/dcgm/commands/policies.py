"""Policies, and the notifications of their violations."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from dcgmi_py import types
from hostengine.core.definitions import ALL_GPUS
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import EntityGroup, members_of, our_group
from hostengine.dcgm.framing import Kind, frame
from hostengine.dcgm.layouts import Struct, layout, version_word
from hostengine.dcgm.members import fill
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.dcgm.values import INT32_BLANK, microseconds
from hostengine.rules.gpu import RETIRED_DBE, RETIRED_SBE
from hostengine.services.violations import Violation, ViolationStream

# A condition's place is its bit in a mask, and its index in `parms`.
CONDITIONS = (
    "double_bit_ecc",
    "pcie_replays",
    "max_retired_pages",
    "max_temperature_c",
    "max_power_w",
    "nvlink_errors",
    "xid",
)
WITH_LIMIT = ("max_retired_pages", "max_temperature_c", "max_power_w")
LIMIT_TAG = 1
RESET = 1  # Among the actions.
MANUAL = 1  # Among the modes.
DEVICE_MEMORY = 2  # Among the locations of an ECC error.


class Registrations(dict[ViolationStream, tuple[int, asyncio.Task[None]]]):
    """A client's streams, each with the id of its request and the task that sends from it."""


@command(DcgmModule.POLICY, 1, {"dcgm_policy_msg_get_policies_v2": 2})
async def get_policies(session: Session, request: Request) -> None:
    message = request.message
    gpus = [pair for pair in await members_of(session, message.groupId) if pair.group is EntityGroup.GPU]
    if not gpus:
        raise Failure(Status.NOT_CONFIGURED)
    own, of_all = await _policies_over(session, our_group(message.groupId))
    message.numPolicies = fill(message.policies, [_as_struct(own if own["conditions"] else of_all)] * len(gpus))


@command(DcgmModule.POLICY, 2, {"dcgm_policy_msg_set_policy_v1": 1})
async def set_policy(session: Session, request: Request) -> None:
    asked = request.message.policy
    if asked.version != version_word("dcgmPolicy_v1", 1):
        raise Failure(Status.VER_MISMATCH)
    if asked.action > RESET:
        raise Failure(Status.BADPARAM)
    if asked.validation:
        raise Refusal(Code.NOT_SUPPORTED, "a policy cannot have a validation, which DCGM stores and never runs")
    conditions = {
        name: asked.parms[CONDITIONS.index(name)].val.llval if name in WITH_LIMIT else True
        for name in _conditions_in(asked.condition)
    }
    group = our_group(request.message.groupId)
    resets = asked.action == RESET
    try:
        await session.services.policies.amend_policy(session.caller, group, cast(types.Conditions, conditions), resets)
    except Refusal as refusal:
        if refusal.code not in (Code.UNAUTHORIZED, Code.CONFLICT) or not conditions:
            raise
        # Listeners set before they register, so it is enough that a policy which they may not change has it all.
        if not any(_covers(policy, conditions, resets) for policy in await _policies_over(session, group)):
            raise


@command(DcgmModule.POLICY, 3, {"dcgm_policy_msg_register_v1": 1})
async def register_for_violations(session: Session, request: Request) -> None:
    conditions = _conditions_in(request.message.condition & (2 ** len(CONDITIONS) - 1))
    if not conditions:
        raise Failure(Status.BADPARAM)
    group = our_group(request.message.groupId)
    stream = await session.services.policies.stream_violations(session.caller, group, conditions)
    session.state(Registrations)[stream] = (request.id, asyncio.create_task(_notify(session, request.id, stream)))


@command(DcgmModule.POLICY, 4, {"dcgm_policy_msg_unregister_v1": 1})
async def unregister_for_violations(session: Session, request: Request) -> None:
    """As in DCGM, this ends all of the client's registrations, whatever the group and the conditions."""
    await session.services.groups.get_group(session.caller, our_group(request.message.groupId))
    registrations = session.state(Registrations)
    for stream, (request_id, task) in registrations.items():
        stream.close()
        task.cancel()
        end = layout("dcgm_msg_request_notify_t")(request_id)
        session.send(frame(request_id, Kind.END_OF_NOTIFICATIONS, Status.OK, bytes(end)))
    registrations.clear()


def _conditions_in(mask: int) -> list[str]:
    if mask >> len(CONDITIONS):
        raise Failure(Status.BADPARAM)
    return [name for place, name in enumerate(CONDITIONS) if mask >> place & 1]


async def _policies_over(session: Session, group: int) -> list[types.Policy]:
    """The group's own, and that of all GPUs."""
    return [await session.services.policies.get_policy(session.caller, each) for each in (group, ALL_GPUS)]


def _resets(policy: types.Policy) -> bool:
    return any(action["type"] == "reset" for action in policy["actions"])


def _covers(policy: types.Policy, conditions: Mapping[str, object], resets: bool) -> bool:
    return conditions.items() <= policy["conditions"].items() and resets == _resets(policy)


def _as_struct(policy: types.Policy) -> Struct:
    struct = layout("dcgmPolicy_v1")(version=version_word("dcgmPolicy_v1", 1))
    struct.mode = MANUAL if policy["conditions"] else 0
    struct.action = RESET if _resets(policy) else 0
    conditions = cast(Mapping[str, Any], policy["conditions"])
    for place, name in enumerate(CONDITIONS):
        struct.parms[place].tag = LIMIT_TAG if name in WITH_LIMIT else 0
        if name in conditions:
            struct.condition |= 1 << place
            struct.parms[place].val.llval = round(conditions[name])
    return struct


async def _notify(session: Session, request_id: int, stream: ViolationStream) -> None:
    while violations := await stream.next():
        for violation in violations:
            session.send(frame(request_id, Kind.POLICY_NOTIFICATION, Status.OK, _notification(violation)))


def _notification(violation: Violation) -> bytes:
    response = layout("dcgmPolicyCallbackResponse_v2")(version_word("dcgmPolicyCallbackResponse_v2", 2))
    response.condition = 1 << CONDITIONS.index(violation.condition)
    response.gpuId = violation.gpu
    time = microseconds(violation.time)
    value = _number(violation.value)
    match violation.condition:
        case "double_bit_ecc":
            response.val.dbe = (time, DEVICE_MEMORY, value)
        case "pcie_replays":
            response.val.pci = (time, value)
        case "max_retired_pages":
            pages = [_number(violation.fields.get(field)) for field in (RETIRED_SBE, RETIRED_DBE)]
            response.val.mpr = (time, *pages)
        case "max_temperature_c":
            response.val.thermal = (time, value)
        case "max_power_w":
            response.val.power = (time, value)
        case "nvlink_errors":
            field = min(violation.fields)
            response.val.nvlink = (time, field, _number(violation.fields[field]))
        case "xid":
            response.val.xid = (time, value)
    return bytes(response)


def _number(value: float | None) -> int:
    return INT32_BLANK if value is None else min(round(value), INT32_BLANK - 1)
