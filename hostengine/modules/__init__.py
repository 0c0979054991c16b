"""What is managed on top of the samples. The modules are peers: each is handed what it needs of another."""

from collections.abc import Sequence
from pathlib import Path

from hostengine.engine import Engine
from hostengine.modules.config import Config
from hostengine.modules.diagnostics import Diagnostics, Examiner
from hostengine.modules.health import Health
from hostengine.modules.jobs import Jobs
from hostengine.modules.policy import Actions, Policies
from hostengine.modules.topology import Fitness


class Modules:
    def __init__(self, engine: Engine, actions_dir: Path, host_root: Path, worker_command: Sequence[str]) -> None:
        node = engine.node
        self.health = Health(node, engine.about.started)
        self.actions = Actions(engine, actions_dir)
        self.policies = Policies(node, self.actions.take)
        self.config = Config(engine)
        self.jobs = Jobs(engine, self.health.worst_by_system)
        self.fitness = Fitness(Health.ALL_FIELDS, self.health.failures)
        examiner = Examiner(Health.ALL_FIELDS, self.health.examine)
        self.diagnostics = Diagnostics(engine, examiner, host_root, worker_command)
        node.modules += [self.health, self.policies, self.config, self.jobs, self.diagnostics]
