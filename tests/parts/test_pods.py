"""What needs Kubernetes's API server, which only a pod's own files lead to."""

import json
import re
import ssl
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
import trustme

from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.export import ExportError, apiserver, counters, polled
from hostengine.export.pods import Pods
from hostengine.export.polled import Polled
from hostengine.export.series import Series
from hostengine.export.settings import Kubernetes
from hostengine.export.slurm import JobLabels
from hostengine.options import parse
from hostengine.schedulers.kubernetes import client
from tests.core.bench import TEMP, Bench, uuid
from tests.kubelet import pod

USED = 252
UIDS = {name: f"{name * 8}-0000-0000-0000-000000000000" for name in "ab"}
LABELS = {"app.kubernetes.io/name": 'say "hi"', "gpu": "9", "__name__": "x", "9lives": "1", "secret": "s"}


@pytest.fixture
def api_server(tmp_path, monkeypatch):
    """What it yields makes the server refuse, once it has a status."""
    refusal = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == "Bearer t0ken" and "spec.nodeName%3Dnode7" in self.path
            if refusal:
                self.send_response(refusal["status"])
                self.send_header("Retry-After", refusal.get("retry_after", ""))
                return self.end_headers()
            if self.path.startswith("/api/v1/namespaces/team/configmaps/"):
                self.send_response(200)
                self.end_headers()
                data = {"metrics": "DCGM_FI_DEV_GPU_TEMP, gauge, Heat."} if "/good?" in self.path else {}
                return self.wfile.write(json.dumps({"data": data}).encode())
            items = [
                {"metadata": {"name": n, "namespace": "team", "uid": uid, "labels": LABELS}} for n, uid in UIDS.items()
            ]
            self.send_response(200 if is_known else 403)
            self.end_headers()
            return self.wfile.write(json.dumps({"items": items}).encode())

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("t0ken")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setattr(client, "ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        monkeypatch.setenv("NODE_NAME", "node7")
        yield refusal
        server.shutdown()


@pytest.mark.usefixtures("api_server")
def test_pods_that_share_a_gpu_have_their_labels_and_their_own_memory(kubelet, tmp_path):
    kubelet.pods = [pod("a", f"{uuid(0)}::0", f"{uuid(0)}::1"), pod("b", f"{uuid(0)}::2")]
    bench = Bench(gpus=1)
    bench.node.live.append(LiveWatch((USED, PROCESSES.id), 1))
    bench.cards[0].values |= {USED: 900, PROCESSES.id: (NvmlProcess(7, 300 * 2**20, 5, 5), NvmlProcess(8, 2**20, 1, 1))}
    chosen = Kubernetes(
        str(kubelet.socket), virtual_gpus=True, pod_labels=True, label_patterns=(re.compile("name|gpu|9"),)
    )
    settings = replace(parse([]).export, kubernetes=chosen)
    pods = Pods(bench.run(2).node, settings, lambda: None)
    for source in pods.sources:
        source._take(*source._attempt())  # With no thread, which would outlive the test.

    rows = counters.load(counters.DEFAULT_FILE)
    series = Series(
        bench.node,
        settings,
        rows,
        "node7",
        pods,
        JobLabels(bench.node, settings, print, tmp_path),
        bench.now,
        {7: UIDS["a"]}.get,
    )
    by_id = {row.field.id: row.field for row in rows.metrics}
    own = 'namespace="team",container="main",vgpu="{}"{},_9lives="1",app_kubernetes_io_name="say \\"hi\\""'.format
    assert [text.partition('hostname="node7",')[2] for text, _ in series.of_field(by_id[TEMP])] == [
        f'pod="{name}",{own(replica, "")}' for name, replica in (("a", 0), ("a", 1), ("b", 2))
    ]
    used = {"".join(re.findall(r'pod_uid="(.)', text)): value for text, value in series.of_field(by_id[USED])}
    assert used == {"": 900, "a": 300, "b": 0}


@pytest.mark.usefixtures("api_server")
def test_an_account_that_may_not_list_pods_is_told_so(tmp_path):
    (tmp_path / "token").write_text("another")
    with pytest.raises(ExportError, match=r"403.*list pods"):
        apiserver.list_pods()


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (401, "token"),
        (403, "list pods"),
        (404, "finds nothing"),
        (429, "overloaded"),
        (500, "failing"),
        (503, "failing"),
        (302, "proxy"),
    ],
)
def test_each_answer_has_its_own_advice(api_server, status, advice):
    api_server["status"] = status
    with pytest.raises(ExportError, match=f"answers {status}: .*{advice}") as refused:
        apiserver.list_pods()
    assert ("service account" in str(refused.value)) == (status in (401, 403))


@pytest.mark.parametrize(("header", "pause_s"), [("7", 7), ("86400", 600), ("-1", 0), ("", 0)])
def test_a_source_pauses_for_retry_after_even_when_it_is_hurried(api_server, monkeypatch, header, pause_s):
    api_server |= {"status": 429, "retry_after": header}
    clock = Mock(**{"sleep.side_effect": InterruptedError})  # It ends the loop.
    monkeypatch.setattr(polled, "time", clock)
    source = Polled("api_server", apiserver.list_pods, 60, print)
    source.hurry()
    with pytest.raises(InterruptedError):
        source._run(Mock())
    clock.sleep.assert_called_once_with(pause_s)


def test_counters_come_from_a_config_map(api_server):
    assert [row.name for row in counters.load_config_map("team", "good").metrics] == ["DCGM_FI_DEV_GPU_TEMP"]
    with pytest.raises(ExportError, match="team:other: the ConfigMap has no key `metrics`"):
        counters.load_config_map("team", "other")
    api_server["status"] = 403
    with pytest.raises(ExportError, match="able to get this ConfigMap"):
        counters.load_config_map("team", "good")
