"""Failures of the node as a whole: a missing GPU must not look like a healthy node."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from hostengine.core.definitions import Definitions
from hostengine.core.host import Host
from hostengine.core.messages import DriverCause
from hostengine.core.notices import Notice
from hostengine.core.states import STARTING, DriverError, DriverState, DriverStatus

KINDS = (
    "slot_empty",
    "too_few_gpus",
    "card_unbound",
    "driver_unusable",
    "driver_fatal",
    "host_unreadable",
    "library_mismatch",
    "reset_unfinished",
)


ProblemKey = tuple[str, str | None]  # The kind and the bus id.


class Problem(NamedTuple):
    kind: str
    message: str  # For display only.
    bus_id: str | None = None
    missing: int = 0  # GPUs.
    line: str | None = None  # What the kernel logged of it. The log may have lost that by the next start.
    facts: Mapping[str, int | str] = {}  # With other facts it is another problem, which is journalled anew.
    needs_new_module: bool = False  # The kernel module is stuck, or does not match the library.

    @property
    def key(self) -> ProblemKey:
        return self.kind, self.bus_id

    def is_same(self, other: "Problem") -> bool:
        return self.key == other.key and self.facts == other.facts

    @property
    def text(self) -> str:
        return f"{self.message}: {self.line}" if self.line else self.message

    @property
    def stops_every_gpu(self) -> bool:
        """They still answer the engine, but no new program can use them."""
        return self.kind in ("driver_fatal", "library_mismatch")


def find_problems(
    host: Host,
    definitions: Definitions,
    driver: DriverStatus,
    library_error: DriverError | None,
    expected_gpus: int,
    probe_failures: Mapping[str, str],
) -> list[Problem]:
    problems = [empty_slot(bus_id) for bus_id in sorted(definitions.slots.keys() - host.cards.keys())]
    if host.error:
        problems.append(Problem("host_unreadable", f"hotplug cannot be seen: {host.error}"))
    if definitions.boot.fatal_line:
        message = "the driver has logged a fatal error"
        problems.append(Problem("driver_fatal", message, line=definitions.boot.fatal_line))
    if definitions.is_driver_detached:
        return problems
    problems += _unbound_cards(host, definitions, probe_failures)
    bound = len(counted_cards(host, definitions))
    if bound < expected_gpus:
        message = f"{bound} of the {expected_gpus} expected GPUs are bound to a driver"
        facts = {"bound": bound, "expected": expected_gpus}
        problems.append(Problem("too_few_gpus", message, missing=expected_gpus - bound, facts=facts))
    is_loading = driver == STARTING or host.module_state in ("coming", "going")
    if host.bound and driver.state in (DriverState.WAITING, DriverState.HUNG) and not is_loading:
        problems.append(_unusable_driver(driver))
    if library_error and driver.state is DriverState.ATTACHED:
        message = f"the driver's library changed on disk, and new programs cannot use the GPUs: {library_error}"
        problems.append(Problem("library_mismatch", message))
    return problems


def counted_cards(host: Host, definitions: Definitions) -> set[str]:
    """The bus ids of those that count as bound."""
    moving = definitions.boot.changing_driver
    return {bus_id for bus_id, driver in host.cards.items() if driver in ("nvidia", "vfio-pci") or bus_id in moving}


def empty_slot(bus_id: str) -> Problem:
    return Problem("slot_empty", f"slot {bus_id} held a GPU and is now empty", bus_id, missing=1)


def _unusable_driver(driver: DriverStatus) -> Problem:
    return Problem(
        "driver_unusable",
        f"GPUs are bound, but the driver is {driver.state}: {driver.reason}",
        facts={"state": driver.state.value, "cause": driver.cause.value if driver.cause else "other"},
        needs_new_module=driver.state is DriverState.HUNG or driver.cause is DriverCause.VERSION_MISMATCH,
    )


def _unbound_cards(host: Host, definitions: Definitions, probe_failures: Mapping[str, str]) -> Iterator[Problem]:
    """A card that somebody has unbound is no fault, but one that the module did not take is."""
    for bus_id, driver in host.cards.items():
        was_passed_over = host.module_state == "live" and bus_id not in definitions.boot.taken
        if driver is None and (was_passed_over or bus_id in probe_failures):
            message = f"no driver has taken the card at {bus_id}"
            yield Problem("card_unbound", message, bus_id, missing=1, line=probe_failures.get(bus_id))


def problem_notices(before: list[Problem], now: list[Problem], journalled: Container[ProblemKey]) -> list[Notice]:
    """`journalled` has the keys of those that an earlier engine has told of."""
    notices = []
    for old in before:
        if not any(map(old.is_same, now)):
            notices.append(_notice("node_problem_cleared", f"no longer so: {old.text}", old))
    for new in now:
        if not any(map(new.is_same, before)) and new.key not in journalled:
            notices.append(_notice("node_problem", new.text, new))
    return notices


def _notice(kind: str, text: str, problem: Problem) -> Notice:
    return Notice(kind, text, data={"problem": problem.kind, "pci_bus_id": problem.bus_id})


def missing_gpus(problems: list[Problem]) -> int:
    """An empty slot is usually also one of the too few, so those are not added up."""
    too_few = sum(problem.missing for problem in problems if problem.bus_id is None)
    return max(too_few, len({problem.bus_id for problem in problems if problem.bus_id and problem.missing}))
