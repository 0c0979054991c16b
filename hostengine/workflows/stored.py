"""A workflow as it is stored. Its owner declares `Table[int, Workflow[ItsData]](KIND, has_ids=True)`."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Generic, TypeVar

D = TypeVar("D")

KEPT_STEPS = 64


class Progress(StrEnum):
    WAITING = auto()
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()

    @property
    def is_open(self) -> bool:
        return self in (Progress.WAITING, Progress.RUNNING)


@dataclass(frozen=True)
class Step:
    name: str
    started: float  # In Unix seconds.
    boot_id: str  # Of the boot in which it started.
    state: Progress = Progress.RUNNING
    ended: float | None = None
    note: str = ""  # What it waits for, or what came of it.
    details: str = ""  # The rest of the note. It may name jobs, pods or users, so only an admin is shown it.


@dataclass(frozen=True)
class Workflow(Generic[D]):
    id: int
    data: D
    started: float
    steps: tuple[Step, ...]  # The last is the current one.
    outcome: Progress | None = None
    ended: float | None = None
    reason: str = ""  # For the outcome.

    @property
    def step(self) -> Step:
        return self.steps[-1]

    @property
    def is_open(self) -> bool:
        return self.outcome is None

    @property
    def state(self) -> Progress:
        return self.outcome or self.step.state

    def with_step_in(self, state: Progress, note: str, now: float, details: str = "") -> "Workflow[D]":
        step = replace(self.step, state=state, note=note, details=details, ended=None if state.is_open else now)
        return replace(self, steps=(*self.steps[:-1], step))

    def with_end(self, outcome: Progress, reason: str, now: float) -> "Workflow[D]":
        return replace(self.with_step_in(outcome, reason, now), outcome=outcome, reason=reason, ended=now)

    def with_next(self, step: Step) -> "Workflow[D]":
        return replace(self, steps=(*self.steps, step)[-KEPT_STEPS:])
