"""The JSON of the REST API. The engine builds its answers and its OpenAPI document from these same types."""

import sys
from typing import Literal

if sys.version_info >= (3, 12):
    from typing import TypedDict
else:
    from typing_extensions import TypedDict  # The engine's pydantic refuses 3.11's own.

Value = int | float | str


class Error(TypedDict):
    code: str
    message: str


class Driver(TypedDict):
    state: Literal["attached", "detached", "waiting", "hung"]
    version: str | None
    reason: str | None


class Gpu(TypedDict):
    """`index` and `minor` are null while it is detached, and `uuid` until NVML has opened it."""

    id: int
    uuid: str | None
    pci_bus_id: str
    index: int | None
    minor: int | None
    name: str | None
    state: Literal["ok", "detached", "lost", "hung"]
    reason: str | None


class Slot(TypedDict):
    """A PCI slot that holds or held a GPU. `id` and `uuid` are those of the last one that NVML saw there."""

    pci_bus_id: str
    present: bool
    driver: str | None
    id: int | None
    uuid: str | None


class Problem(TypedDict):
    kind: str
    message: str
    pci_bus_id: str | None


class Node(TypedDict):
    hostname: str
    engine_version: str
    simulated: bool
    expected_gpus: int
    missing_gpus: int
    problems: list[Problem]
    storage_error: str | None
    damaged_files: list[str]


class Group(TypedDict):
    """`entities` are attached. `pending` wait for the driver, and go by UUID where they have no id."""

    id: int
    name: str
    entities: list[str]
    pending: list[str]


class Field(TypedDict):
    id: int
    name: str
    older_names: list[str]
    tag: str
    type: str
    unit: str
    help: str


class FieldGroup(TypedDict):
    id: int
    name: str
    fields: list[int]


class Watch(TypedDict):
    id: int
    group: int
    fields: list[int]
    interval_s: float
    max_age_s: float


class Sample(TypedDict):
    time: float
    value: Value


class Reading(TypedDict):
    """Either a value, or the reason why there is none."""

    field: int
    value: Value | None
    reason: str | None


class Row(TypedDict):
    gpu: int
    uuid: str | None
    readings: list[Reading]


class Round(TypedDict):
    """The newest values of `fields`, with a row for each attached GPU."""

    time: float
    fields: list[int]
    rows: list[Row]


class Event(TypedDict):
    """`gpu` is the id that the GPU had at the time: ids are given afresh at each `engine_started`."""

    seq: int
    time: float
    kind: str
    gpu: int | None
    uuid: str | None
    message: str
    data: dict[str, str | int | None]
