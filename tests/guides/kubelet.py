"""Stands in for what an API server lacks: a kubelet that runs the chart's pod, and the Prometheus Operator's kinds."""

import shlex
import shutil
from pathlib import Path

from dcgmi_py.locations import SOCKET
from tests.guides import host
from tests.harness import Engine, command

DAEMON_SETS = "/apis/apps/v1/namespaces/gpu-operator/daemonsets"
OF_REAL_HOST = ("--host-root", "--driver-root")


class Kubelet:
    def __init__(self, cluster, node):
        self._cluster = cluster
        self._node = node
        self._template = None
        self._engine = None
        self.image = None
        Path(SOCKET).parent.mkdir()
        # `kubectl exec -n NAMESPACE POD -- PROGRAM ...` runs here, as root, if the pod exists.
        kubectl = shlex.quote(shutil.which("kubectl"))
        in_pod = f'{kubectl} get "$2" "$3" "$4" > /dev/null && shift 6 && sudo {shlex.quote(command("dcgmi_py"))} "$@"'
        host.add_program("kubectl", f'[ "$1" = exec ] || exec {kubectl} "$@"\n{in_pod}')

    def follow_daemon_set(self):
        template = next((each["spec"]["template"] for each in self._cluster.get(DAEMON_SETS)["items"]), None)
        if template == self._template:
            return
        self._template = template
        if self._engine:
            self._engine.stop()
            self._cluster.delete("/api/v1/namespaces/gpu-operator/pods/engine")
        if template:
            self._start(template)

    def _start(self, template):
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "hostengine", "uid": "1", "controller": True}
        metadata = template["metadata"] | {"ownerReferences": [owner]}
        self._cluster.add_pod("engine", self._node, "gpu-operator", metadata=metadata, **template["spec"])
        container = template["spec"]["containers"][0]
        self.image = container["image"]
        flags = [flag for flag in container["args"] if not flag.startswith(OF_REAL_HOST)]
        flags += ["--state-dir", host.STATE, "--socket", SOCKET, "--node-name", self._node]
        wrapper = self._cluster.account("engine", "gpu-operator").wrapper
        self._engine = Engine(Path("/var/log"), *flags, preset="h100", wrapper=wrapper).start()


def add_definitions(cluster):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural = f"{kind.lower()}s"
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.monitoring.coreos.com"}, "spec": spec}
        cluster.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
