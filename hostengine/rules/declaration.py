"""What a rule is: one function that looks at evidence, and returns a violation or None."""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from hostengine.core.kernel_lines import MATCHERS
from hostengine.core.remedy import Remedy
from hostengine.rules.evidence import Evidence

GPU_SYSTEMS = ("pcie", "nvlink", "memory", "inforom", "thermal", "power", "driver")
HOLD_S = 600  # A burst of errors must outlast the time between two checks by a scheduler.


class Severity(StrEnum):
    WARNING = auto()
    FAILURE = auto()


WARNING = Severity.WARNING
FAILURE = Severity.FAILURE


class Advice(NamedTuple):
    remedy: Remedy
    text: str  # For display only.


class Clearing(NamedTuple):
    """When an incident ends."""

    text: str  # For display only.
    hold_s: float = 0  # The incident stays for so long after the last violation.
    lasts_for_window: bool = False  # It is about a rise, so it stays until that has left the window.


WHEN_GONE = Clearing("as soon as that is no longer so")
WHEN_QUIET = Clearing(
    "when the counter has been quiet for a minute, or for two intervals if that is longer", lasts_for_window=True
)
AFTER_HOLD = Clearing(f"{HOLD_S // 60} minutes after the counters have become quiet", hold_s=HOLD_S)
AFTER_A_MINUTE = Clearing("a minute after it was last seen", hold_s=60)  # For what comes and goes by the second.


class Violation(NamedTuple):
    severity: Severity
    message: str  # For display only.
    advice: Advice
    blocks_work: bool = False  # No new program can start, so the GPU is not chosen even if this is acknowledged.


Check = Callable[[Evidence], Violation | None]


class Rule(NamedTuple):
    name: str
    check: Check
    kind: str
    system: str
    fields: tuple[int, ...]  # With the counters.
    counters: tuple[int, ...]
    clearing: Clearing
    reopens_on_change: bool
    fails_diagnostic: bool
    code: str
    error_id: int | None
    limits: Mapping[str, float]

    @property
    def part(self) -> str:
        return f"rule/{self.name}"


RULES: dict[str, Rule] = {}  # By name.


def rule(
    system: str,
    fields: Iterable[int],
    clearing: Clearing,
    *,
    kind: str = "gpu",
    counters: Collection[int] = (),
    reopens_on_change: bool = True,
    fails_diagnostic: bool = False,
    code: str = "UNKNOWN",
    error_id: int | None = None,
    limits: Mapping[str, float] | None = None,
) -> Callable[[Check], Check]:
    """Declare a rule. It has the function's name, and the function's docstring goes into the reference.

    system: one that exists, or a new one.
    fields: all that the function reads. A watch runs it again only when one changes, or if it has asked for the time
        or for another entity.
    kind: of the entities that it is for.
    counters: the fields whose rise it reads.
    reopens_on_change: any change in what it read ends an acknowledgement. Turn that off for a gauge.
    fails_diagnostic: even a warning fails `diag`, as the hardware is worn or not fit to start a job.
    code, error_id: DCGM's name for the fault, after DCGM_FR_, and its number.
    limits: the thresholds that a site may change, with their defaults. The function reads them from `e.limits`.
    """

    def register(check: Check) -> Check:
        name = check.__name__
        if name in RULES:
            raise ValueError(f"there are two rules called {name}")
        RULES[name] = Rule(
            name=name,
            check=check,
            kind=kind,
            system=system,
            fields=(*counters, *fields),
            counters=tuple(counters),
            clearing=clearing,
            reopens_on_change=reopens_on_change,
            fails_diagnostic=fails_diagnostic,
            code=code,
            error_id=error_id,
            limits=limits or {},
        )
        return check

    return register


def all_systems() -> tuple[str, ...]:
    """Those of GPUs, and then those that other rules and the kernel log's matchers name."""
    declared = [rule.system for rule in RULES.values()]
    logged = [system for matcher in MATCHERS for system in matcher.systems]
    return tuple(dict.fromkeys([*GPU_SYSTEMS, *declared, *logged]))


def counters_of(system: str, kind: str = "gpu") -> tuple[int, ...]:
    """The fields that the system's rules judge by their rise."""
    rules = [rule for rule in RULES.values() if rule.system == system and rule.kind == kind]
    return tuple(dict.fromkeys(counter for rule in rules for counter in rule.counters))
