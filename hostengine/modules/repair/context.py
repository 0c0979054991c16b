"""What the steps of a repair share."""

import time
from dataclasses import dataclass, field, replace

from hostengine.engine import Engine
from hostengine.modules.repair.decisions import Decision, Observation, decide
from hostengine.modules.repair.faults import summary
from hostengine.modules.repair.observer import Observer
from hostengine.modules.repair.peers import Peers
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.modules.repair.stored import Hindrance, Repair, Stage
from hostengine.workflows.drains import Drains
from hostengine.workflows.runner import Next, Run, Wait
from hostengine.workflows.stored import Progress

# A wait can last for weeks, and on many nodes at once, so the scheduler is asked less often as it goes on.
FIRST_POLL_S = 1.0
LAST_POLL_S = 15.0
POLLS_PER_AGE = 10

RepairRun = Run[Repair]


@dataclass
class Context:
    engine: Engine
    drains: Drains
    peers: Peers
    observer: Observer
    level: Level = Level.OFF
    settings: RepairSettings = field(default_factory=RepairSettings)

    def observe(self, repair: Repair) -> Observation:
        return self.observer.observe(repair, self.settings.repair_warnings, time.monotonic())

    def decide(self, repair: Repair) -> Decision:
        return decide(repair, self.observe(repair), self.level, self.settings)


def reason_of(run: RepairRun) -> str:
    """For the scheduler."""
    return f"repair {run.id}: {summary(run.data.faults)}"


def poll_s(run: RepairRun) -> float:
    age_s = time.time() - run.workflow.step.started
    return min(max(age_s / POLLS_PER_AGE, FIRST_POLL_S), LAST_POLL_S)


def waiting(run: RepairRun, reason: str, hindrance: Hindrance | None = None, details: str = "") -> Wait:
    run.update(replace(run.data, hindrance=hindrance))
    return Wait(reason, poll_s(run), details)


def stopping(run: RepairRun, outcome: Progress, reason: str) -> Next:
    run.update(replace(run.data, ending=(outcome, reason), hindrance=None))
    return Next(Stage.STOP, reason, outcome)
