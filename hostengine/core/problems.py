"""Failures of the node as a whole: a missing GPU must not look like a healthy node."""

from typing import NamedTuple

from hostengine.core.definitions import Definitions
from hostengine.core.host import Host
from hostengine.core.states import STARTING, DriverState, DriverStatus

KINDS = ("slot_empty", "too_few_gpus", "driver_unusable", "host_unreadable", "library_mismatch", "reset_unfinished")


class Problem(NamedTuple):
    kind: str
    message: str
    bus_id: str | None = None
    missing: int = 0  # GPUs.


def find_problems(
    host: Host, definitions: Definitions, driver: DriverStatus, library_error: str | None, expected_gpus: int
) -> list[Problem]:
    problems = [
        Problem("slot_empty", f"slot {bus_id} held a GPU and is now empty", bus_id, missing=1)
        for bus_id in sorted(definitions.slots.keys() - host.cards.keys())
    ]
    problems += [
        Problem("reset_unfinished", f"the card at {bus_id} has not come back from its reset", bus_id, missing=1)
        for bus_id, reset in definitions.resets.items()
        if reset.is_overdue and host.cards.get(bus_id, "absent") is None
    ]
    if host.error:
        problems.append(Problem("host_unreadable", f"hotplug cannot be seen: {host.error}"))
    if definitions.is_latched:
        return problems
    bound = sum(name in ("nvidia", "vfio-pci") for name in host.cards.values())
    if bound < expected_gpus:
        message = f"{bound} of the {expected_gpus} expected GPUs are bound to a driver"
        problems.append(Problem("too_few_gpus", message, missing=expected_gpus - bound))
    is_loading = driver == STARTING or host.module_state in ("coming", "going")
    if host.bound and driver.state in (DriverState.WAITING, DriverState.HUNG) and not is_loading:
        message = f"GPUs are bound, but the driver is {driver.state}: {driver.reason}"
        problems.append(Problem("driver_unusable", message))
    if library_error and driver.state is DriverState.ATTACHED:
        message = f"the driver's library changed on disk, and new programs cannot use the GPUs: {library_error}"
        problems.append(Problem("library_mismatch", message))
    return problems


def missing_gpus(problems: list[Problem]) -> int:
    """An empty slot is usually also one of the too few, so the kinds are not added up."""
    return max(sum(problem.missing for problem in problems if problem.kind == kind) for kind in KINDS)
