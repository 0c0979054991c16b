"""`dcgmi_py fleet` finds its hosts in a real Slurm and a real Kubernetes API server."""

import json
import os
import signal
import subprocess

import pytest

from dcgmi_py.exits import Failure
from tests.harness import command, run, until
from tests.parts.test_fleet import chosen
from tests.schedulers import kubernetes_cluster
from tests.schedulers import slurm_cluster as slurm
from tests.schedulers.kubernetes_cluster import kubernetes as kubernetes
from tests.schedulers.slurm_cluster import slurm_cluster as slurm_cluster


class TestSlurm:
    pytestmark = slurm.MARKS

    def test_a_partition_gives_its_nodes_and_srun_runs_a_maintenance(self, slurm_cluster, engine, tmp_path):
        cluster = slurm_cluster(nodes=2, lines=["PartitionName=small Nodes=n2"])
        assert [host.address for host in chosen("--partition", "main")] == ["ssh://n1", "ssh://n2"]
        assert [host.name for host in chosen("--partition", "small")] == ["n2"]
        with pytest.raises(Failure, match="no node"):
            chosen("--partition", "other")

        # In place of ssh, this runs its last argument here, where the one engine is.
        (tmp_path / "ssh").write_text('for last; do :; done; exec sh -c "$last"')
        variables = {
            "DCGMI_SSH": f"sh {tmp_path}/ssh",
            "DCGMI_REMOTE_COMMAND": f"env DCGMI_HOST=unix://{engine.client.node()['socket']} {command('dcgmi_py')}",
            "DCGMI_TOKEN": engine.token,
        }
        words = ["fleet", "maintenance", "--partition", "small", "--srun", "--format", "json", "--"]
        script = "echo $SLURMD_NODENAME$DCGMI_TOKEN"
        done = run([command("dcgmi_py"), *words, "sh", "-c", script], env=os.environ | variables)
        assert json.loads(done.stdout)[0]["maintenance"] == "done"
        assert "n2: n2\n" in done.stderr
        assert "DRAIN" not in cluster.state("n2")

        run([command("dcgmi_py"), *words, "sh", "-c", "exit 3"], 3, env=os.environ | variables)
        assert "fleet maintenance exited with 3" in cluster.reason("n2")

    def test_a_signal_lets_a_drained_node_finish_and_starts_no_other(self, slurm_cluster, prepare, spawn):
        cluster = slurm_cluster()
        engine = prepare("--scheduler", "slurm", "--node-name", "n1").start()
        until(engine.reporting, [0, 1, 2])
        job = cluster.start_job()
        hosts = f"unix://{engine.client.node()['socket']},{engine.address}"
        words = ["fleet", "maintenance", "-w", hosts, "--timeout", 50, "--drain", "--format", "json", "--", "true"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = spawn([command("dcgmi_py"), *words], start_new_session=True, **pipes)
        assert any("work is still running" in line for line in process.stderr)
        assert "DRAIN" in cluster.state()
        os.killpg(process.pid, signal.SIGTERM)
        assert any("goes on" in line for line in process.stderr)
        cluster.end_job(job)
        rows = json.loads(process.communicate(timeout=60)[0])
        assert ([row["maintenance"] for row in rows], process.returncode) == (["done", "not_started"], 143)
        assert ("DRAIN" in cluster.state(), engine.client.driver()["state"]) == (False, "attached")


class TestKubernetes:
    pytestmark = kubernetes_cluster.MARKS

    def test_a_selector_gives_nodes_with_the_pods_of_one_namespace(self, kubernetes, monkeypatch):
        for name, value in kubernetes.environment.items():
            monkeypatch.setenv(name, value)
        for name, pool in (("k1", "a"), ("k2", "a"), ("k3", "b")):
            kubernetes.add_node(name, {"pool": pool})
        kubernetes.add_namespace("agents")
        labels = {"labels": {"app.kubernetes.io/name": "hostengine"}}
        kubernetes.add_pod("engine", "k1", "agents", metadata=labels)
        kubernetes.add_pod("namesake", "k2", metadata=labels)
        assert chosen("--selector", "pool=a", "--namespace", "agents") == [
            ("k1", "kubectl://agents/engine"),
            ("k2", None),
        ]
