"""The real etcd and kube-apiserver on loopback. There is no kubelet, so the tests say when a pod runs and ends.

A test file imports the fixture `kubernetes`, whose cluster its tests share, and sets `pytestmark = MARKS`.
"""

import json
import os
import secrets
import ssl
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
import trustme

from tests.harness import PROJECT, free_address, needs, run, until

MARKS = [pytest.mark.schedulers, needs("etcd"), needs("kube-apiserver"), needs("kubectl"), needs("helm")]
GATES = "--feature-gates=DRADeviceTaints=true"
GPU_NODE = {"nvidia.com/gpu.present": "true"}
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}

# The engine finds its token where the kubelet mounts it. A test may not write there.
IN_POD = """
import pathlib, runpy, sys
from hostengine.schedulers.kubernetes import client
client.ACCOUNT = pathlib.Path(sys.argv[1])
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Account:
    """What a pod is given to reach the API server: a folder with `token` and `ca.crt`, and an environment."""

    def __init__(self, cluster, pod, namespace):
        self._cluster = cluster
        self.pod = pod
        self.namespace = namespace
        self._spec = cluster.get(f"/api/v1/namespaces/{namespace}/pods/{pod}")["spec"]
        self.folder = cluster.folder / f"account-{namespace}-{pod}"
        self.folder.mkdir(exist_ok=True)
        (self.folder / "ca.crt").write_bytes(cluster.authority.cert_pem.bytes())
        host, port = cluster.address.split(":")
        self.environment = {
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT": port,
            "NODE_NAME": self._spec["nodeName"],
        }
        self.rotate()

    @property
    def token(self):
        return (self.folder / "token").read_text()

    @property
    def wrapper(self):
        """For `prepare(..., wrapper=account.wrapper)`: the engine then runs as if in this pod."""
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return ("env", *variables, sys.executable, "-c", IN_POD, self.folder)

    def rotate(self):
        """A new token, bound to the pod and so to its node."""
        path = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{self._spec['serviceAccountName']}/token"
        bound = {"apiVersion": "v1", "kind": "Pod", "name": self.pod}
        (self.folder / "token.new").write_text(
            self._cluster.post(path, {"spec": {"boundObjectRef": bound}})["status"]["token"]
        )
        (self.folder / "token.new").replace(self.folder / "token")

    def kubectl(self, *arguments, **options):
        return self._cluster.kubectl("--token", self.token, *arguments, **options)


class Cluster:
    """Its methods act as the administrator."""

    def __init__(self, folder):
        self.folder = folder
        self.address = free_address()
        self.authority = trustme.CA()
        self.kubeconfig = folder / "kubeconfig"
        self.processes = {}
        self._token = secrets.token_hex()
        self._stack = ExitStack()

    def start(self):
        self._write_credentials()
        clients, peers = f"http://{free_address()}", f"http://{free_address()}"
        self._spawn(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.address.split(':')[1]}",
            "--endpoint-reconciler-type=none",  # It refuses to advertise loopback otherwise.
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={self.folder}/server.crt",
            f"--tls-private-key-file={self.folder}/server.key",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.folder}/accounts.key",
            f"--service-account-signing-key-file={self.folder}/accounts.key",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--disable-admission-plugins=TaintNodesByCondition",  # No kubelet would ever lift `not-ready`.
            "--runtime-config=resource.k8s.io/v1alpha3=true",
            GATES,
        )
        until(self._is_ready, seconds=180, pause_s=0.2)
        self.add_namespace("team")

    def start_controllers(self, *names):
        """Such as `disruption`, which works out what each budget allows."""
        self._start_component("kube-controller-manager", f"--controllers={','.join(names)}")

    def start_scheduler(self):
        self._start_component("kube-scheduler")

    def stop(self):
        self._stack.close()

    def get(self, path, **query):
        return self._answer(self.http.get(path, params=query))

    def post(self, path, body):
        return self._answer(self.http.post(path, json=body))

    def patch(self, path, body):
        return self._answer(self.http.patch(path, json=body, headers=MERGE_PATCH))

    def delete(self, path):
        return self._answer(self.http.delete(path, params={"gracePeriodSeconds": 0}))

    def kubectl(self, *arguments, exits=0, **options):
        return run(["kubectl", "--kubeconfig", self.kubeconfig, *arguments], exits, env=self.environment, **options)

    def apply(self, text, *arguments):
        self.kubectl("apply", "--validate=false", "-f", "-", *arguments, input=text)

    @property
    def environment(self):
        """For kubectl and helm."""
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder), "KUBECONFIG": str(self.kubeconfig)}

    def add_namespace(self, name):
        self.post("/api/v1/namespaces", {"metadata": {"name": name}})
        self.post(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def add_node(self, name, labels=None, gpus=8):
        resources = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
        status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})}
        return self.post("/api/v1/nodes", {"metadata": metadata, "status": status})

    def node(self, name):
        return self.get(f"/api/v1/nodes/{name}")

    def add_pod(self, name, node, namespace="team", gpus=0, phase="Running", metadata=None, **spec):
        """With no node, it is left to the scheduler."""
        container = {"name": "main", "image": "none"}
        if gpus:
            container["resources"] = {"limits": {"nvidia.com/gpu": str(gpus)}}
        pod = {
            "metadata": {"name": name} | (metadata or {}),
            "spec": {"nodeName": node, "containers": [container]} | spec,
        }
        created = self.post(f"/api/v1/namespaces/{namespace}/pods", pod)
        return self.set_phase(name, phase, namespace) if node else created

    def pod(self, name, namespace="team"):
        return self.get(f"/api/v1/namespaces/{namespace}/pods/{name}")

    def set_phase(self, name, phase, namespace="team"):
        ready = {"type": "Ready", "status": str(phase == "Running")}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
        return self.patch(path, {"status": {"phase": phase, "conditions": [ready]}})

    def account(self, pod, namespace):
        """Of a pod that was added with `serviceAccountName`."""
        return Account(self, pod, namespace)

    def install_engine(self):
        """The shipped chart with all rights, so that the engine works under its roles and admission policies."""
        values = {"repair": {"level": "reboot"}, "config": "repair: {evict_after_s: 0, isolate_gpus: true}"}
        words = ["helm", "install", "hostengine", PROJECT / "deploy/helm", "--namespace=gpu-operator", "-f", "-"]
        run([*words, "--create-namespace"], env=self.environment, input=json.dumps(values))
        # The server takes up a policy a moment after it is made.
        self.add_node("probe", gpus=0)
        headers = MERGE_PATCH | {"Authorization": f"Bearer {self.add_engine_pod('probe').token}"}
        forbidden = {"json": {"metadata": {"labels": {"a": "b"}}}, "headers": headers, "params": {"dryRun": "All"}}
        until(lambda: "ValidatingAdmissionPolicy" in self.http.patch("/api/v1/nodes/probe", **forbidden).text)
        self.delete("/api/v1/nodes/probe")

    def add_engine_pod(self, node):
        """After `install_engine`. Returns its account."""
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "hostengine", "uid": "1", "controller": True}
        name = f"hostengine-{node}"
        self.add_pod(name, node, "gpu-operator", metadata={"ownerReferences": [owner]}, serviceAccountName="hostengine")
        return self.account(name, "gpu-operator")

    def _write_credentials(self):
        server = self.authority.issue_cert("127.0.0.1")
        server.cert_chain_pems[0].write_to_path(self.folder / "server.crt")
        server.private_key_pem.write_to_path(self.folder / "server.key")
        trustme.CA().private_key_pem.write_to_path(self.folder / "accounts.key")
        self.authority.cert_pem.write_to_path(self.folder / "ca.crt")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        url = f"https://{self.address}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {self._token}"},
            verify=ssl.create_default_context(cafile=self.folder / "ca.crt"),
            trust_env=False,
            timeout=60,
        )
        self._stack.enter_context(self.http)

    def _start_component(self, program, *arguments):
        if program not in self.processes:
            common = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0", GATES)
            self._spawn(program, *common, *arguments)

    def _spawn(self, program, *arguments):
        words = ["setpriv", "--pdeathsig", "KILL", program, *arguments]  # It ends even if the tests are killed.
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen(words, stdout=log, stderr=log, env=self.environment)
        self.processes[program] = process
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _is_ready(self):
        for program, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-3000:]
        try:
            return all(self.http.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))
        except httpx.TransportError:
            return False

    @staticmethod
    def _answer(response):
        assert response.is_success, response.text
        return response.json()


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("kubernetes"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
