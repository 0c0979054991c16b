"""Whether a GPU can take work, however healthy it is, and whether it has some already."""

from typing import cast

from hostengine.core import occupancy
from hostengine.core.fields import Missing, named
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.modules.topology.paths import Values

COMPUTE_MODE = named("COMPUTE_MODE")
FREE = named("FB_FREE")
RESERVED = named("FB_RESERVED")
FIELDS = (COMPUTE_MODE, FREE, RESERVED, *occupancy.FIELDS)

PROHIBITED = 1
EXCLUSIVE_PROCESS = 2
VGPU_HOSTS = (3, 4)
MIN_FREE_MIB = 256  # A CUDA context alone takes about this much.


def why_unknown(values: Values) -> str | None:
    for field, name in ((COMPUTE_MODE, "compute mode"), (occupancy.MIG, "MIG mode")):
        if isinstance(values[field], Missing) and values[field] is not Missing.NOT_SUPPORTED:
            return f"its {name} is unknown ({values[field]})"
    return None


def why_closed(values: Values) -> str | None:
    if values[occupancy.MIG] == 1:
        return "it is divided by MIG"
    if values[occupancy.VIRTUAL_MODE] in VGPU_HOSTS:
        return "it hosts vGPUs"
    if values[COMPUTE_MODE] == PROHIBITED:
        return "its compute mode is prohibited"
    return None


def why_full(values: Values, is_claimed: bool = False) -> str | None:
    """`is_claimed` says that a command has been given the GPU, which it may not have opened yet."""
    if values[COMPUTE_MODE] == EXCLUSIVE_PROCESS:
        use = why_busy(values, is_claimed)
        if use:
            return f"its compute mode is exclusive_process, and {use}"
    free = values[FREE]
    if not isinstance(free, str) and free < MIN_FREE_MIB:
        return f"only {free:.0f} MiB of its memory are free"
    return None


def why_too_small(values: Values, wanted_mib: int) -> str | None:
    """Whether that much would not be free even with nothing on it."""
    if not wanted_mib:
        return None
    if values[FREE] is Missing.NOT_SUPPORTED:
        return "it does not report its free memory"
    usable = _usable_mib(values)
    return f"it has only {usable:.0f} MiB of memory" if usable is not None and usable < wanted_mib else None


def why_short_of_memory(values: Values, wanted_mib: int, promised_mib: int) -> str | None:
    if not wanted_mib:
        return None
    free = values[FREE]
    if isinstance(free, str):
        return f"its free memory is unknown ({free})"
    if free < wanted_mib:
        return f"only {free:.0f} MiB of its memory are free"
    if (_usable_mib(values) or free) - promised_mib < wanted_mib:
        return f"those who share it have asked for {promised_mib} MiB of its memory"
    return None


def _usable_mib(values: Values) -> float | None:
    total = values[occupancy.TOTAL]
    reserved = values[RESERVED]
    if isinstance(total, str):
        return None
    return total if isinstance(reserved, str) else total - reserved


def why_busy(values: Values, is_claimed: bool = False) -> str | None:
    """What cannot be seen to be free is busy. A display with little memory is no job."""
    if is_claimed:
        return "another command has it"
    processes = cast(tuple[NvmlProcess, ...] | Missing, values[PROCESSES.id])
    if isinstance(processes, Missing):
        return f"its processes are unknown ({processes})"
    if not all(process.is_graphics_only for process in processes):
        return "it has a process"
    if values[occupancy.VIRTUAL_MODE] in occupancy.VGPU_MODES or occupancy.is_joined_to_cpu(values):
        return None  # There an idle GPU shows used memory too.
    used = values[occupancy.USED]
    if isinstance(used, str):
        return None if used is Missing.NOT_SUPPORTED else f"its use of memory is unknown ({used})"
    return f"{used:.0f} MiB of its memory are in use" if used > _idle_mib(values) else None


def _idle_mib(values: Values) -> float:
    """A driver that does not report its own reserve counts that as used."""
    total = values[occupancy.TOTAL]
    if isinstance(values[RESERVED], str) and not isinstance(total, str):
        return max(occupancy.SLACK_MIB, occupancy.SLACK_SHARE * total)
    return occupancy.SLACK_MIB
