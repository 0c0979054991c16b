"""The hooks' verdicts on the simulator, beside scripts that stand for Slurm. tests/schedulers has the real one."""

import shlex
import shutil
import signal
from unittest.mock import Mock

import pytest

from dcgmi_py.slurm import verdict
from tests.deploy.slurm_hooks import InstalledHooks
from tests.harness import run, until
from tests.parts.test_checks import folder, install  # noqa: F401

IDLE = "n1|idle|gpu:3|Unknown|none"
DRAINED = "n1|idle+drain|gpu:3|1000|hostengine: health check: GPU 0: XID 79 [automatic]"


def rows(*nodes):
    """A command that prints them as sinfo does."""
    return f"printf '%s\\036\\n' {shlex.join(nodes)}"


class Hooks(InstalledHooks):
    def __init__(self, path, engine):
        super().__init__(path, engine)
        (path / "bin").mkdir()
        (path / "asked").touch()
        self.set(PATH=path / "bin", ENGINE_TIMEOUT=30)
        self.program("scontrol", f'echo "$@" >> {path}/asked')
        self.program("squeue", 'echo "$SLURM_JOB_ID $SLURM_JOB_ID"')
        self.program("sinfo", rows(IDLE))
        self.lists("/dev/nvidia[0-2]")

    def program(self, name, text):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def lists(self, *files, links="(null)"):
        lines = (f"slurmd: Gres Name=gpu Type=(null) Count=1 Index=0 ID=7696487 File={f} Links={links}" for f in files)
        self.program("slurmd", "\n".join(f"echo '{line}' >&2" for line in lines))

    def __call__(self, name, job=7, places="0", exits=0, **more):
        """Returns what it printed."""
        (self.folder / "asked").write_text("")
        given = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": str(job), "SLURM_JOB_GPUS": places}
        return run([self.folder / name], exits, env=given | more).stderr

    @property
    def asked(self):
        return (self.folder / "asked").read_text()


@pytest.fixture
def node(prepare, tmp_path):
    engine = prepare("--hpc-job-mapping-dir", tmp_path / "jobs").start()
    until(engine.reporting, [0, 1, 2])
    return engine


@pytest.fixture
def hooks(node, tmp_path):
    return Hooks(tmp_path, node)


def jobs(engine):
    found = (sample.labels for sample in engine.series("DCGM_FI_DEV_GPU_TEMP"))
    return sorted((labels["hpc_job"], labels["device"]) for labels in found if "hpc_job" in labels)


def test_a_job_from_prolog_to_epilog(node, hooks):
    hooks("prolog", 7, "1")  # It is requeued, and comes back under its id.
    hooks("epilog", 7)
    hooks("prolog", 7, "0,2")
    hooks.lists("/dev/nvidia2", "/dev/nvidia[0-1]")
    hooks("prolog", 8, "0")
    hooks("prolog", 9, "0", CUDA_VISIBLE_DEVICES=node.client.gpu("minor:1")["uuid"])
    until(lambda: jobs(node), [("7", "nvidia0"), ("7", "nvidia2"), ("8", "nvidia2"), ("9", "nvidia1")])
    hooks("epilog", 7)
    until(lambda: jobs(node), [("8", "nvidia2"), ("9", "nvidia1")])
    assert (hooks.reports / "7.txt").read_text().count("Energy Consumed") == 2
    assert hooks.log == ""
    assert "PrologFlags=Alloc" in hooks("epilog", 10)


def test_the_record_of_a_job_whose_end_the_engine_has_missed_is_removed(node, hooks):
    def running():
        return {job["id"] for job in node.client.jobs() if job["end"] is None}

    node.client.start_job("9")
    hooks("prolog", 7, "0")
    hooks("prolog", 8, "1")
    node.stop()
    hooks("epilog", 7)
    until(node.start().reporting, [0, 1, 2])
    assert running() == {"7", "8", "9"}
    hooks("healthcheck")
    assert running() == {"8", "9"}
    shutil.rmtree(hooks.job_files)  # As a crash of the node does, after which no epilog runs.
    hooks("prolog", 10, "0")
    assert running() == {"9", "10"}
    hooks("epilog", 10)
    assert {job["id"] for job in node.client.jobs()} == {"9", "10"}


def test_only_the_gpus_of_the_job_or_of_slurm_count(node, hooks):
    bad = node.client.gpu("minor:1")["id"]
    node.machine.raise_xid(bad, 48)
    until(lambda: "xid_48" in [incident["rule"] for incident in node.client.incidents()])
    hooks("prolog", 6, "0")
    hooks("prolog", 6, "")
    assert "XID 48" in hooks("prolog", 8, "1", exits=1)
    assert f"state=drain reason=hostengine: health check: GPU {bad}: " in hooks.asked
    hooks("epilog", 6)
    assert "state=drain" in hooks.asked

    hooks.lists("/dev/nvidia[0,2]")
    hooks("prolog", 7, "1")
    until(lambda: jobs(node), [("7", "nvidia2")])
    hooks("healthcheck")
    assert hooks.asked == ""


def test_where_it_cannot_tell_the_prolog_labels_nothing_and_checks_every_gpu(node, hooks, tmp_path):
    assert "set SLURMD" in hooks("prolog", SLURMD=str(tmp_path / "none"))
    assert "has no GPU 3" in hooks("prolog", places="3")
    hooks.lists("/dev/dri/renderD128")
    assert "is not a file" in hooks("prolog")
    node.machine.raise_xid(2, 48)
    until(lambda: node.client.health()["overall"], "failure")
    hooks("prolog", exits=1)
    assert not hooks.job_files.exists()


def test_a_missing_gpu_refuses_every_job_until_it_is_acknowledged(node, hooks):
    node.sim("remove", 1)
    (incident,) = until(lambda: node.client.node_health()["incidents"])
    hooks("prolog", places="", exits=1)
    assert incident["message"][:60] in hooks.asked
    node.client.acknowledge(incident["id"])
    hooks.lists("/dev/nvidia[0,2]", links="-1,0")
    assert "may detect other GPUs" in hooks("prolog")


def test_a_port_a_switch_and_a_sites_check_each_refuse_the_job(prepare, tmp_path, folder):  # noqa: F811
    install(folder, f"[ ! -e {folder}/.full ] || {{ echo scratch is full; exit 2; }}", "scratch")
    node = prepare("--checks-dir", folder, "--checks-interval", 1, preset="h100").start()
    until(node.reporting, list(range(8)))
    hooks = Hooks(tmp_path, node)
    faults = {
        "check:scratch: scratch is full": (folder / ".full").touch,
        "mlx5_5": lambda: node.sim("port", 5, "remove"),
        "nvswitch:": lambda: node.sim("nvswitch", 0, "remove"),
    }
    for words, cause in faults.items():
        hooks("prolog")
        cause()
        until(lambda: node.client.node_health()["overall"], "failure")
        hooks("prolog", exits=1)
        assert words in hooks.asked
        for incident in node.client.node_health()["incidents"]:
            node.client.acknowledge(incident["id"])


def test_a_drill_and_an_applications_xid_refuse_nothing(node, hooks):
    node.machine.raise_xid(1, 13)
    node.cli("test", "--inject", "--gpuid", 0, "-f", "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "-v", 1)
    until(lambda: [incident["injected"] for incident in node.client.incidents()], [True])
    until(lambda: node.events("xid"))
    for name in ("prolog", "epilog", "healthcheck"):
        hooks(name, places="0,1,2")
        assert hooks.asked == ""
    assert hooks.log == ""


def test_an_engine_that_watches_no_health_still_finds_a_bad_gpu(prepare, tmp_path):
    node = prepare("--no-watch-health").start()
    until(node.reporting, [0, 1, 2])
    hooks = Hooks(tmp_path, node)
    hooks("prolog", places="0,1,2")
    node.sim("fault", 0, "remap_failed", 1)
    hooks("prolog", places="0,1,2", exits=1)
    assert len(node.client.groups()) == 1


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (lambda node: node.stop(), "the engine is not running"),
        (lambda node: node.process.send_signal(signal.SIGSTOP), "did not answer in time"),
        (lambda node: node.client.detach_driver(), "the driver is detached"),
        (lambda node: node.unbind(0), "is not attached"),
    ],
    ids=["down", "frozen", "detached", "unbound"],
)
def test_unknown_health_is_said_and_refuses_a_job_only_at_a_strict_site(node, hooks, trouble, words):
    if "in time" in words:
        hooks.set(ENGINE_TIMEOUT=2)
    trouble(node)
    try:
        hooks("prolog", places="0,1,2")
        assert words in hooks.log
        assert hooks.asked == ""
        hooks.program("sinfo", rows(DRAINED))
        assert words in hooks("healthcheck", exits=4)
        assert hooks.asked == ""

        hooks.set(STRICT="yes")
        hooks("prolog", places="0,1,2", exits=1)
        assert "reason=hostengine: health check: health is unknown: " in hooks.asked
        assert words in hooks.asked
    finally:
        node.process.send_signal(signal.SIGCONT)


def test_a_broken_installation_or_setting_refuses_a_job_only_at_a_strict_site(prepare, tmp_path):
    hooks = Hooks(tmp_path, prepare())
    hooks.set(ENGINE_TIMEOUT="5s")
    assert "ENGINE_TIMEOUT must be a whole number from 1 to 30, not '5s'" in hooks("prolog")
    hooks.set(DCGMI=tmp_path / "none")
    hooks("prolog")
    hooks.set(STRICT="yes")
    hooks("prolog", exits=1)
    hooks("epilog")


def test_a_node_that_finds_itself_late_after_its_drain_goes_back(node, hooks, tmp_path):
    node.machine.raise_xid(0, 79)
    until(lambda: node.client.health()["overall"], "failure")
    after = rows(DRAINED.replace("n1", "n0"), DRAINED)
    hooks.program("sinfo", f"if [ -s {tmp_path}/asked ]; then {after}; else {rows(IDLE)}; fi")
    assert "the breaker is open" in hooks("healthcheck", exits=4)
    assert [line.split()[2] for line in hooks.asked.splitlines()] == ["state=drain", "state=undrain"]


def test_health_is_unknown_while_gpus_are_in_a_reset():
    client = Mock(**{"driver.return_value": {"state": "attached"}, "gpus.return_value": [], "repairs.return_value": []})
    client.node_health.return_value = {"incidents": [], "unchecked": []}
    assert verdict.on_node(client, None).objection(is_strict=True) is None
    client.node_health.return_value["unchecked"] = [{"gpu": 0, "reason": "in_reset"}]
    assert "resetting" in verdict.on_node(client, None).objection(is_strict=True)
