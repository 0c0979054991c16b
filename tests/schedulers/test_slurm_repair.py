"""Whole repairs: simulated engines on the nodes of a real Slurm."""

import pytest

from tests.harness import reboot, until
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

pytestmark = MARKS

NEEDS_RESET, NEEDS_REBOOT = 119, 79


@pytest.fixture
def start(slurm_cluster, prepare, tmp_path):  # noqa: F811
    """Gives the cluster, and an engine with two GPUs for each of its nodes."""

    def start(level, nodes=1, **settings):
        slurm = slurm_cluster(nodes=nodes)
        config = tmp_path / "config.yaml"
        config.write_text(f"repair: { {'settle_s': 1} | settings }")
        engines = []
        for node in slurm.nodes:
            flags = ("--scheduler", "slurm", "--node-name", node, "--repair", level, "--config", config)
            engine = prepare(*flags, preset="h100", folder=tmp_path / node)
            for slot in range(2, 8):
                engine.machine.remove(slot, 5)
            until(engine.start().reporting, [0, 1])
            engines.append(engine)
        return slurm, engines

    return start


def repair_of(engine):
    (repair,) = until(engine.client.repairs)
    return repair


def finished(engine):
    until(lambda: repair_of(engine)["ended"], seconds=120, pause_s=0.2)
    return repair_of(engine)


def steps(repair):
    return [step["name"] for step in repair["steps"] if step["name"] != "wait"]


def test_a_fatal_xid_takes_the_node_out_until_it_is_reset_and_tested(start):
    slurm, (engine,) = start("reset")
    job = slurm.start_job("--gres=gpu:1")
    engine.machine.raise_xid(1, NEEDS_RESET)
    until(lambda: "DRAIN" in slurm.state())
    assert "GPU 1" in slurm.reason()
    until(lambda: f"XID {NEEDS_RESET}" in slurm.reason())  # The driver's advice may be read before the XID.
    waiting = slurm.submit("true", "--gres=gpu:1")
    until(lambda: f"job {job}" in repair_of(engine)["reason"])
    assert steps(repair_of(engine)) == ["drain"]
    assert (slurm.job_state(job), slurm.job_state(waiting)) == ("RUNNING", "PENDING")

    slurm.end_job(job)
    repair = finished(engine)
    assert (repair["state"], steps(repair)) == ("done", ["drain", "reset", "diagnose", "resume"]), repair
    assert "has passed" in repair["reason"]
    until(lambda: slurm.job_state(waiting), "COMPLETED")
    assert slurm.job_state(job) == "COMPLETED"
    assert "Restarts=0" in slurm.run("scontrol", "show", "job", job)
    assert (slurm.reason(), slurm.reboots) == ("none", 0)


def test_a_node_is_evicted_rebooted_once_and_tested(start):
    slurm, (engine,) = start("reboot", evict_after_s=0, diagnostic_level=1)
    job = slurm.start_job("--gres=gpu:1")
    engine.machine.raise_xid(1, NEEDS_REBOOT)
    until(lambda: slurm.reboots, seconds=60)
    assert slurm.job_state(job) == "PENDING"
    engine.kill()
    reboot(engine.machine)
    slurm.boot()
    assert "DRAIN" in slurm.state()
    repair = finished(engine.start())
    assert (repair["state"], steps(repair)) == ("done", ["drain", "reboot", "diagnose", "resume"]), repair
    assert (slurm.reason(), slurm.reboots) == ("none", 1)


def test_the_breaker_holds_when_all_nodes_fail_at_once(start):
    slurm, engines = start("drain", nodes=4, breaker_percent=50)
    for engine in engines:
        engine.machine.raise_xid(1, NEEDS_RESET)

    def held_by():
        return [repair_of(engine)["needs_person"] or "" for engine in engines]

    until(lambda: sorted(held_by()), ["breaker", "breaker", "level", "level"], seconds=60, pause_s=0.2)
    assert ["DRAIN" in slurm.state(node) for node in slurm.nodes] == [hold == "level" for hold in held_by()]
