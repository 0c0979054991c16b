"""The states of a GPU and of the driver, and the notices that tell of a change."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class GpuState(StrEnum):
    OK = "ok"
    DETACHED = "detached"
    LOST = "lost"
    HUNG = "hung"


class DriverState(StrEnum):
    ATTACHED = "attached"
    DETACHED = "detached"
    WAITING = "waiting"
    HUNG = "hung"


class DriverStatus(NamedTuple):
    state: DriverState
    reason: str | None = None
    version: str | None = None


STARTING = DriverStatus(DriverState.WAITING, "starting")


Detail = str | bool | int | float | None


class Notice(NamedTuple):
    """An event, before the journal gives it a number and a time."""

    kind: str
    message: str
    gpu: int | None = None
    uuid: str | None = None
    data: Mapping[str, Detail] = {}
