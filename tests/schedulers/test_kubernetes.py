"""`Kubernetes` against the real API server. No kubelet and no kured run: the tests do what those would."""

import asyncio
import itertools
import signal

import pytest

from hostengine.schedulers.kubernetes import client, conditions, node
from hostengine.schedulers.kubernetes.scheduler import Kubernetes
from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from hostengine.schedulers.scheduler import Card, DrainedBy, Finding, SchedulerError
from tests.harness import needs, until
from tests.schedulers.kubernetes_cluster import GPU_NODE, MARKS, MERGE_PATCH
from tests.schedulers.kubernetes_cluster import kubernetes as kubernetes

pytestmark = MARKS
both_modes = pytest.mark.parametrize("mode", ["taint", "cordon"])

NUMBERS = itertools.count()
THEIR_TAINT = {"key": "example.com/theirs", "effect": "NoSchedule"}
XID = Finding("driver", "fatal_xid", True, "GPU 1: XID 79")
CARDS = [Card(f"00000000:{bus}:00.0", f"GPU-{bus}", minor) for minor, bus in enumerate(("1A", "1B", "1C"))]


class Agent:
    """A new node with an engine's pod, whose `Kubernetes` is called as if its methods were not async."""

    def __init__(self, cluster, runner, root, monkeypatch, gpus=8, **settings):
        self.admin = cluster
        self.runner = runner
        self.name = f"node{next(NUMBERS):03}"
        self.sentinel = root / "run/reboot-required"
        cluster.add_node(self.name, GPU_NODE, gpus)
        self.account = cluster.add_engine_pod(self.name)
        self.scheduler = Kubernetes(self.name, root, KubernetesSettings(**settings))
        self._monkeypatch = monkeypatch

    def __getattr__(self, method):
        def call(*arguments):
            self._monkeypatch.setattr(client, "ACCOUNT", self.account.folder)
            for name, value in self.account.environment.items():
                self._monkeypatch.setenv(name, value)
            return self.runner.run(getattr(self.scheduler, method)(*arguments))

        return call

    @property
    def node(self):
        return self.admin.node(self.name)

    @property
    def conditions(self):
        return {condition["type"]: condition for condition in self.node["status"]["conditions"]}

    def edit(self, patch, manager="operator"):
        path = f"/api/v1/nodes/{self.name}"
        self.admin.http.patch(path, json=patch, headers=MERGE_PATCH | {"User-Agent": manager}).raise_for_status()

    def add_pod(self, name, **options):
        self.admin.add_pod(f"{self.name}-{name}", self.name, **options)
        return f"team/{self.name}-{name}"

    def is_leaving(self, name):
        return "deletionTimestamp" in self.admin.pod(f"{self.name}-{name}")["metadata"]


@pytest.fixture(scope="module")
def cluster(kubernetes):
    kubernetes.install_engine()
    return kubernetes


@pytest.fixture
def agent(cluster, tmp_path, monkeypatch):
    made = []

    def make(**settings):
        made.append(Agent(cluster, runner, tmp_path, monkeypatch, **settings))
        return made[-1]

    with asyncio.Runner() as runner:
        yield make
        for one in made:
            one.close()
            cluster.delete(f"/api/v1/nodes/{one.name}")


@pytest.mark.parametrize(
    ("mode", "spec"),
    [("taint", {"taints": [THEIR_TAINT, node.TAINT]}), ("cordon", {"taints": [THEIR_TAINT], "unschedulable": True})],
)
def test_a_drain_is_safe_to_repeat_and_a_resume_leaves_no_trace(agent, mode, spec):
    one = agent(drain=mode)
    one.edit({"spec": {"taints": [THEIR_TAINT]}})
    before = one.node
    assert one.state().drained_by == DrainedBy.NOBODY
    one.drain("first")
    one.edit({"metadata": {"labels": {node.DRAINED: "5"}}})
    one.drain('GPU 1: "XID 79"')
    drained = one.node
    one.drain('GPU 1: "XID 79"')
    assert one.node == drained
    assert drained["spec"] == spec
    assert drained["metadata"]["labels"][node.DRAINED] == "5"
    assert one.state()[:2] == (DrainedBy.ENGINE, 'GPU 1: "XID 79"')
    one.resume()
    one.resume()
    assert one.node["spec"] == before["spec"]
    assert one.node["metadata"]["labels"] == before["metadata"]["labels"]
    assert "annotations" not in one.node["metadata"]


@both_modes
def test_an_earlier_cordon_stays(agent, cluster, mode):
    one = agent(drain=mode)
    cluster.kubectl("cordon", one.name)
    one.drain("sick")
    assert one.state()[:2] == (DrainedBy.OTHER, "cordoned by kubectl")
    one.resume()
    assert one.node["spec"] == {"unschedulable": True}


@both_modes
def test_a_sick_node_stays_out_when_an_earlier_cordon_is_lifted(agent, mode):
    one = agent(drain=mode)
    one.edit({"spec": {"unschedulable": True}})
    one.drain("sick")
    one.edit({"spec": {"unschedulable": None}})
    assert one.node["spec"] == {"taints": [node.TAINT]}
    assert one.state().drained_by == DrainedBy.ENGINE


@pytest.mark.parametrize(
    ("mode", "commands"),
    [
        ("taint", ["cordon {}"]),
        ("cordon", ["uncordon {}", "cordon {}"]),
        ("cordon", ["annotate node {} hostengine/cordoned-"]),
    ],
)
def test_a_later_cordon_stays(agent, cluster, mode, commands):
    one = agent(drain=mode)
    one.drain("sick")
    for command in commands:
        cluster.kubectl(*command.format(one.name).split())
    assert one.state().drained_by == DrainedBy.OTHER
    one.drain("still sick")
    one.resume()
    assert one.node["spec"] == {"unschedulable": True}


def test_kubectl_writes_nothing_to_a_cordoned_node_which_is_why_the_taint_is_the_default(agent, cluster):
    one = agent(drain="cordon")
    one.drain("sick")
    before = one.node
    cluster.kubectl("cordon", one.name)
    assert one.node == before


@both_modes
def test_what_an_operator_writes_between_the_read_and_the_write_stays(agent, monkeypatch, mode):
    one = agent(drain=mode)
    theirs = {"unschedulable": True, "taints": [THEIR_TAINT]}
    read = node.read

    async def read_and_be_overtaken(name):
        found = await read(name)
        monkeypatch.setattr(node, "read", read)
        one.edit({"spec": theirs})
        return found

    monkeypatch.setattr(node, "read", read_and_be_overtaken)
    one.drain("sick")
    assert one.node["spec"]["taints"] == [THEIR_TAINT, node.TAINT]
    one.resume()
    assert one.node["spec"] == theirs


@both_modes
def test_an_operator_can_put_the_node_back(agent, mode):
    one = agent(drain=mode)
    one.drain("sick")
    one.edit({"spec": {"unschedulable": None, "taints": None}})
    assert one.state().drained_by == DrainedBy.NOBODY
    one.resume()
    assert one.cluster().drained == []


def test_the_breaker_counts_gpu_nodes_and_orders_the_drains(agent, cluster):
    first, second, third, unlabelled, _ = (agent() for _ in range(5))
    cluster.add_node("without-gpus", gpus=0)
    for one, second_of_drain in ((first, "100"), (second, "99"), (third, "100"), (unlabelled, "101")):
        one.drain("sick")
        one.edit({"metadata": {"labels": {node.DRAINED: second_of_drain}}})
    unlabelled.edit({"metadata": {"labels": dict.fromkeys(GPU_NODE)}})
    assert third.cluster() == (5, [second.name, first.name, third.name, unlabelled.name])
    second.resume()
    assert third.cluster() == (5, [first.name, third.name, unlabelled.name])


@pytest.mark.parametrize(("selector", "text"), [("a=b", "no GPU nodes match a=b"), ("a b", "400.*unable to parse")])
def test_a_selector_that_is_wrong_is_no_count(agent, selector, text):
    with pytest.raises(SchedulerError, match=text):
        agent(gpu_nodes=selector).cluster()


def test_what_counts_as_work(agent):
    one, other = agent(), agent()
    other.add_pod("elsewhere", gpus=1)
    daemon = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": True}
    one.add_pod("daemon", gpus=1, metadata={"ownerReferences": [daemon]})
    one.add_pod("mirror", metadata={"annotations": {"kubernetes.io/config.mirror": "1"}})
    one.add_pod("succeeded", gpus=1, phase="Succeeded")
    one.add_pod("failed", gpus=1, phase="Failed")

    def asking(resource, amount):
        return [{"name": "c", "image": "none", "resources": {"limits": {resource: amount}}}]

    with_gpu = [
        one.add_pod("claim", resourceClaims=[{"name": "gpu", "resourceClaimName": "some"}]),
        one.add_pod("init", initContainers=asking("nvidia.com/gpu", "1")),
        one.add_pod("mig", containers=asking("nvidia.com/mig-1g.10gb", "1")),
        one.add_pod("pending", gpus=1, phase="Pending"),
        one.add_pod("running", gpus=8),
        one.add_pod("shared", containers=asking("volcano.sh/vgpu-number", "1")),
    ]
    without = [one.add_pod("web"), one.add_pod("zero", containers=asking("nvidia.com/gpu", "0"))]
    assert one.state()[2:] == (with_gpu, without)


@needs("kube-controller-manager")
def test_eviction_respects_a_budget_and_names_it(agent, cluster):
    cluster.start_controllers("disruption")
    one = agent()
    guarded = one.add_pod("guarded", gpus=1, metadata={"labels": {"app": "model"}})
    free = one.add_pod("plain", gpus=1)
    one.add_pod("web")
    budgets = "/apis/policy/v1/namespaces/team/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "model"}}}
    cluster.post(budgets, {"metadata": {"name": "serving"}, "spec": spec})
    until(lambda: cluster.get(f"{budgets}/serving")["status"]["currentHealthy"], 1, seconds=60)
    assert one.evict() == [f"{guarded}: The disruption budget serving needs 1 healthy pods and has 1 currently"]
    assert [one.is_leaving(name) for name in ("guarded", "plain", "web")] == [False, True, False]
    assert one.state().work == [guarded, free]  # Until its kubelet has ended it.

    cluster.post(budgets, {"metadata": {"name": "second"}, "spec": spec})
    assert "more than one PodDisruptionBudget" in one.evict()[0]
    cluster.delete(f"{budgets}/second")

    agent().add_pod("replica", gpus=1, metadata={"labels": {"app": "model"}})
    until(one.evict, [], pause_s=0.2)
    assert one.is_leaving("guarded")
    assert one.evict_others() == []
    assert one.is_leaving("web")
    assert "deletionTimestamp" not in cluster.pod(one.account.pod, one.account.namespace)["metadata"]


@both_modes
def test_the_node_stays_out_through_kureds_cordon_and_uncordon(agent, mode):
    one = agent(drain=mode)
    one.drain("sick")
    one.reboot("sick")
    one.reboot("sick")
    assert [path.name for path in one.sentinel.parent.iterdir()] == ["reboot-required"]
    for unschedulable in (True, None):
        one.edit({"spec": {"unschedulable": unschedulable}}, manager="kured/v0.0.0 (linux/amd64)")
        assert one.state().drained_by == DrainedBy.ENGINE
    assert one.node["spec"] == {"taints": [node.TAINT]}
    one.cancel_reboot()
    one.cancel_reboot()
    one.resume()
    assert not one.sentinel.exists()
    assert one.node["spec"] == {}


def test_the_operators_gpu_clients_are_paused_and_only_those_come_back(agent):
    one = agent()
    plugin, exporter, dcgm = (f"nvidia.com/gpu.deploy.{name}" for name in ("device-plugin", "dcgm-exporter", "dcgm"))
    one.edit({"metadata": {"labels": {plugin: "true", exporter: "false", dcgm: "paused-for-driver-upgrade"}}})
    before = one.node["metadata"]["labels"]
    one.pause_gpu_clients()
    assert one.node["metadata"]["labels"] == before | {plugin: "paused-for-gpu-reset"}
    one.resume_gpu_clients()
    assert one.node["metadata"]["labels"] == before


def test_conditions_are_written_when_they_change(agent):
    one = agent()
    one.publish([])
    assert {kind: condition["status"] for kind, condition in one.conditions.items()} == {
        "Ready": "True",
        "HostengineFailure": "False",
        "HostengineWarning": "False",
    }
    one.publish([XID])
    failure = one.conditions["HostengineFailure"]
    assert (failure["status"], failure["reason"], failure["message"]) == ("True", "FatalXid", "GPU 1: XID 79")
    assert one.conditions["HostengineWarning"]["status"] == "False"
    before = one.node
    one.publish([XID._replace(message="GPU 1: XID 79, twice")])
    assert one.node == before
    one.publish([XID._replace(is_failure=False)])
    assert [one.conditions[f"Hostengine{kind}"]["status"] for kind in ("Failure", "Warning")] == ["False", "True"]


def test_the_heartbeat_moves_and_the_transition_does_not(agent, cluster, monkeypatch):
    monkeypatch.setattr(conditions, "HEARTBEAT_S", 0.1)
    one = agent()
    one.publish([XID])
    long_ago = "2020-01-01T00:00:00Z"
    aged = [old | {"lastHeartbeatTime": long_ago, "lastTransitionTime": long_ago} for old in one.conditions.values()]
    cluster.patch(f"/api/v1/nodes/{one.name}/status", {"status": {"conditions": aged}})
    one.runner.run(
        asyncio.to_thread(until, lambda: one.conditions["HostengineFailure"]["lastHeartbeatTime"] > long_ago)
    )
    assert one.conditions["HostengineFailure"]["lastTransitionTime"] == long_ago


def test_kubectl_describes_the_events(agent, cluster):
    one = agent()
    one.announce("repair_started", "GPU 1 has fallen off the bus", True)
    lines = cluster.kubectl("describe", "node", one.name).stdout.splitlines()
    assert lines[-1].split()[:2] == ["Warning", "RepairStarted"]
    assert lines[-1].endswith("hostengine  GPU 1 has fallen off the bus")


def test_a_rotated_token_is_used_and_no_error_shows_one(agent):
    one = agent()
    one.state()
    forged = one.account.token[:-8] + "A" * 8
    (one.account.folder / "token").write_text(forged)
    with pytest.raises(SchedulerError, match="401") as refused:
        one.state()
    assert forged[-40:] not in str(refused.value)
    one.account.rotate()
    assert one.state().drained_by == DrainedBy.NOBODY


def test_an_account_without_rights_is_told_which_it_lacks(agent, cluster):
    one = agent()
    one.add_pod("plain")
    one.account = cluster.account(f"{one.name}-plain", "team")
    with pytest.raises(SchedulerError, match=f"403: the service account must be able to get the node {one.name}"):
        one.drain("sick")


def test_a_frozen_server_is_an_error_and_then_is_asked_again(agent, cluster, monkeypatch):
    one = agent()
    server = cluster.processes["kube-apiserver"]
    server.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "DEADLINE_S", 0.2)
            with pytest.raises(SchedulerError, match=r"no answer from the API server within 0\.2 s"):
                one.publish([XID])
    finally:
        server.send_signal(signal.SIGCONT)
    one.publish([XID])
    assert one.conditions["HostengineFailure"]["status"] == "True"


SLICES = "/apis/resource.k8s.io/v1/resourceslices"


def offer(one):
    """As NVIDIA's DRA driver does: a card by its UUID, one as two MIG devices, and one by its address."""
    attributes = {
        "gpu-0": {"uuid": "GPU-1A"},
        "gpu-1-mig-a": {"uuid": "MIG-a", "parentUUID": "GPU-1B"},
        "gpu-1-mig-b": {"uuid": "MIG-b", "parentUUID": "GPU-1B"},
        "gpu-2": {"resource.kubernetes.io/pciBusID": "0000:1c:00.0"},
    }
    devices = [
        {"name": name, "attributes": {key: {"string": value} for key, value in given.items()}}
        for name, given in attributes.items()
    ]
    pool = {"name": one.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": one.name, "pool": pool, "devices": devices}
    one.admin.post(SLICES, {"metadata": {"name": one.name}, "spec": spec})


def excluded(one):
    rules = one.admin.get("/apis/resource.k8s.io/v1alpha3/devicetaintrules")["items"]
    selectors = [rule["spec"]["deviceSelector"] for rule in rules]
    return sorted(selector["device"] for selector in selectors if selector["pool"] == one.name)


def test_exactly_the_named_cards_are_excluded(agent, cluster):
    one, other = agent(gpus=0), agent(gpus=0)
    offer(one)
    offer(other)
    assert other.exclude(CARDS[:1], "sick") is None
    for _ in range(2):
        assert one.exclude(CARDS[:2], "sick") is None
        assert excluded(one) == ["gpu-0", "gpu-1-mig-a", "gpu-1-mig-b"]
    assert one.exclude(CARDS[2:], "sick") is None
    assert excluded(one) == ["gpu-2"]
    cluster.delete(f"{SLICES}/{one.name}")  # The DRA driver restarts.
    assert one.exclude(CARDS[2:], "sick") is None
    assert "does not offer the GPU at 00000000:1B:00.0" in one.exclude(CARDS[1:], "sick")
    assert excluded(one) == ["gpu-2"]
    assert one.exclude([], "") is None
    assert (excluded(one), excluded(other)) == ([], ["gpu-0"])


def test_the_device_plugin_offers_no_way(agent):
    one = agent()
    assert "device plugin" in one.exclude(CARDS[:1], "sick")
    assert one.exclude([], "") is None


@needs("kube-scheduler")
def test_the_real_scheduler_passes_over_an_excluded_gpu_and_a_drained_node(agent, cluster):
    one = agent(gpus=0)
    offer(one)
    assert one.exclude(CARDS[:2], "sick") is None
    one.drain("sick")
    claims = "/apis/resource.k8s.io/v1/namespaces/team/resourceclaims"
    cluster.post("/apis/resource.k8s.io/v1/deviceclasses", {"metadata": {"name": "any"}, "spec": {}})
    cluster.start_scheduler()

    def submit(name):
        requests = [{"name": "gpu", "exactly": {"deviceClassName": "any"}}]
        cluster.post(claims, {"metadata": {"name": name}, "spec": {"devices": {"requests": requests}}})
        wanted = [{"name": "gpu", "resourceClaimName": name}]
        cluster.add_pod(name, None, resourceClaims=wanted, nodeSelector={"kubernetes.io/hostname": one.name})

    def why_pending(name):
        return " ".join(one.get("message", "") for one in cluster.pod(name)["status"].get("conditions", ()))

    submit("first")
    until(lambda: "untolerated taint" in why_pending("first"), seconds=60)
    one.resume()
    until(lambda: cluster.pod("first")["spec"].get("nodeName"), one.name)
    assert cluster.get(f"{claims}/first")["status"]["allocation"]["devices"]["results"][0]["device"] == "gpu-2"
    submit("second")
    until(lambda: "cannot allocate all claims" in why_pending("second"))
    one.exclude([], "")
    cluster.patch("/api/v1/namespaces/team/pods/second", {"metadata": {"labels": {"try": "again"}}})
    until(lambda: cluster.pod("second")["spec"].get("nodeName"), one.name)
