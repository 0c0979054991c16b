"""The shipped hooks under a real Slurm, with simulated GPUs."""

import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from hostengine.modules.ledger.meter import INTERVAL_S
from tests.deploy.slurm_hooks import InstalledHooks
from tests.harness import reboot, run, until
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

pytestmark = MARKS

OURS = "hostengine: health check: "
NOBODY = 65534
DAEMON = 1


class Site:
    """Every node has the same engine, so a fault is one that they all share."""

    def __init__(self, folder, prepare, start_cluster, *flags, nodes=1, **settings):
        self.socket = folder / "socket"
        self.engine = prepare("--socket", self.socket, *flags)
        self.hooks = InstalledHooks(folder, self.engine)
        programs = {"Prolog": folder / "prolog", "Epilog": folder / "epilog", "PrologFlags": "Alloc"}
        self.slurm = start_cluster(nodes=nodes, gpus=3, **programs | settings)
        self.hooks.set(ENGINE=f"unix://{self.socket}", **self.slurm.environment)
        until(self.engine.start().reporting, [0, 1, 2])

    def break_gpu(self, minor):
        """Only in the kernel's log, so that no second incident follows later."""
        gpu = self.engine.client.gpu(f"minor:{minor}")
        self.engine.sim("log", f"NVRM: Xid (PCI:{gpu['pci_bus_id'][4:-2].lower()}): 48, an uncorrectable error")
        until(lambda: self.engine.client.health()["overall"], "failure")
        return gpu["id"]

    def acknowledge(self):
        for incident in self.engine.client.incidents():
            self.engine.client.acknowledge(incident["id"])

    def check(self, node="n1", exits=0):
        return run([self.hooks.folder / "healthcheck"], exits, env={"SLURMD_NODENAME": node}).stderr

    def job(self, job, key):
        words = self.slurm.run("scontrol", "show", "job", job).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{key}="))

    def wait_for_requeue(self, job):
        until(lambda: (self.job(job, "JobState"), self.job(job, "Restarts")), ("PENDING", "1"))
        assert self.job(job, "Priority") != "0"  # Which is how Slurm holds a job.


@pytest.fixture
def site(prepare, slurm_cluster):  # noqa: F811
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's own.
        os.chmod(folder, 0o755)
        yield lambda *flags, **settings: Site(Path(folder), prepare, slurm_cluster, *flags, **settings)


def as_user(uid, *words):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *words]


@pytest.mark.parametrize("flags", ["Alloc", None])
def test_a_refused_job_is_requeued_and_runs_once_the_check_has_resumed_the_node(site, flags):
    site = site(PrologFlags=flags)
    slurm = site.slurm
    gpu = site.break_gpu(0)
    job = slurm.submit("touch ran", "--gres=gpu:1")
    site.wait_for_requeue(job)
    assert slurm.reason().startswith(f"{OURS}GPU {gpu}: ")
    assert "XID 48" in slurm.reason()
    assert not (slurm.folder / "jobs/ran").exists()

    site.check(exits=4)
    assert "DRAIN" in slurm.state()
    site.acknowledge()
    site.check()
    slurm.run("scontrol", "update", f"job={job}", "starttime=now")  # Slurm delays a requeued job by two minutes.
    until(lambda: slurm.job_state(job), "COMPLETED")
    assert slurm.reason() == "none"


def test_the_other_tasks_of_an_array_run_on(site):
    site = site()
    slurm = site.slurm
    job = slurm.submit("touch $SLURM_ARRAY_TASK_ID; sleep 600", "--gres=gpu:2", "--array=1-2")
    until((slurm.folder / "jobs/1").exists)
    site.break_gpu(2)
    slurm.run("scontrol", "update", f"job={job}_2", "gres=gpu:1")  # The last task has the array's own id.
    site.wait_for_requeue(f"{job}_2")
    assert (site.job(f"{job}_1", "JobState"), site.job(f"{job}_1", "Restarts")) == ("RUNNING", "0")


def test_slurm_runs_the_check_which_leaves_a_running_job_alone(site, tmp_path):
    program = tmp_path / "healthcheck"
    site = site(HealthCheckProgram=program, HealthCheckInterval=1)
    job = site.slurm.start_job("--gres=gpu:1")
    program.symlink_to(site.hooks.folder / "healthcheck")
    site.break_gpu(1)
    until(lambda: site.slurm.reason().startswith(OURS))
    assert site.slurm.job_state(job) == "RUNNING"
    site.acknowledge()
    until(lambda: "DRAIN" not in site.slurm.state())


def test_the_epilog_drains_and_an_operators_drain_is_left_alone(site):
    site = site()
    slurm = site.slurm
    job = slurm.start_job("--gres=gpu:1")
    site.break_gpu(0)
    slurm.end_job(job)
    until(lambda: slurm.job_state(job), "COMPLETED")
    assert slurm.reason().startswith(OURS)

    slurm.update(state="drain", reason="fans | hostengine: health check:")
    site.check(exits=4)
    site.acknowledge()
    site.check()
    assert slurm.reason() == "fans | hostengine: health check:"
    slurm.update(state="drain", reason="hostengine: repair 1: GPU 0 [automatic]")
    site.check()
    assert "DRAIN" in slurm.state()


def test_with_the_breaker_open_no_hook_drains_a_node(site):
    site = site(nodes=2)
    slurm = site.slurm
    site.break_gpu(0)
    site.check("n1", exits=4)
    assert "the breaker is open" in site.check("n2", exits=4)
    job = slurm.submit("touch ran", "--gres=gpu:1")
    site.wait_for_requeue(job)
    assert not (slurm.folder / "jobs/ran").exists()

    site.engine.stop()
    site.hooks.set(STRICT="yes")
    job = slurm.submit("true", "--gres=gpu:1")
    until(lambda: slurm.job_state(job), "COMPLETED")
    assert f"job {job}: starts all the same" in site.hooks.log
    assert ("DRAIN" in slurm.state("n1"), "DRAIN" in slurm.state("n2")) == (True, False)


def repairing(tmp_path, settings, level="reset"):
    config = tmp_path / "config.yaml"
    config.write_text(f"repair: {settings}\n")
    return "--scheduler", "slurm", "--node-name", "n1", "--repair", level, "--config", config


def test_a_repair_takes_the_hooks_drain_over_and_only_it_resumes_the_node(site, tmp_path):
    site = site(*repairing(tmp_path, "{diagnostic_level: 1, settle_s: 1}"))
    slurm = site.slurm
    job = slurm.start_job()
    site.engine.stop()
    site.hooks.set(STRICT="yes")
    site.check(exits=4)
    hooks_reason = slurm.reason()
    assert hooks_reason.startswith(OURS)

    until(site.engine.start().reporting, [0, 1, 2])
    site.break_gpu(0)
    until(lambda: slurm.reason().startswith("hostengine: repair 1"))
    assert "left to the engine's repair" in site.check(exits=4)
    slurm.end_job(job)
    until(lambda: site.engine.client.repairs()[0]["state"], "done", seconds=60)
    assert "DRAIN" not in slurm.state()


def test_the_check_does_not_resume_a_node_that_a_repair_holds(site, tmp_path):
    site = site(*repairing(tmp_path, "{diagnostic_level: 1}"))
    slurm = site.slurm
    slurm.start_job()
    site.break_gpu(0)
    until(lambda: slurm.reason().startswith("hostengine: repair 1"))
    site.engine.client.cancel_repair(1)
    until(lambda: site.engine.client.repairs()[0]["state"], "cancelled")
    site.acknowledge()
    slurm.update(state="drain", reason=f"{OURS}written at the same moment as the repair's [automatic]")
    site.check()
    assert "DRAIN" in slurm.state()


def test_no_job_starts_on_a_node_whose_drain_was_lost_in_a_repairs_reboot(site, tmp_path):
    # Without that setting, Slurm can take a boot of under a second ago for a second one, and set the node DOWN.
    site = site(*repairing(tmp_path, "{settle_s: 600}", "reboot"), ReturnToService=2)
    slurm, engine = site.slurm, site.engine
    engine.machine.raise_xid(1, 79)
    until(lambda: slurm.reboots, seconds=60)
    engine.kill()
    reboot(engine.machine)
    slurm.boot()
    slurm.update(state="resume")  # As ReturnToService=2 does after a slow boot.
    until(lambda: "DRAIN" not in slurm.state())
    engine.start()
    until(lambda: "DRAIN" in slurm.state())
    until(engine.reporting, [0, 1, 2])
    job = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": slurm.submit("true")}
    assert "yet to pass its test" in run([site.hooks.folder / "prolog"], 1, env=job).stderr
    assert slurm.reason().startswith("hostengine: repair 1")


def test_a_drain_that_was_never_stored_ends_with_a_test(site, tmp_path):
    site = site(*repairing(tmp_path, "{diagnostic_level: 1, settle_s: 0}"))
    site.engine.stop()
    site.slurm.update(state="drain", reason="hostengine: repair 1: GPU 0: XID 48 [automatic]")
    site.engine.start()
    until(lambda: [repair["state"] for repair in site.engine.client.repairs()], ["done"], seconds=60)
    assert "DRAIN" not in site.slurm.state()


def test_the_prolog_obeys_the_engines_breaker(site, tmp_path):
    site = site(*repairing(tmp_path, "{breaker_percent: 10}"), nodes=2)
    site.hooks.set(BREAKER_PERCENT=100)
    site.slurm.update("n2", state="drain", reason="hostengine: repair 1: GPU 0 [automatic]")
    site.break_gpu(0)
    until(lambda: [repair["needs_person"] for repair in site.engine.client.repairs()], ["breaker"])
    site.wait_for_requeue(site.slurm.submit("true", "--gres=gpu:1"))
    assert "DRAIN" not in site.slurm.state("n1")


def test_only_its_owner_can_read_a_jobs_report(site):
    site = site()
    job = site.slurm.submit("true", "--gres=gpu:2", f"--uid={DAEMON}", "--chdir=/", "--output=/dev/null")
    report = site.hooks.reports / f"{job}.txt"
    until(lambda: report.exists() and os.listxattr(report))
    assert "not permitted" in run(as_user(DAEMON, "chmod", "u+w", report), exits=1).stderr
    assert "Permission denied" in run(as_user(DAEMON, "truncate", "--size=0", report), exits=1).stderr
    assert run(as_user(DAEMON, "cat", report)).stdout.count("Energy Consumed") == 2
    assert "Permission denied" in run(as_user(NOBODY, "cat", report), exits=1).stderr

    # Python may be in root's home, so the command gives up root only once it is loaded.
    def stats_as(uid, exits):
        code = f"import os, dcgmi_py.main as m; m.parser_of('stats'); os.setuid({uid}); m.main()"
        return run([sys.executable, "-c", code, "stats", "-j", job, "--host", f"unix://{site.socket}"], exits, env={})

    assert "Energy Consumed" in stats_as(DAEMON, 0).stdout
    assert "is only for its user" in stats_as(NOBODY, 227).stderr


def test_a_job_is_billed_to_its_user_from_its_prolog_to_its_epilog(site):
    site = site()
    client = site.engine.client

    def held(by):
        return {row["key"]: row["gpu_seconds"] for row in client.usage(by)}

    until(lambda: held("job"))
    began = time.monotonic()
    job = site.slurm.start_job("--gres=gpu:2")
    until(lambda: held("job").get(job, 0) > 10)
    site.slurm.end_job(job)
    until(lambda: client.job(job)["end"])
    most_s = 2 * (time.monotonic() - began + INTERVAL_S)
    total_s = sum(held("job").values())
    until(lambda: sum(held("job").values()) > total_s + 3 * 1.5 * INTERVAL_S)
    assert held("job")[job] == held("user")["root"] <= most_s
