"""Real Open MPI and three engines, on simulated GPUs and NCCL."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from dcgmi_py.diagnostics.blame import blame
from dcgmi_py.diagnostics.launch import command_line, parse_hosts
from hostengine.worker.loads.collective import partners
from tests.harness import command, needs, refused, run, until

pytestmark = needs("mpirun")
# Open MPI stays off every interface but loopback.
LOCAL = {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_pml": "ob1"}


@pytest.fixture
def mndiag(cluster, tmp_path):
    hosts = ";".join(engine.address.replace("127.0.0.1", "localhost") for engine in cluster)
    flags = ["--hostList", hosts, "--node-token-file", tmp_path / "token-{port}", "--launcher", "mpirun"]
    return [command("dcgmi_py"), "mndiag", *flags]


@pytest.fixture(autouse=True)
def _local(monkeypatch):
    for name, value in LOCAL.items():
        monkeypatch.setenv(name, value)


def kinds(output):
    return [sorted(f["kind"] for r in n["report"]["results"] for f in r["findings"]) for n in json.loads(output)]


def exchanging(cluster):
    until(lambda: all(card.heavy_pid for engine in cluster for card in engine.machine.world.cards), seconds=60)


def test_sound_nodes_pass(cluster, mndiag):
    done = run([*mndiag, "-p", "mnubergemm.time_to_run=0", "-v"])
    assert "Pass (simulated)" in done.stdout
    assert done.stdout.count("with localhost") == 12
    assert "error" not in done.stdout.lower()
    assert [engine.client.diagnostic(1)["state"] for engine in cluster] == ["passed"] * 3


def test_the_slow_node_is_found_while_a_detach_waits(cluster, mndiag, spawn):
    fast, slow, _ = cluster
    slow.machine.set_value(1, "slow_link", 40)
    # A stopped worker holds the run up until the detach is seen waiting, however slow this machine is.
    coordinator = spawn([*mndiag, "-p", "time_to_run=3", "--format", "json"], stdout=subprocess.PIPE)
    exchanging(cluster)
    os.kill(worker := fast.machine.world.cards[0].heavy_pid, signal.SIGSTOP)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": {"DCGMI_TOKEN": fast.token}}
    detach = spawn(fast.cli_command("set", "--detach-driver"), **pipes)
    until(lambda: fast.events("detach_waiting"))
    assert (detach.poll(), fast.client.driver()["state"]) == (None, "attached")
    with refused(409, "in_use", "reserved for multi-node diagnostic 1"):
        fast.client.start_diagnostic(2)
    os.kill(worker, signal.SIGCONT)

    assert kinds(coordinator.communicate(timeout=60)[0]) == [[], ["slow_node"], []]
    assert coordinator.returncode == 226
    assert "for multi-node diagnostic 1 of mndiag on" in detach.communicate(timeout=60)[1]
    assert (detach.returncode, fast.machine.is_held()) == (0, False)
    assert [engine.client.diagnostic(1)["state"] for engine in cluster] == ["passed", "failed", "passed"]
    assert [result["status"] for result in slow.client.diagnostic(1)["results"]] == ["pass", "fail"]


def test_the_node_that_corrupts_data_is_named(cluster, mndiag):
    cluster[2].machine.set_value(0, "bad_link", 1)
    document = json.loads(run([*mndiag, "-p", "time_to_run=0", "-j"], exits=205).stdout)
    (test,) = document["test_categories"][0]["tests"]
    assert [(r["host_id"], r["entity_id"]) for r in test["results"] if r["status"] != "Pass"] == [(2, 0)]


def test_a_node_that_hangs_is_named_and_the_others_are_let_go(cluster, mndiag):
    cluster[1].machine.set_value(0, "work_hangs", 1)
    found = kinds(run([*mndiag, "-p", "deadline=24;time_to_run=0", "--format", "json"], exits=205).stdout)
    assert ["hang" in each for each in found] == [False, True, False]
    assert [(engine.client.leases(), len(engine.children)) for engine in cluster] == [([], 1)] * 3


def test_a_gpu_that_hangs_in_the_exchange_is_named_and_those_that_wait_are_not(cluster, mndiag, spawn):
    coordinator = spawn([*mndiag, "-p", "deadline=60;time_to_run=50", "--format", "json"], stdout=subprocess.PIPE)
    for engine in cluster:
        until(lambda e=engine: e.client.leases() and has_met_all(e.client.diagnostic(1)), seconds=60, pause_s=0.5)
    cluster[1].machine.set_value(0, "work_hangs", 1)
    output = coordinator.communicate(timeout=90)[0]
    assert ["silent in the exchange" in json.dumps(node) for node in json.loads(output)] == [False, True, False]
    assert [each.count("hang") for each in kinds(output)] == [0, 0, 0]  # Silence is no proof of a fault.
    assert coordinator.returncode == 198


def has_met_all(report):
    return all(sum(name.endswith("wrong_words") for name in each["figures"]) == 2 for each in report["results"])


def test_a_node_that_freezes_is_named(cluster, mndiag, spawn):
    coordinator = spawn([*mndiag, "-p", "time_to_run=3600", "--lease", 10], stderr=subprocess.PIPE)
    exchanging(cluster)
    ranks = psutil.Process(coordinator.pid).children(recursive=True)
    next(rank for rank in ranks if rank.environ().get("OMPI_COMM_WORLD_RANK") == "2").suspend()
    ports = [engine.address.partition(":")[2] for engine in cluster]
    assert f"Error: localhost:{ports[2]} hung" in coordinator.communicate(timeout=90)[1]
    assert coordinator.returncode == 197


def test_the_slow_one_of_1024_nodes_is_found_from_72_rounds():
    hosts = parse_hosts(";".join(f"node{number}.cluster.example" for number in range(1024)))
    assert max(map(len, command_line("srun", [], hosts, {"hosts": hosts}))) < 2**17  # Linux's limit for one word.
    rounds = [list(partners(node, 1024)) for node in range(1024)]
    nodes = []
    for node, others in enumerate(rounds):
        assert all(other is None or rounds[other][turn] == node for turn, other in enumerate(others))
        figures = {f"node_{other}_gb_per_s": 9 if 700 in (node, other) else 40 for other in set(others) - {None}}
        nodes.append([{"gpu": 0, "figures": figures}])
    settings = {"slower_than_siblings_pcnt": 30, "min_bandwidth": 0, "min_all_reduce_bandwidth": 0}
    assert [node for node, found in enumerate(blame(nodes, ["node"] * 1024, settings)) if found] == [700]


def test_a_node_that_cannot_be_reserved_frees_the_others(cluster, mndiag):
    with cluster[1].machine.job(0):
        assert "a job is using GPU 0" in run(mndiag, exits=222).stderr
    cluster[2].stop()
    assert "no engine is running" in run(mndiag, exits=197).stderr
    assert [engine.client.leases() for engine in cluster[:2]] == [[], []]


@pytest.mark.parametrize("change", ["unbind", "impatient detach"])
def test_what_cannot_wait_stops_it_on_every_node(cluster, mndiag, spawn, change):
    coordinator = spawn([*mndiag, "-p", "time_to_run=3600"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    exchanging(cluster)
    cluster[1].unbind(0) if change == "unbind" else cluster[1].cli("set", "--detach-driver", "--wait", 1)
    assert "detached" in coordinator.communicate(timeout=60)[1]
    assert coordinator.returncode == 190
    assert [engine.client.diagnostic(1)["stopped_by"] for engine in cluster] == ["request", "detach", "request"]


def test_a_killed_coordinator_leaves_no_node_reserved(cluster, mndiag, spawn):
    coordinator = spawn([*mndiag, "-p", "time_to_run=3600", "--lease", 10])
    exchanging(cluster)
    coordinator.kill()
    until(lambda: [(engine.client.leases(), len(engine.children)) for engine in cluster], [([], 1)] * 3)


def test_a_lease_runs_out_and_an_attach_waits_until_then(engine):
    lease = engine.client.take_lease("a script", ttl_s=8)
    with refused(409, "conflict", "is reserved, and not measured"):
        engine.client.finish_lease(lease["id"])
    engine.client.attach_driver()
    assert "a script" in engine.events("attach_waiting")[0]["message"]
    until(lambda: engine.client.diagnostic(lease["id"])["stopped_by"], "lease")
    with refused(404, "unknown_lease"):
        engine.client.renew_lease(lease["id"])


def test_a_detach_whose_client_has_left_does_not_happen_later(engine, spawn):
    lease = engine.client.take_lease("a script", ttl_s=300)
    detach = spawn(engine.cli_command("set", "--detach-driver"), env={"DCGMI_TOKEN": engine.token})
    until(lambda: engine.events("detach_waiting"))
    detach.kill()
    until(lambda: engine.events("detach_abandoned"))
    engine.client.stop_diagnostic(lease["id"])
    assert engine.client.driver()["state"] == "attached"


def test_srun_gets_the_hosts_in_their_order(mndiag, tmp_path):
    """A script stands in for Slurm."""
    (srun := tmp_path / "srun").write_text(
        '#!/bin/sh\necho "$1 $2 $4" $(cat "$SLURM_HOSTFILE") >"$0.log"\nshift 4\n'
        'exec mpirun --allow-run-as-root --oversubscribe -np 3 "$@"\n'
    )
    srun.chmod(0o755)
    flags = ["--launcher", "srun", "--launcher-flags=--mpi=pmix", "-p", "time_to_run=0"]
    run([*mndiag, *flags], env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (tmp_path / "srun.log").read_text() == f"--ntasks=3 --distribution=arbitrary --mpi=pmix{' localhost' * 3}\n"
    assert "cannot start srun" in run([*mndiag, *flags], exits=194, env={"PATH": "/nowhere"}).stderr


def test_ranks_that_have_reported_are_not_taken_for_hung_while_another_waits_for_its_engine(cluster, mndiag, spawn):
    coordinator = spawn([*mndiag, "-p", "time_to_run=3600", "--lease", 10], stderr=subprocess.PIPE)
    exchanging(cluster)
    frozen = psutil.Process(cluster[2].process.pid)
    frozen.suspend()
    try:
        errors = coordinator.communicate(timeout=120)[1]
    finally:
        frozen.resume()
    assert [engine.address.partition(":")[2] in errors for engine in cluster] == [False, False, True], errors
    assert coordinator.returncode == 197
