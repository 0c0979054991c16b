"""What NVML tells of a GPU that is more than one value. Each is a row of the field table that clients cannot name."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Link(NamedTuple):
    number: int
    is_up: bool | None  # None if it could not be read.
    remote: str | None = None  # The bus id at its other end.
    is_switched: bool = False  # That end is an NVSwitch.


class Place(NamedTuple):
    cpus: tuple[int, ...] | None
    paths: Mapping[str, str]  # By the peer's bus id: one of PATHS.
    nvlink_status: Mapping[str, int] = {}  # Likewise: NVML's word on reaching it over NVLink.


PATHS = ("board", "single", "multiple", "hostbridge", "cpu", "system")  # Nearest first.


class ComputeSlice(NamedTuple):
    nvml_id: int
    profile: str
    uuid: str
    position: int  # Among the GPU's MIG devices.


class GpuSlice(NamedTuple):
    nvml_id: int
    profile: str
    compute: tuple[ComputeSlice, ...] = ()
    start: int | None = None  # Its first memory slice, which only root is told.

    @property
    def key(self) -> str:
        """NVML uses its ids again, so an instance of another size under the same id is another instance."""
        return f"{self.nvml_id}:{self.profile}"


class Layout(NamedTuple):
    capacity: int = 0  # MIG devices. Zero while MIG is off.
    slices: tuple[GpuSlice, ...] = ()


class NvmlProcess(NamedTuple):
    pid: int
    memory_bytes: int | None
    sm_percent: int | None
    memory_percent: int | None
    instance: int | None = None  # NVML's id of its GPU instance.
    is_graphics_only: bool = False


class ThermalLimits(NamedTuple):
    """Degrees of margin, as in DCGM_FI_DEV_GPU_TEMP_LIMIT. A limit is reached when the margin has fallen to it."""

    shutdown: int | None
    slowdown: int | None
    gpu_max: int | None
    memory_max: int | None


class Record(Generic[T]):
    """The id of a row, and the type of its value."""

    def __init__(self, field: int) -> None:
        self.id = field


PLACE = Record[Place](60)
LINKS = Record[tuple[Link, ...]](61)
LAYOUT = Record[Layout](75)
PROCESSES = Record[tuple[NvmlProcess, ...]](221)
THERMAL_LIMITS = Record[ThermalLimits](8001)
CC_READY = Record[bool](8002)
LICENSED = Record[bool](8003)
REPAIRS_PENDING = Record[Sequence[int]](8005)
