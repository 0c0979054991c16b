"""`maintenance --drain` on a real Slurm."""

import subprocess

from tests.harness import until
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

pytestmark = MARKS


def test_it_waits_for_the_job_and_returns_the_node_only_after_a_success(slurm_cluster, prepare, spawn):  # noqa: F811
    slurm = slurm_cluster()
    engine = prepare("--scheduler", "slurm", "--node-name", "n1").start()
    until(engine.reporting, [0, 1, 2])
    job = slurm.start_job()
    engine.cli("maintenance", "--drain", "--drain-wait", 1, "--", "true", exits=245)
    assert "DRAIN" not in slurm.state()

    words = engine.cli_command("maintenance", "--drain", "--", "false")
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token}, stderr=subprocess.PIPE)
    assert "work is still running" in maintenance.stderr.readline()
    assert ("maintenance" in slurm.reason(), engine.client.driver()["state"]) == (True, "attached")
    slurm.end_job(job)
    assert maintenance.wait(60) == 1
    until(lambda: "maintenance failed: it exited with 1" in slurm.reason())

    engine.cli("maintenance", "--drain", "--", "true")
    assert "DRAIN" not in slurm.state()

    slurm.update(state="drain", reason="the operator's")
    engine.cli("maintenance", "--drain", "--", "true")
    assert "the operator's" in slurm.reason()
