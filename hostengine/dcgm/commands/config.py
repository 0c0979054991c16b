"""The GPUs' settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal, SettingRefusal
from hostengine.core.fields import named
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import EntityGroup, members_of, our_group
from hostengine.dcgm.layouts import Struct, layout, version_word
from hostengine.dcgm.members import fill
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status, status_of
from hostengine.dcgm.values import INT32_BLANK, STATUS_OF_REASON, Blank, blank_of
from hostengine.services.config import NewSettings

TARGET, CURRENT = range(2)
LIMIT_OF_EACH, BUDGET_OF_GROUP = range(2)
COMPUTE_MODES = ("default", "prohibited", "exclusive_process")
NO_FIELD = 0
SYNC_BOOST = 91
POWER_PROFILES = named("BOARD_POWER_PROFILE_REQUESTED_MASK")
FIELD_OF_SETTING = {
    "ecc_mode": named("ECC_MODE"),
    "power_limit_w": named("POWER_MGMT_LIMIT"),
    "application_clocks_mhz": named("APP_SM_CLOCK"),
    "compute_mode": named("COMPUTE_MODE"),
}


class Error(NamedTuple):
    """It can be assigned to a `dcgm_config_status_t`."""

    gpu: int
    status: Status
    field: int


@command(DcgmModule.CONFIG, 1, {"dcgm_config_msg_get_v1": 1})
async def get_config(session: Session, request: Request) -> None:
    message = request.message
    message.numConfigs = 0
    with _listing_refusal(message):
        if message.reqType not in (TARGET, CURRENT):
            raise Failure(Status.BADPARAM)
        views = await session.services.config.get_group_config(session.caller, our_group(message.groupId))
    message.numConfigs = fill(message.configs, [_as_struct(view, message.reqType) for view in views])
    if message.reqType == CURRENT:
        _fail_if_any(message, [error for view in views if (error := _why_unread(view))])


@command(DcgmModule.CONFIG, 2, {"dcgm_config_msg_set_v1": 1})
async def set_config(session: Session, request: Request) -> None:
    message = request.message
    config = message.config
    with _listing_refusal(message):
        if config.version != version_word("dcgmConfig_v2", 2):
            raise Failure(Status.VER_MISMATCH)
        _fail_if_any(message, list(_unsupported(config)))
        gpus = [pair for pair in await members_of(session, message.groupId) if pair.group is EntityGroup.GPU]
        new = _settings_in(config, len(gpus))
        if new == NewSettings():
            if config.perfState.syncBoost == 0:  # To turn it off was all that was asked.
                _fail_if_any(message, [Error(INT32_BLANK, Status.NOT_SUPPORTED, SYNC_BOOST)])
            return
        views = await session.services.config.set_config(session.caller, our_group(message.groupId), new)
    if new.ecc_mode is not None:
        _fail_if_any(message, _awaiting_reset(views))


@command(DcgmModule.CONFIG, 3, {"dcgm_config_msg_enforce_group_v1": 1})
async def enforce_config(session: Session, request: Request) -> None:
    with _listing_refusal(request.message):
        try:
            views = await session.services.config.enforce_config(session.caller, our_group(request.message.groupId))
        except Refusal as refusal:
            if refusal.code is not Code.NOT_CONFIGURED:
                raise
            return  # As DCGM does. A prolog may enforce before any target has been set.
    _fail_if_any(request.message, _awaiting_reset([view for view in views if view["target"]["ecc_mode"] is not None]))


@contextmanager
def _listing_refusal(message: Struct) -> Iterator[None]:
    """A change is made on all GPUs or on none, so the list has only what stopped it."""
    message.numStatuses = 0
    try:
        yield
    except Refusal as refusal:
        error = Error(INT32_BLANK, status_of(refusal), NO_FIELD)
        if isinstance(refusal, SettingRefusal):
            error = error._replace(gpu=refusal.gpu, field=FIELD_OF_SETTING.get(refusal.setting, NO_FIELD))
        message.numStatuses = fill(message.statuses, [error])
        raise


def _fail_if_any(message: Struct, errors: Sequence[Error]) -> None:
    if errors:
        message.numStatuses = fill(message.statuses, errors)
        statuses = {error.status for error in errors}
        raise Failure(statuses.pop() if len(statuses) == 1 else Status.GENERIC_ERROR)


def _unsupported(config: Struct) -> Iterator[Error]:
    """Zeros ask for neither, and are what a client's fresh struct has."""
    if _given(config.perfState.syncBoost):
        yield Error(INT32_BLANK, Status.NOT_SUPPORTED, SYNC_BOOST)
    if any(word not in (0, INT32_BLANK) for word in config.workloadPowerProfiles):
        yield Error(INT32_BLANK, Status.NOT_SUPPORTED, POWER_PROFILES)


def _settings_in(config: Struct, gpus: int) -> NewSettings:
    ecc = _given(config.eccMode)
    mode = _given(config.computeMode)
    watts = _given(config.powerLimit.val)
    clocks = [_given(config.perfState.targetClocks.memClock), _given(config.perfState.targetClocks.smClock)]
    if ecc not in (None, 0, 1):
        raise Refusal(Code.INVALID, f"the ECC mode must be 0 or 1, not {ecc}")
    if mode is not None and mode >= len(COMPUTE_MODES):
        raise Refusal(Code.INVALID, f"the compute mode must be 0, 1 or 2, not {mode}")
    if clocks.count(None) == 1:
        raise Refusal(Code.INVALID, "application clocks need both the memory's and the SMs'")
    if watts is not None and config.powerLimit.type != LIMIT_OF_EACH:
        if config.powerLimit.type != BUDGET_OF_GROUP:
            raise Refusal(Code.INVALID, f"the power limit's type must be 0 or 1, not {config.powerLimit.type}")
        watts //= max(gpus, 1)
    return NewSettings.of(
        ecc_mode=None if ecc is None else bool(ecc),
        compute_mode=None if mode is None else COMPUTE_MODES[mode],
        power_limit_w=watts,
        application_clocks_mhz=None if None in clocks else clocks,
    )


def _given(number: int) -> int | None:
    return None if number >= INT32_BLANK else number


def _awaiting_reset(views: Sequence[types.Config]) -> list[Error]:
    field = FIELD_OF_SETTING["ecc_mode"]
    return [Error(view["gpu"], Status.RESET_REQUIRED, field) for view in views if view["reset_required"]]


def _why_unread(view: types.Config) -> Error | None:
    for name, field in FIELD_OF_SETTING.items():
        status = cast(Mapping[str | None, Status], STATUS_OF_REASON).get(view["missing"].get(name))
        if status:
            return Error(view["gpu"], status, field)
    return None


def _as_struct(view: types.Config, which: int) -> Struct:
    settings = cast(Mapping[str, Any], view["current"] if which == CURRENT else view["target"])
    reasons = view["missing"] if which == CURRENT else {}
    blanks = {name: INT32_BLANK + blank_of(reasons.get(name)) for name in FIELD_OF_SETTING}
    unsupported = INT32_BLANK + (Blank.NOT_SUPPORTED if which == CURRENT else Blank.PLAIN)
    ecc = settings["ecc_mode"]
    mode = settings["compute_mode"]
    watts = settings["power_limit_w"]
    clocks = settings["application_clocks_mhz"] or [blanks["application_clocks_mhz"]] * 2

    config = layout("dcgmConfig_v2")(version_word("dcgmConfig_v2", 2), view["gpu"])
    config.eccMode = blanks["ecc_mode"] if ecc is None else ecc
    config.computeMode = blanks["compute_mode"] if mode is None else COMPUTE_MODES.index(mode)
    config.powerLimit = (LIMIT_OF_EACH, blanks["power_limit_w"] if watts is None else round(watts))
    config.perfState = (unsupported, (version_word("dcgmClockSet_v1", 1), *map(int, clocks)))
    config.workloadPowerProfiles[:] = [unsupported] * len(config.workloadPowerProfiles)
    return config
