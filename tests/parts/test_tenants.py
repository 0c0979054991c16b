"""Which pod or job a series is labelled with."""

import re
from dataclasses import replace

import pytest

from hostengine.core.fields import XID
from hostengine.core.plan import LiveWatch
from hostengine.export import counters, gres, pods, slurm
from hostengine.export.computed import HEALTH, XIDS, Computed
from hostengine.export.kubelet import Allocation
from hostengine.export.series import Series
from hostengine.export.settings import Kubernetes
from hostengine.options import parse
from hostengine.rules.gpu import RECOVERY
from tests.core.bench import uuid
from tests.core.health_bench import HealthBench


class Tenanted(HealthBench):
    """Its sources are read by hand, with no thread."""

    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        self.settings = replace(parse([]).export, kubernetes=Kubernetes("unused"), job_folder=folder)
        super().__init__()

    def start(self, systems):
        super().start(systems)
        self.pods = pods.Pods(self.node, self.settings, lambda: None)
        self.jobs = slurm.JobLabels(self.node, self.settings, lambda: None, self.folder)
        self.computed = Computed(self.node, self.health, self.settings)
        self.node.modules.append(self.computed)
        self.node.live.append(LiveWatch((XID.id,), 1))

    def hand_to(self, name):
        self.run(1)
        if self.kind == "namespace":
            self.pods.sources[0]._take([Allocation(name, "pod", "main", uuid(1))], None)
        else:
            self.write(uuid(1), name)
        return self.run(1)

    def write(self, file, job):
        (self.folder / file).write_text(job)
        self.jobs.sources[0]._take(*self.jobs.sources[0]._attempt())
        self.jobs.resolve()

    def shown(self, name, having=""):
        """GPU 1's values, by tenant."""
        rows = counters.load(counters.DEFAULT_FILE)
        series = Series(self.node, self.settings, rows, "node7", self.pods, self.jobs, self.now, {}.get)
        samples = series.of_field(XID) if name is XID else self.computed.samples(name, series, self.now)
        own = ((text, value) for text, value in samples if text.startswith('gpu="1"') and having in text)
        return {"".join(re.findall(rf'{self.kind}="(\w+)"', text)): value for text, value in own}


@pytest.fixture(params=["namespace", "hpc_job"])
def bench(request, tmp_path, monkeypatch):
    bench = Tenanted(tmp_path, request.param).run(3)
    monkeypatch.setattr("time.monotonic", lambda: bench.now)
    return bench


def test_an_xid_is_never_the_next_tenants(bench):
    bench.hand_to("a").xid(1, 31)
    assert (bench.shown(XID), bench.shown(XIDS)) == ({"a": 31}, {"a": 1})
    bench.hand_to("b")
    assert (bench.shown(XID), bench.shown(XIDS)) == ({"": 31}, {"": 1, "b": 0})
    bench.xid(1, 31)
    assert (bench.shown(XID), bench.shown(XIDS)) == ({"b": 31}, {"": 1, "b": 1})


@pytest.mark.parametrize(("after", "labelled"), [("a", "a"), ("b", "")])
def test_after_a_restart_an_xid_has_the_tenant_of_that_time_or_none(bench, after, labelled):
    bench.hand_to("a").xid(1, 48)
    bench.run(1).restart().hand_to(after)
    assert bench.shown(XID) == {labelled: 48}
    assert bench.shown(HEALTH, "XID_ERROR") == {labelled: 20}
    assert bench.shown(HEALTH, "PCIE") == {after: 0}


@pytest.mark.parametrize(("files", "jobs"), [("nvidia[7-8]", ["7"]), ("nvidia7", []), ("nvidia[0-1]", [])])
def test_a_numbered_job_file_is_refused_if_slurm_lacks_a_gpu(tmp_path, files, jobs):
    """The bench has two GPUs, and gives each the minor number 7."""
    (tmp_path / "etc/slurm").mkdir(parents=True)
    (tmp_path / "etc/slurm/gres.conf").write_text(f"Name=gpu File=/dev/{files}\n")
    bench = Tenanted(tmp_path, "hpc_job")
    bench.cards[0].index = 0
    bench.run(3)
    bench.write("0", "7")
    assert bench.jobs.of(bench.node.inventory.gpus[0].entity) == jobs
    assert any("gres.conf" in complaint for complaint in bench.jobs.complaints) == (not jobs)


@pytest.mark.parametrize(
    ("text", "minors"),
    [
        ("AutoDetect=nvml\n", None),
        ("Name=gpu File=/dev/nvidia0\n#Name=gpu File=/dev/nvidia1\r\nname=gpu \\\n file=/dev/nvidia2 # Good", {0, 2}),
        (
            "NodeName=n[01-06,8] Name=gpu File=/dev/nvidia[0-3]\nNodeName=m,n07 Name=gpu File=/dev/nvidia[0,2-3]",
            {0, 2, 3},
        ),
        ("NodeName=n[01-09] Name=gpu File=/dev/nvidia0,/dev/nvidia2\nName=mps File=/dev/nvidia1", {0, 2}),
    ],
)
def test_the_gpus_that_gres_conf_lists_for_a_node(tmp_path, text, minors):
    assert gres.listed_minors(tmp_path, "n07") is None
    (tmp_path / "etc/slurm").mkdir(parents=True)
    (tmp_path / "etc/slurm/gres.conf").write_text(text)
    assert gres.listed_minors(tmp_path, "n07.cluster") == minors


def test_a_recovery_that_keeps_returning_keeps_its_error_code(bench):
    for asked in (1, 0, 1, 0, 1):
        bench.set({RECOVERY: asked})
    assert bench.health.find("1:recovery_action").evidence["returns"] == 2
    assert list(bench.shown(HEALTH, having="DCGM_FR_GPU_RECOVERY_RESET").values()) == [20]
