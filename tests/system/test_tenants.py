"""Tenants on the metrics port and in the commands, with the kubelet's and a prolog's allocations."""

import os
import pwd
import signal

import pytest

from dcgmi_py import Client
from tests.harness import until
from tests.kubelet import pod


def test_pods_and_jobs_are_on_the_metrics_port_and_users_only_once_the_site_says_so(prepare, kubelet, tmp_path):
    user = pwd.getpwuid(os.getuid()).pw_name
    config = tmp_path / "node.yaml"
    config.write_text("flags: {idle_after: 1}")
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/1").write_text("7\x1b[2J")
    kubelet.pods = [pod("trainer", "nvidia1")]
    sources = ("-k", "--pod-resources-kubelet-socket", kubelet.socket, "--hpc-job-mapping-dir", tmp_path / "jobs")
    engine = prepare("--config", config, *sources).start()
    engine.machine.set_value(1, "idle", 1)

    def named(metric):
        lines = [line for line in engine.scrape().splitlines() if line.startswith(metric)]
        labels = ('tenant_pod="trainer"', 'tenant_job="7?[2J"', f'tenant_user="{user}"')
        return [any(label in line for line in lines) for label in labels]

    with engine.machine.job(1):
        until(lambda: sum(len(each["tenants"]) for each in engine.client.holders()["idle"]), 2)
        assert "GPU 1 has been idle" in engine.cli("holders").stdout
        assert "pod team/trainer" in engine.cli("top").stdout
        engine.machine.raise_xid(1, 48)
        until(lambda: named("hostengine_affected_tenant"), [True, True, False])
        assert f'"{user}"' not in engine.scrape()
        assert {each["user"] for each in engine.client.incidents()[0]["tenants"]} == {user, None}
        assert Client(engine.address).incidents()[0]["tenants"] == []

        config.write_text("flags: {idle_after: 1, names_on_metrics: true}")
        engine.process.send_signal(signal.SIGHUP)
        for metric in ("hostengine_affected_tenant", "hostengine_gpu_held_idle_seconds"):
            until(lambda metric=metric: named(metric), [True] * 3)


def test_the_pods_of_mig_instances_are_billed_by_size_and_named_for_their_own_faults(prepare, kubelet):
    flags = ("-k", "--kubernetes-virtual-gpus", "--pod-resources-kubelet-socket", kubelet.socket)
    kubelet.pods = [pod("large", "nvidia1/gi1"), pod("small", "nvidia1/gi2")]
    engine = prepare(*flags, preset="h100")
    for slot in range(2, 8):
        engine.machine.remove(slot, 5)
    engine.sim("mig", 1, "3g.40gb,1g.10gb")
    client = engine.start(env={key: value for key, value in os.environ.items() if "KUBERNETES" not in key}).client

    def held():
        return {row["key"]: row["gpu_seconds"] for row in client.usage("pod") if row["kind"] == "tenant"}

    rows = until(held)
    assert rows["team/large"] == pytest.approx(3 * rows["team/small"], abs=0.01)
    address = client.gpu("minor:1")["pci_bus_id"][4:-2].lower()
    engine.sim("log", f"NVRM: Xid (PCI:{address} GPU-I:02): 31, a page fault")
    [xid] = until(lambda: [each for each in client.events() if each["kind"] == "xid"])
    assert [each["pod"] for each in xid["tenants"]] == ["small"]
    assert 'hostengine_source_failing{source="pod_processes"} 0' in engine.scrape()
