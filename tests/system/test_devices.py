"""Holders, and unbinding, binding and resetting a GPU."""

import fcntl
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import TEMP, command, refused, until


def job_on(engine, spawn, slot):
    job = spawn([command("hostengine-sim"), "job", slot, "--state-dir", engine.state_dir], stdout=subprocess.PIPE)
    job.stdout.readline()
    return job


def test_holders_are_named_without_their_arguments_and_also_in_a_detach(engine, spawn):
    job = job_on(engine, spawn, 1)
    for _ in range(2):
        (holder,) = engine.client.gpu_holders(1)
        assert (holder["pid"], holder["command"], holder["gpus"]) == (job.pid, "hostengine-sim", [1])
        assert engine.client.gpu_holders(2) == []
        engine.client.detach_driver()
    text = engine.cli("holders").stdout
    assert (str(job.pid) in text, "state-dir" in text) == (True, False)
    (stranger,) = engine.http.get("/v1/gpus/1/holders").json()
    assert (stranger["pid"], stranger["command"], stranger["user"]) == (job.pid, None, None)
    assert "No other process holds GPU 0" in engine.cli("holders", "-i", 0).stdout


def test_unbind_and_bind_act_only_on_a_free_card_of_the_nvidia_driver(engine, spawn):
    job = job_on(engine, spawn, 1)
    for verb in ("--unbind", "--reset"):
        assert f"hostengine-sim (process {job.pid}" in engine.cli("set", verb, 1, "--force", exits=222).stderr
    assert (job.poll(), engine.states()[1]) == (None, "ok")

    for _ in range(2):
        assert "GPU 2 at" in engine.cli("set", "--unbind", 2).stdout
        assert engine.states() == {0: "ok", 1: "ok", 2: "detached"}
    assert [event["gpu"] for event in engine.events("gpu_detached")] == [2]
    assert "bind it first" in engine.cli("set", "--reset", 2, exits=238).stderr
    engine.cli("set", "--bind", 2)
    assert engine.states()[2] == "ok"

    engine.unbind(0)
    engine.machine.bind(0, "vfio-pci")
    until(lambda: engine.client.gpu(0)["reason"], "vfio-pci")
    for operation in (engine.client.unbind, engine.client.bind, engine.client.reset):
        with refused(409, "conflict", "vfio-pci"):
            operation(0)


def test_an_unbind_that_blocks_meets_its_deadline_and_blocks_nothing_else(engine):
    with open(engine.machine.root / "dev/nvidia1") as node:  # As a kernel module holds it: no process shows.
        fcntl.flock(node, fcntl.LOCK_SH)
        with refused(409, "operation_failed", "still waits for a holder"):
            engine.client.unbind(1, timeout_s=8)
        until(engine.reporting, [0, 2])
        with refused(409, "in_use", "still busy"):
            engine.client.bind(1)
    until(lambda: engine.send("POST", "/v1/gpus/1/bind").status_code, 200)


def test_a_reset_clears_the_fault_and_keeps_the_groups_and_the_siblings(server):
    group = server.client.create_group("pair", [1, 2])["id"]
    server.cli("health", "-s", "a")
    server.cli("config", "--set", "-P", 400)
    server.machine.raise_xid(1, 48)
    until(lambda: server.client.health()["overall"], "failure")
    with ThreadPoolExecutor() as pool:
        reset = pool.submit(server.cli, "set", "--reset", 1)
        while not reset.done():
            assert {server.states()[gpu] for gpu in (0, 2, 3)} == {"ok"}
    assert "is reset" in reset.result().stdout
    assert server.machine.world.cards[1].settings == {"power_limit_mw": 400_000}
    assert server.client.config(1)["target"]["power_limit_w"] == 400
    assert server.client.group(group)["entities"] == ["gpu:1", "gpu:2"]
    until(lambda: server.client.health()["overall"], "healthy")

    server.machine.set_value(2, "reset_fails", 1)
    assert "does not take a reset" in server.cli("set", "--reset", 2, exits=253).stderr
    assert (server.states()[2], len(server.events("gpu_reset_failed"))) == ("ok", 1)
    server.machine.set_fault(3, "lost")
    until(lambda: server.states()[3], "lost")
    server.client.reset(3)
    assert server.states()[3] == "ok"
    server.client.start_diagnostic(tests=["diagnostic"], entities=[0])
    with refused(409, "in_use", "diagnostic 1"):
        server.client.reset(0)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_reset_that_is_cut_short_fails_the_node_until_the_engine_has_finished_it(engine, restarts):
    group = engine.client.create_group("pair", [1, 2])["id"]
    engine.client.set_config(group, {"power_limit_w": 200})
    with open(engine.machine.root / "dev/nvidia2") as node:
        fcntl.flock(node, fcntl.LOCK_SH)
        with refused(409, "operation_failed"):
            engine.client.reset(2, timeout_s=8)
        if restarts:
            engine.restart()
        until(lambda: [problem["kind"] for problem in engine.client.node()["problems"]], ["reset_unfinished"])
    until(lambda: engine.client.group(group)["entities"], ["gpu:1", "gpu:2"])
    assert (engine.client.node()["problems"], engine.states()[2]) == ([], "ok")
    until(lambda: engine.machine.world.cards[2].settings, {"power_limit_mw": 200_000})
    assert engine.client.config(2)["target"]["power_limit_w"] == 200


def test_what_cannot_be_seen_is_said_and_needs_force(engine):
    (namespaces := engine.machine.root / "proc/1/ns").mkdir(parents=True)
    os.symlink("pid:[4026532999]", namespaces / "pid")
    assert "may lack some" in engine.cli("holders").stdout
    assert "container" in engine.http.get("/v1/gpus/0/holders").headers["hostengine-blind-spot"]
    assert "may be unseen" in engine.cli("set", "--unbind", 0, exits=222).stderr
    engine.cli("set", "--unbind", 0, "--force")


def test_a_policy_resets_a_gpu_once_it_is_idle_and_not_twice_nor_for_a_drill(server, spawn):
    def outcomes():
        return [(event["gpu"], event["data"]["outcome"]) for event in server.events("policy_action")]

    server.cli("policy", "--set", "1,0", "-x", "-T", 95)
    assert "Reset GPU" in server.cli("policy", "--get").stdout
    job = job_on(server, spawn, 1)
    server.machine.raise_xid(1, 48)
    until(outcomes, [(1, "waits")])
    assert (job.poll(), server.events("gpu_detached")) == (None, [])
    job.kill()
    job.wait()
    until(outcomes, [(1, "waits"), (1, "succeeded")])
    server.restart()
    until(server.reporting, [0, 1, 2, 3])
    server.machine.raise_xid(1, 48)
    until(lambda: outcomes()[2:], [(1, "failed")])
    server.cli("test", "--inject", "--gpuid", 2, "-f", TEMP, "-v", 99)
    until(lambda: outcomes()[3:], [(2, "skipped")])
    assert len(server.events("gpu_reset")) == 1
