"""The order of a reset on each kind of node, with the driver's daemons holding the GPUs."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostengine.sim.daemons import SimulatedDaemons
from tests.harness import command, refused, until

FIRST, SECOND = "00000000:18:00.0", "00000000:1F:00.0"
BOTH = f"{FIRST},{SECOND}"
MANAGER = "nvidia-fabricmanager.service"
WHOLE_NODE = [
    f"systemctl stop {MANAGER}",
    f"nvidia-smi -pm 0 -i {BOTH}",
    "nvidia-smi -r",
    f"systemctl start {MANAGER}",
    f"nvidia-smi -pm 1 -i {BOTH}",
]


@pytest.fixture
def node(prepare):
    """Makes a node of two GPUs."""

    def make(preset, mode="systemd"):
        engine = prepare(preset=preset)
        for card in engine.machine.world.cards[2:]:
            engine.machine.remove(card.slot, 5)
        daemons(engine).set_mode(mode)
        until(engine.start().reporting, [0, 1])
        until(lambda: engine.client.node_health()["overall"], "healthy")
        return engine

    return make


def daemons(engine):
    return SimulatedDaemons(engine.machine.root)


def commands(engine):
    """Those since the last call."""
    log = engine.machine.root / "commands.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return [line for line in lines if "is-active" not in line]


def rules(engine):
    return [incident["rule"] for incident in engine.client.node_health()["incidents"]]


def is_restored(engine):
    return [daemons(engine).holding(card.node) for card in engine.machine.world.cards] == [
        ["persistenced", "fabric-manager"]
    ] * 2


def job_on(engine, spawn, slot):
    job = spawn([command("hostengine-sim"), "job", slot, "--state-dir", engine.state_dir], stdout=subprocess.PIPE)
    job.stdout.readline()
    return job


def test_without_links_only_persistence_mode_makes_way_for_the_pci_reset(node):
    engine = node("l40s")
    assert "daemon (persistenced)" in engine.cli("holders").stdout
    engine.cli("set", "--reset", 1)
    assert commands(engine) == [f"nvidia-smi -pm {mode} -i {SECOND}" for mode in (0, 1)]
    assert [event["gpu"] for event in engine.events("gpu_detached")] == [1]

    engine.machine.set_fault(1, "lost")  # It cannot leave persistence mode now.
    until(lambda: engine.states()[1], "lost")
    engine.client.reset(1)
    assert commands(engine)[:2] == [f"systemctl {verb} nvidia-persistenced.service" for verb in ("stop", "start")]
    assert engine.states() == {0: "ok", 1: "ok"}


def test_hopper_resets_one_gpu_beside_a_job_and_all_after_an_error_of_the_fabric(node, spawn):
    engine = node("h100")
    job = job_on(engine, spawn, 0)
    assert [holder["daemon"] for holder in engine.client.gpu_holders(0)] == [None, "persistenced", "fabric-manager"]
    engine.machine.raise_xid(1, 48)
    until(lambda: engine.client.node_health()["overall"], "failure")
    engine.client.reset(1)
    assert commands(engine) == [f"nvidia-smi {words} -i {SECOND}" for words in ("-pm 0", "-r", "-pm 1")]
    until(lambda: rules(engine), [])

    engine.sim("sxid", 0, 12020)
    until(lambda: [rule.partition(":")[0] for rule in rules(engine)], ["sxid"])
    with refused(409, "in_use", "whole fabric.*must be idle"):
        engine.client.reset(1)
    assert (commands(engine), job.poll()) == ([], None)
    job.kill()
    job.wait()
    raised = len(engine.events("health_incident"))
    engine.client.reset(1)
    assert commands(engine) == WHOLE_NODE
    until(lambda: rules(engine), [])
    assert (len(engine.events("health_incident")), is_restored(engine)) == (raised, True)


def test_ampere_needs_fabric_manager_for_one_gpu_and_a_guest_has_no_way(node):
    engine = node("a100")
    engine.client.reset(1)
    assert f"nvidia-smi -r -i {SECOND}" in commands(engine)
    daemons(engine).stop("fabric-manager")
    engine.client.reset(1)
    assert (commands(engine), is_restored(engine)) == (WHOLE_NODE, True)

    engine.machine.set_value(1, "guest", 1)
    engine.restart()
    until(engine.reporting, [0, 1])
    with refused(409, "not_supported", "restart the virtual machine"):
        engine.client.reset(1)
    assert commands(engine) == []


def test_a_failed_reset_restores_the_daemons_and_fails_the_node_until_one_works(node):
    engine = node("h100")
    engine.machine.set_value(0, "reset_fails", 1)
    assert "does not take a reset" in engine.cli("set", "--reset", 1, "--whole-node", exits=253).stderr
    assert (commands(engine), is_restored(engine)) == (WHOLE_NODE, True)
    until(lambda: "reset_unfinished" in rules(engine))
    engine.machine.set_value(0, "reset_fails", 0)
    engine.client.reset(1)
    assert commands(engine) == WHOLE_NODE
    until(lambda: "reset_unfinished" not in rules(engine))


def test_an_engine_that_is_killed_with_fabric_manager_stopped_resets_and_starts_it(node, tmp_path):
    engine = node("h100")
    os.mkfifo(gate := tmp_path / "gate")
    smi = engine.machine.root / "usr/bin/nvidia-smi"
    smi.write_text(smi.read_text().replace("exec", f"read line < {gate}; exec"))
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.client.reset, 1, whole_node=True)
        with gate.open("w"):  # The first nvidia-smi waits for the end of this block.
            assert "fabric-manager" not in daemons(engine).running
            engine.kill()
            engine.start()
    until(lambda: is_restored(engine))
    assert commands(engine)[-3:] == WHOLE_NODE[-3:]
    until(engine.reporting, [0, 1])
    assert (rules(engine), engine.events("health_incident")) == ([], [])


def test_under_the_gpu_operator_one_gpu_can_be_reset_and_the_fabric_cannot(node):
    engine = node("h100", "operator")
    engine.client.reset(1)
    assert commands(engine) == [f"nvidia-smi {words} -i {SECOND}" for words in ("-pm 0", "-r", "-pm 1")]
    with refused(409, "not_supported", "driver container"):
        engine.client.reset(1, whole_node=True)
    daemons(engine).start("device-plugin")
    with refused(409, "not_supported", "pod of device-plugin"):
        engine.client.reset(1)
    assert (commands(engine), len(engine.events("gpu_reset_failed"))) == ([], 0)
