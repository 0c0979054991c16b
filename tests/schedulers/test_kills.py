"""Whole repairs by the real engine, on simulated GPUs and against a real Slurm."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dcgmi_py import Unreachable
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.fabric import SimulatedFabric
from tests.harness import reboot, until
from tests.schedulers.slurm_cluster import MARKS, slurm_cluster  # noqa: F401

pytestmark = MARKS

STOPPING_ENGINE = Path(__file__).with_name("stopping_engine.py")


def repairing(prepare, tmp_path, level, wrapper=()):
    config = tmp_path / "config.yaml"
    config.write_text(f"repair: {{settle_s: 0, diagnostic_level: {level}}}\n")
    flags = ("--scheduler", "slurm", "--node-name", "n1", "--repair", "reboot", "--config", config)
    engine = prepare(*flags, wrapper=wrapper).start()
    until(engine.reporting, [0, 1, 2])
    engine.client.set_config(engine.client.create_group("one", [1])["id"], {"power_limit_w": 200})
    return engine


def assert_is_repaired(engine, resets):
    (repair,) = engine.client.repairs()
    assert repair["state"] == "done", repair
    assert engine.client.diagnostic(repair["diagnostic"])["verdict"] == "good"
    assert len(engine.events("gpu_reset")) in resets
    assert engine.client.config(1)["current"]["power_limit_w"] == 200


def has_ended(engine):
    return any(repair["ended"] for repair in engine.client.repairs())


def waits_for(engine, text):
    until(lambda: text in engine.client.repairs()[0]["reason"])


def test_slurm_lets_the_job_end_and_takes_the_node_back(slurm_cluster, prepare, tmp_path):  # noqa: F811
    cluster = slurm_cluster()
    engine = repairing(prepare, tmp_path, level=2)
    job = cluster.start_job("--gres=gpu:1")
    engine.machine.raise_xid(1, 48)
    until(lambda: "DRAIN" in cluster.state())
    assert "GPU 1" in cluster.reason()
    waits_for(engine, f"job {job}")
    following = cluster.submit("true")
    assert engine.events("gpu_reset") == []
    cluster.end_job(job)
    until(lambda: has_ended(engine), seconds=120)
    assert_is_repaired(engine, resets=[1])
    assert cluster.job_state(job) == "COMPLETED"
    until(lambda: cluster.job_state(following), "COMPLETED")


def test_a_dead_fabric_manager_is_started_and_a_failed_switch_is_reset(slurm_cluster, prepare, tmp_path):  # noqa: F811
    def remedies(number):
        until(lambda: [each["state"] for each in engine.client.repairs()], ["done"] * number, seconds=120)
        return [step["name"] for step in engine.client.repair(number)["steps"]][2:-3]

    cluster = slurm_cluster()
    config = tmp_path / "config.yaml"
    config.write_text("{repair: {settle_s: 0, diagnostic_level: 1}, thresholds: {fabric_manager_down: {seconds: 0.1}}}")
    engine = prepare(
        "--scheduler", "slurm", "--node-name", "n1", "--repair", "reset", "--config", config, preset="h100"
    )
    for card in engine.machine.world.cards[2:]:
        engine.machine.remove(card.slot, 5)
    daemons = SimulatedDaemons(engine.machine.root)
    daemons.set_mode("systemd")
    until(engine.start().reporting, [0, 1])
    daemons.stop("fabric-manager")
    assert remedies(1) == ["restart_service"]
    for line in SimulatedFabric(engine.machine.root).sxid_lines(0, 12020, "Fatal"):
        engine.machine.log(line)
    assert remedies(2) == ["reset"]
    assert (engine.machine.root / "commands.log").read_text().splitlines().count("nvidia-smi -r") == 2
    assert "fabric-manager" in daemons.running
    until(cluster.state, {"IDLE"})


@pytest.mark.slow
@pytest.mark.parametrize(("xid", "remedy"), [(48, "reset"), (79, "reboot")])
def test_a_repair_ends_rightly_though_killed_at_every_step(slurm_cluster, prepare, tmp_path, xid, remedy):  # noqa: F811
    cluster = slurm_cluster()
    notes = tmp_path / "kills"
    notes.touch()
    engine = repairing(prepare, tmp_path, level=1, wrapper=(sys.executable, "-P", STOPPING_ENGINE, notes))
    boots = []

    def keep_going():
        if cluster.reboots > len(boots):
            boots.append(engine.kill())
            reboot(engine.machine)
            cluster.boot()
        if engine.process.poll() is not None:
            assert engine.process.returncode == -signal.SIGKILL, engine.log
            points = notes.read_text().splitlines()
            if "after drain" in points and "after resume" not in points:
                assert "DRAIN" in cluster.state()
            until(lambda: not engine.machine.is_held())
            with engine.log_file.open("a") as log:
                engine.process = subprocess.Popen(engine.command, stderr=log)
        with suppress(Unreachable):
            return has_ended(engine)
        return False

    engine.machine.raise_xid(1, xid)
    until(keep_going, seconds=400, pause_s=0.2)
    names = ["drain", "wait", remedy, "the second wait", "diagnose", "resume"]
    if remedy == "reboot":
        names.append("the request to reboot")
    assert set(notes.read_text().splitlines()) == {f"{when} {name}" for name in names for when in ("before", "after")}
    until(engine.reporting, [0, 1, 2])
    # A reset whose end was not stored is repeated, though the journal may have it.
    assert_is_repaired(engine, resets=[1, 2] if remedy == "reset" else [0])
    assert cluster.reboots == len(boots) == (1 if remedy == "reboot" else 0)
    until(cluster.state, {"IDLE"})
    assert "Traceback" not in engine.log
