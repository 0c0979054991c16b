"""Follows one guide on a host of its own: `GUIDE FOLDER`. Each site has what its guide takes for granted."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Mailbox

from dcgmi_py import Client
from dcgmi_py.locations import SOCKET
from tests.guides import host
from tests.guides.kubelet import Kubelet, add_definitions
from tests.guides.reader import Reader
from tests.harness import PROJECT, command, run, until
from tests.schedulers.kubernetes_cluster import GPU_NODE, Cluster
from tests.schedulers.slurm_cluster import SlurmCluster


def assert_removed():
    left = ("/opt/hostengine", "/usr/local/bin/dcgmi_py", "/etc/systemd/system/hostengine.service", SOCKET)
    assert not any(map(os.path.lexists, left))


def lab():
    mail = Mailbox("/run/mail")
    Controller(mail, "127.0.0.1", 25, ready_timeout=30).start()
    host.add_program("python3", '[ "$1" = train.py ] && [ -n "$CUDA_VISIBLE_DEVICES" ]')
    reader = Reader("lab.md", typed="mailto://127.0.0.1:25?from=gpus@lab.example&to=ada@lab.example\n")
    reader.follow(1, 2, 3, 4)
    client = Client(f"unix://{SOCKET}")
    assert client.config(0)["current"]["power_limit_w"] == 300
    bob = [*host.as_user(host.USER), "dcgmi_py"]
    assert "may have 2 GPUs" in run([*bob, "run", "-n", 3, "--", "true"], exits=225).stderr
    job = subprocess.Popen([*bob, "run", "-n", "2", "--", "cat"], stdin=subprocess.PIPE)
    until(lambda: "bob" in run([*host.as_user(host.ADMIN), "dcgmi_py", "reservations"]).stdout)
    started = client.node()["engine_started"]
    run([PROJECT / "scripts/install"])  # As for an upgrade.
    assert client.node()["engine_started"] > started
    assert "bob" in run([*host.as_user(host.ADMIN), "dcgmi_py", "reservations"]).stdout
    reader.follow(5)
    until(lambda: any(message["Subject"].startswith("[drill]") for message in mail.mailbox))
    reader.follow(6)
    assert job.poll() is None
    assert_removed()


def from_dcgm():
    """Another engine stands in for DCGM and its exporter, and dcgmi_py for a `dcgmi` that is not on the PATH."""
    counters = Path("/etc/dcgm-exporter/default-counters.csv")
    counters.parent.mkdir(exist_ok=True)
    shutil.copy(PROJECT / "hostengine/export/default-counters.csv", counters)
    if not shutil.which("dcgmi"):
        host.add_program("dcgmi", f'exec {shlex.quote(command("dcgmi_py"))} "$@"')
    old = [command("hostengine"), "--simulate", "--no-socket", "--state-dir", "/run/old"]
    host.add_service("nvidia-dcgm", old)
    host.add_service("nvidia-dcgm-exporter", ["sleep", "infinity"])
    until(lambda: subprocess.run(["curl", "-fs", "localhost:9400/ready"]).returncode, 0)
    prometheus = [f"--config.file={PROJECT}/grafana/prometheus.yml", "--storage.tsdb.path=/run/prometheus"]
    host.add_service("prometheus", [shutil.which("prometheus"), *prometheus])
    Reader("from-dcgm.md").follow(1, 2, 3, 4, 5, 6)
    assert_removed()


def slurm():
    folder = Path("/etc/slurm")
    run(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "none", folder])
    cluster = SlurmCluster(folder, gpus=8).start()
    before = cluster.conf.read_text()
    Reader("slurm.md").follow(1, 2, 3, 4, 5, 6)
    assert_removed()
    assert cluster.conf.read_text() == before
    cluster.run("sbatch", "--wait", "--gres=gpu:1", "--wrap=true")
    until(cluster.state, {"IDLE"})


def kubernetes():
    cluster = Cluster(Path(f"/run/{host.ADMIN}"))
    cluster.start()
    shutil.chown(cluster.kubeconfig, host.ADMIN)
    cluster.add_namespace("gpu-operator")
    before = cluster.add_node("n1", GPU_NODE)
    add_definitions(cluster)
    os.environ.update(KUBECONFIG=str(cluster.kubeconfig), REGISTRY="registry.example", NODE="n1")
    host.add_program("docker", 'echo "$@" >> ~/docker.log')
    kubelet = Kubelet(cluster, "n1")
    Reader("kubernetes.md", after_block=kubelet.follow_daemon_set).follow(1, 2, 3, 4, 5, 6)
    assert f"push {kubelet.image}\n" in (cluster.folder / "docker.log").read_text()
    after = cluster.node("n1")
    assert (after["spec"], after["metadata"]["labels"]) == (before["spec"], before["metadata"]["labels"])
    assert [condition["type"] for condition in after["status"]["conditions"]] == ["Ready"]


SITES = {"lab": lab, "from-dcgm": from_dcgm, "slurm": slurm, "kubernetes": kubernetes}

if __name__ == "__main__":
    host.enter(Path(sys.argv[2]))
    try:
        SITES[sys.argv[1]]()
    finally:
        subprocess.run("tail -n 30 /var/log/*engine*.log", shell=True)
