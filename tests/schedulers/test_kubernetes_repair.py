"""Whole repairs by the real engine, on simulated GPUs, under the chart's roles and admission policies."""

import subprocess

import pytest

from hostengine.schedulers.kubernetes.node import DRAINED, REASON, TAINT
from tests.harness import reboot, until
from tests.schedulers.kubernetes_cluster import GPU_NODE, MARKS, MERGE_PATCH
from tests.schedulers.kubernetes_cluster import kubernetes as kubernetes

pytestmark = MARKS

RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"


@pytest.fixture(scope="module")
def cluster(kubernetes):
    kubernetes.install_engine()
    return kubernetes


@pytest.fixture
def start(cluster, prepare, tmp_path):
    def start_engine(name, settings, *flags, gpus=8):
        cluster.add_node(name, GPU_NODE, gpus)
        config = tmp_path / "config.yaml"
        config.write_text(f"repair: {{settle_s: 0, {settings}}}\n")
        flags = ("--scheduler=kubernetes", f"--node-name={name}", "--repair=reboot", "--config", config, *flags)
        engine = prepare(*flags, wrapper=cluster.add_engine_pod(name).wrapper).start()
        until(lambda: failure(cluster, name), "False")
        return engine

    return start_engine


def failure(cluster, name):
    conditions = cluster.node(name)["status"]["conditions"]
    return next((one["status"] for one in conditions if one["type"] == "HostengineFailure"), None)


def waits_for(engine, text):
    until(lambda: any(text in (repair["reason"] or "") for repair in engine.client.repairs()))


def maintenance_note(engine):
    """Why a maintenance would wait."""
    number = engine.client.begin_maintenance(2**40)["id"]
    until(lambda: engine.client.maintenance(number)["state"], "waiting")
    note = engine.client.maintenance(number)["note"]
    engine.client.release_maintenance(number)
    until(lambda: engine.client.maintenance(number)["phase"], "over")
    return note


def assert_returns(cluster, engine, name):
    until(lambda: engine.client.repairs()[0]["ended"], seconds=120)
    (repair,) = engine.client.repairs()
    assert repair["state"] == "done", repair
    assert engine.client.diagnostic(repair["diagnostic"])["state"] == "passed"
    node = cluster.node(name)
    assert node["spec"] == {}
    assert DRAINED not in node["metadata"]["labels"]
    until(lambda: failure(cluster, name), "False")
    assert engine.events("scheduler_failed") == []


def test_the_pod_ends_undisturbed_and_the_node_returns_after_a_reset(cluster, start):
    engine = start("reset", "diagnostic_level: 2")
    training = cluster.add_pod("training", "reset", gpus=1)
    web = cluster.add_pod("web", "reset")
    with engine.machine.job(0):
        engine.machine.raise_xid(1, 48)
        until(lambda: cluster.node("reset")["spec"], {"taints": [TAINT]})
        assert "GPU 1" in cluster.node("reset")["metadata"]["annotations"][REASON]
        until(lambda: failure(cluster, "reset"), "True")
        waits_for(engine, "team/training")
        assert engine.events("gpu_reset") == []
    assert cluster.pod("training") == training
    cluster.set_phase("training", "Succeeded")
    assert_returns(cluster, engine, "reset")
    assert [event["gpu"] for event in engine.events("gpu_reset")] == [1]
    assert cluster.pod("web") == web
    events = cluster.get("/api/v1/namespaces/default/events", fieldSelector="involvedObject.name=reset")["items"]
    assert any("GPU 1" in event["message"] for event in events)


def test_the_node_stays_out_through_a_reboot_by_kured(cluster, start):
    def kured_sets(unschedulable):
        patch = {"spec": {"unschedulable": unschedulable}}
        headers = MERGE_PATCH | {"User-Agent": "kured/v0.0.0"}
        return cluster.http.patch("/api/v1/nodes/reboot", json=patch, headers=headers).json()["spec"]

    engine = start("reboot", "diagnostic_level: 1, evict_after_s: 0", "--kubernetes-drain=cordon")
    sentinel = engine.machine.root / "run/reboot-required"
    cluster.add_pod("service", "reboot")
    engine.machine.raise_xid(1, 79)
    until(lambda: "deletionTimestamp" in cluster.pod("service")["metadata"])
    assert cluster.node("reboot")["spec"] == {"unschedulable": True}
    assert not sentinel.exists()
    cluster.delete("/api/v1/namespaces/team/pods/service")
    until(sentinel.exists)
    assert "about to reboot" in maintenance_note(engine)
    engine.kill()
    reboot(engine.machine)
    assert kured_sets(None) == {"taints": [TAINT]}
    engine.start()
    assert_returns(cluster, engine, "reboot")
    assert not sentinel.exists()


def test_one_gpu_is_kept_back_while_the_others_work(cluster, start):
    engine = start("shared", "diagnostic_level: 1, isolate_gpus: true", gpus=0)
    gpus = engine.client.gpus()
    devices = [{"name": f"gpu-{gpu['id']}", "attributes": {"uuid": {"string": gpu["uuid"]}}} for gpu in gpus]
    pool = {"name": "shared", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": "shared", "pool": pool, "devices": devices}
    cluster.post("/apis/resource.k8s.io/v1/resourceslices", {"metadata": {"name": "shared"}, "spec": spec})
    cluster.add_pod("tenant", "shared", resourceClaims=[{"name": "gpu", "resourceClaimName": "theirs"}])
    with engine.machine.job(1):
        engine.machine.raise_xid(1, 48)
        until(lambda: [rule["spec"]["deviceSelector"]["device"] for rule in cluster.get(RULES)["items"]], ["gpu-1"])
        assert cluster.node("shared")["spec"] == {}
    assert_returns(cluster, engine, "shared")
    assert cluster.get(RULES)["items"] == []


def test_a_maintenance_waits_for_the_pod_and_returns_the_node_only_after_a_success(cluster, start, spawn):
    engine = start("upgrade", "diagnostic_level: 1")
    cluster.add_pod("last", "upgrade", gpus=1)
    words = engine.cli_command("maintenance", "--drain", "--", "false")
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token}, stderr=subprocess.PIPE)
    assert "team/last" in maintenance.stderr.readline()
    assert (cluster.node("upgrade")["spec"], engine.client.driver()["state"]) == ({"taints": [TAINT]}, "attached")
    cluster.set_phase("last", "Succeeded")
    assert maintenance.wait(60) == 1
    until(lambda: "it exited with 1" in cluster.node("upgrade")["metadata"]["annotations"][REASON])

    engine.cli("maintenance", "--drain", "--", "true")
    assert cluster.node("upgrade")["spec"] == {}

    cluster.http.patch("/api/v1/nodes/upgrade", json={"spec": {"unschedulable": True}}, headers=MERGE_PATCH)
    engine.cli("maintenance", "--drain", "--", "true")
    assert cluster.node("upgrade")["spec"] == {"unschedulable": True}
    assert engine.events("scheduler_failed") == []
