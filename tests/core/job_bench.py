"""The bench with the jobs module."""

from types import SimpleNamespace
from unittest.mock import patch

from hostengine.core.records import PROCESSES
from hostengine.modules import jobs
from hostengine.modules.jobs.stored import JOBS, GpuStats, Job
from tests.core.bench import Bench, uuid


class JobsBench(Bench):
    def __init__(self, gpus=2):
        super().__init__(gpus=gpus)
        for card in self.cards.values():
            card.values[PROCESSES.id] = ()
        self.start_module()
        self.run(2)

    def start_module(self):
        with patch("time.monotonic", lambda: self.now):
            self.jobs = jobs.Jobs(SimpleNamespace(node=self.node), lambda entity: None)
        self.node.modules = [self.jobs]

    def start(self, *names):
        for name in names:
            gpus = {uuid(number): GpuStats(self.now) for number in self.cards}
            job = Job(name, 0, self.now, gpus=gpus, clock=("", 0))
            self.change(lambda node, job: node.definitions.with_row(JOBS, job.key, job), job)
        return self

    def seconds(self, count):
        for _ in range(count):
            self.tick(1)
        return self

    def report(self, name):
        with patch("time.monotonic", lambda: self.now):
            return jobs.report(self.node, self.jobs.job(name), self.now, True)
