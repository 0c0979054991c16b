"""The Helm chart on a real API server: what a pod's own token may do under its roles and admission policies."""

import asyncio
import json
from itertools import count

import pytest

from hostengine.schedulers.kubernetes import client
from hostengine.schedulers.kubernetes.scheduler import Kubernetes
from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from hostengine.schedulers.scheduler import Card, DrainedBy, Finding, SchedulerError
from tests.harness import PROJECT, needs, run, until
from tests.kubelet import pod_with_claim
from tests.schedulers.kubernetes_cluster import MARKS, MERGE_PATCH, kubernetes  # noqa: F401

pytestmark = [*MARKS, needs("helm")]

OWN, OTHER = "own", "other"
PLUGIN, DCGM = "nvidia.com/gpu.deploy.device-plugin", "nvidia.com/gpu.deploy.dcgm"
FOREIGN_TAINT = {"key": "operator", "effect": "NoSchedule"}
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
ALL_SETTINGS = "repair: {evict_after_s: 0, isolate_gpus: true}"
CARD = Card("0000:1a:00.0", "GPU-0", 0)
NUMBERS = count()


def helm(cluster, *words, **options):
    return run(["helm", *words], env=cluster.environment, **options)


def install(cluster, namespace, values):
    words = ("upgrade", "--install", "hostengine", PROJECT / "deploy/helm", "--create-namespace", "-f", "-")
    helm(cluster, *words, "--namespace", namespace, input=json.dumps(values))


def add_slice(cluster, node, devices, generation=1):
    listed = [
        {"name": name, "attributes": {key: {"string": text} for key, text in attributes.items()}}
        for name, attributes in devices.items()
    ]
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": listed}
    cluster.post(SLICES, {"metadata": {"generateName": f"{node}-"}, "spec": spec})


def send(cluster, token, method, path, body=None):
    """As a dry run, which passes admission like any other request."""
    headers = {"Authorization": f"Bearer {token}"} | (MERGE_PATCH if method == "PATCH" else {})
    return cluster.http.request(method, path, json=body, headers=headers, params={"dryRun": "All"})


def eviction(pod, **changes):
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "hostengine"}},
        "deleteOptions": {"preconditions": {"uid": pod["metadata"]["uid"]}},
    }
    return "POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", body | changes


def wait_until_protected(cluster, account, pod):
    """The policy knows a pod only once the server's cache has it."""
    until(lambda: "only the pods of its own node" in send(cluster, account.token, *eviction(pod)).text)


def taint_rule(selector, key="hostengine/excluded", effect="NoSchedule"):
    spec = {"deviceSelector": selector, "taint": {"key": key, "effect": effect}}
    return {"metadata": {"name": f"hostengine-{next(NUMBERS)}"}, "spec": spec}


@pytest.fixture(scope="module")
def cluster(kubernetes):  # noqa: F811
    for name in (OWN, OTHER):
        kubernetes.add_node(name, {"nvidia.com/gpu.present": "true", PLUGIN: "true", DCGM: "false"}, gpus=0)
        kubernetes.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": [FOREIGN_TAINT]}})
        add_slice(kubernetes, name, {"gpu-0": {"type": "gpu", "uuid": CARD.uuid}})
    return kubernetes


@pytest.fixture(scope="module")
def account(cluster):
    """Of the engine's pod on OWN, with all rights. The server takes up a policy a moment after it is made."""
    install(cluster, "gpu", {"repair": {"level": "reboot"}, "config": ALL_SETTINGS})
    cluster.add_pod("engine", OWN, "gpu", serviceAccountName="hostengine")
    account = cluster.account("engine", "gpu")
    elsewhere = cluster.add_pod("elsewhere", OTHER, "gpu", serviceAccountName="hostengine")
    wait_until_protected(cluster, account, elsewhere)
    until(lambda: "own node" in send(cluster, account.token, "POST", RULES, taint_rule({})).text)
    label = {"metadata": {"labels": {"rack": "7"}}}
    until(lambda: "own label" in send(cluster, account.token, "PATCH", f"/api/v1/nodes/{OWN}/status", label).text)
    return account


@pytest.fixture
def scheduler_of(account, monkeypatch, tmp_path):
    """Runs one method of the engine's own code, with the token of OWN's pod."""
    monkeypatch.setattr(client, "ACCOUNT", account.folder)
    for name, value in account.environment.items():
        monkeypatch.setenv(name, value)

    def call(node, method, *arguments, drain="taint"):
        async def once():
            scheduler = Kubernetes(node, tmp_path, KubernetesSettings(drain=drain))
            try:
                return await getattr(scheduler, method)(*arguments)
            finally:
                await scheduler.close()

        return asyncio.run(once())

    return call


def assert_refused(answer, text):
    assert "ValidatingAdmissionPolicy" in answer.text
    assert text in answer.json()["message"]


@pytest.mark.parametrize("drain", ["taint", "cordon"])
def test_the_engine_may_do_all_of_a_repair_on_its_own_node(cluster, scheduler_of, drain):
    def call(*words):
        return scheduler_of(OWN, *words, drain=drain)

    cluster.add_pod(f"job-{drain}", OWN, gpus=1)
    call("publish", [Finding("pcie", "xid", True, "GPU 0 has fallen off the bus")])
    call("announce", "repair_started", "GPU 0", True)
    call("drain", "GPU 0")
    assert call("state").drained_by == DrainedBy.ENGINE
    assert call("cluster") == (2, [OWN])
    assert call("evict") == []
    assert "deletionTimestamp" in cluster.pod(f"job-{drain}")["metadata"]
    assert call("exclude", [CARD], "GPU 0") is None
    assert len(cluster.get(RULES)["items"]) == 1
    call("reboot", "GPU 0")
    call("cancel_reboot")
    call("exclude", [], "")
    call("resume")
    call("publish", [])
    assert cluster.node(OWN)["spec"] == {"taints": [FOREIGN_TAINT]}
    assert cluster.get(RULES)["items"] == []


@pytest.mark.parametrize(
    "words",
    [("drain", "GPU 0"), ("publish", []), ("announce", "repair_started", "", True), ("exclude", [CARD], "GPU 0")],
    ids=lambda words: words[0],
)
def test_the_same_is_refused_on_another_node(scheduler_of, words):
    with pytest.raises(SchedulerError, match="hostengine may"):
        scheduler_of(OTHER, *words)


def test_a_pod_of_another_node_is_not_evicted(cluster, account, scheduler_of):
    cluster.add_pod("neighbour", OWN)
    wait_until_protected(cluster, account, cluster.add_pod("theirs", OTHER, gpus=1))
    (reason,) = scheduler_of(OTHER, "evict")
    assert "only the pods of its own node" in reason
    assert "deletionTimestamp" not in cluster.pod("theirs")["metadata"]


def test_an_eviction_needs_the_label_the_uid_and_a_pod_on_the_node(cluster, account):
    own = cluster.add_pod("ours", OWN)
    wait_until_protected(cluster, account, cluster.add_pod("waiting", None))
    assert send(cluster, account.token, *eviction(own)).is_success
    assert_refused(send(cluster, account.token, *eviction(own, metadata={"name": "ours"})), "must label")
    assert_refused(send(cluster, account.token, *eviction(own, deleteOptions={})), "UID")


@pytest.mark.usefixtures("account")
def test_other_users_are_not_held_to_the_policies(cluster):
    pod = cluster.add_pod("anybodys", OTHER)
    cluster.post(*eviction(pod, metadata={"name": "anybodys"}, deleteOptions={})[1:])
    cluster.patch(f"/api/v1/nodes/{OTHER}", {"metadata": {"labels": {"rack": "7"}}})


@pytest.mark.parametrize(
    ("part", "patch", "text"),
    [
        ("", {"metadata": {"labels": {"rack": "7"}}}, "own label"),
        ("", {"metadata": {"labels": {"kubernetes.io/hostname": None}}}, "own label"),
        ("", {"metadata": {"labels": {"kubernetes.io/hostname": OTHER}}}, "own label"),
        ("", {"metadata": {"labels": {DCGM: "true"}}}, "own label"),
        ("", {"metadata": {"labels": {PLUGIN: None}}}, "own label"),
        ("", {"metadata": {"annotations": {"note": "x"}}}, "own annotations"),
        ("", {"metadata": {"finalizers": ["example.org/stay"]}}, "no other metadata"),
        ("", {"spec": {"providerID": "x"}}, "spec"),
        ("", {"spec": {"taints": None}}, "own taint"),
        ("", {"spec": {"taints": [FOREIGN_TAINT, {"key": "hostengine/drained", "effect": "NoExecute"}]}}, "own taint"),
        ("/status", {"metadata": {"labels": {"rack": "7"}}}, "own label"),
        ("/status", {"status": {"capacity": {"cpu": "1"}}}, "only conditions"),
        ("/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, "own conditions"),
    ],
)
def test_on_its_own_node_it_may_change_only_its_own_marks(cluster, account, part, patch, text):
    assert_refused(send(cluster, account.token, "PATCH", f"/api/v1/nodes/{OWN}{part}", patch), text)


def test_the_operators_pods_may_be_paused_only_where_a_reset_is_allowed(cluster, account):
    def pause(token, node):
        patch = {"metadata": {"labels": {PLUGIN: "paused-for-gpu-reset"}}}
        return send(cluster, token, "PATCH", f"/api/v1/nodes/{node}", patch)

    assert pause(account.token, OWN).is_success
    assert_refused(pause(account.token, OTHER), "only the node")
    install(cluster, "draining", {"repair": {"level": "drain"}})
    cluster.add_pod("engine", OWN, "draining", serviceAccountName="hostengine")
    token = cluster.account("engine", "draining").token
    until(lambda: "own label" in pause(token, OWN).text)


def test_device_taints_are_its_own_and_for_its_own_pool(cluster, account):
    def create(*words, **options):
        return send(cluster, account.token, "POST", RULES, taint_rule(*words, **options))

    own = {"driver": "gpu.nvidia.com", "pool": OWN}
    assert create(own).is_success
    assert_refused(create({"driver": "gpu.nvidia.com"}), "own node")
    assert_refused(create(own, effect="NoExecute"), "own device taint")
    for rule in (taint_rule(own | {"pool": OTHER}), taint_rule(own, key="operator")):
        path = f"{RULES}/{cluster.post(RULES, rule)['metadata']['name']}"
        assert_refused(send(cluster, account.token, "DELETE", path), "hostengine may")
        cluster.delete(path)


@pytest.mark.usefixtures("account")
def test_a_token_that_is_bound_to_no_pod_changes_nothing(cluster):
    token = cluster.post("/api/v1/namespaces/gpu/serviceaccounts/hostengine/token", {"spec": {}})["status"]["token"]
    patch = {"spec": {"unschedulable": True}}
    assert_refused(send(cluster, token, "PATCH", f"/api/v1/nodes/{OWN}", patch), "only the node")
    assert_refused(send(cluster, token, *eviction(cluster.pod("engine", "gpu"))), "own node")


DEFAULT = {"list resourceslices"}
READ = DEFAULT | {"get nodes", "list nodes", "list pods"}
REPORT = {"patch nodes/status", "create events"}
DRAIN = READ | REPORT | {"patch nodes"}
OPTIONAL = {"create pods/eviction", "list devicetaintrules", "create devicetaintrules", "delete devicetaintrules"}


@pytest.mark.parametrize(
    ("values", "rights"),
    [
        ({"config": ALL_SETTINGS}, DEFAULT),
        ({"nodeConditions": True}, DEFAULT | REPORT | {"get nodes", "list nodes"}),
        ({"allowReset": True}, DRAIN),
        ({"repair": {"level": "dry-run"}, "config": ALL_SETTINGS}, READ),
        ({"repair": {"level": "reboot"}, "config": "repair: {evict_after_s: null}"}, DRAIN),
        ({"repair": {"level": "drain"}, "config": ALL_SETTINGS}, DRAIN | OPTIONAL),
    ],
)
def test_each_level_has_its_rights_and_no_more(cluster, values, rights):
    def granted(name):
        headers = {"Impersonate-User": f"system:serviceaccount:levels:{name}"}
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        answer = cluster.http.post(path, json={"spec": {"namespace": "default"}}, headers=headers).json()
        rules = answer["status"]["resourceRules"]
        return {f"{verb} {resource}" for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}

    install(cluster, "levels", values)
    until(lambda: granted("hostengine") - granted("anybody"), rights)


def test_the_plain_manifests_still_apply(cluster):
    cluster.add_namespace("gpu-operator")
    cluster.kubectl("apply", "-k", PROJECT / "deploy")
    cluster.kubectl("apply", "-f", PROJECT / "deploy/kubernetes/pod-metadata.yaml")


def test_a_default_install_names_the_pods_that_have_claims(cluster, prepare, kubelet):
    def held():
        keys = ("gpu", "GPU_I_ID", "pod", "dra_device_name", "dra_mig_profile")
        samples = [each for each in engine.series("DCGM_FI_DEV_FB_USED") if "pod" in each.labels]
        return sorted(tuple(each.labels.get(key, "") for key in keys) for each in samples)

    install(cluster, "plain", {})
    cluster.add_node("claimed")
    cluster.add_pod("engine", "claimed", "plain", serviceAccountName="hostengine")
    flags = ("-k", "--kubernetes-enable-dra", "--pod-resources-kubelet-socket", kubelet.socket)
    engine = prepare(*flags, preset="h100", wrapper=cluster.account("engine", "plain").wrapper)
    engine.machine.set_layout(1, [("3g.40gb", 1), ("1g.10gb", 1), ("1g.10gb", 1)])
    mig_uuid = until(engine.start().client.instances)[1]["uuid"]
    uuids = [card.uuid for card in engine.machine.world.cards]
    mig = {"type": "mig", "parentUUID": uuids[1]}
    devices = {
        "gpu-0": {"type": "gpu", "uuid": uuids[2]},  # The name's number says nothing.
        "gpu-1-mig-9-0-4": mig | {"profile": "3g.40gb", "uuid": mig_uuid},
        "gpu-1-mig-1g10gb-19-4": mig | {"profile": "1g.10gb"},  # Made on demand.
        "gpu-3": {"type": "gpu", "uuid": uuids[3]},
        "gpu-vfio-4": {"type": "vfio", "uuid": uuids[4]},
    }
    add_slice(cluster, "claimed", devices, generation=2)
    add_slice(cluster, "claimed", {"gpu-0": {"type": "gpu", "uuid": uuids[0]}})
    kubelet.pods = [
        pod_with_claim("whole", "claimed", "gpu-0", "gpu-vfio-4", "gpu-7"),
        pod_with_claim("sharing", "claimed", "gpu-0"),
        pod_with_claim("static", "claimed", "gpu-1-mig-9-0-4"),
        pod_with_claim("dynamic", "claimed", "gpu-1-mig-1g10gb-19-4"),
        pod_with_claim("network", "claimed", "gpu-3", driver="nic.example.org"),
    ]
    expected = [
        ("1", "1", "static", "gpu-1-mig-9-0-4", "3g.40gb"),
        ("1", "3", "dynamic", "gpu-1-mig-1g10gb-19-4", "1g.10gb"),
        ("2", "", "sharing", "gpu-0", ""),
        ("2", "", "whole", "gpu-0", ""),
    ]
    until(held, expected)
    claim = 'dra_claim_name="whole-claim",dra_claim_namespace="team",dra_driver_name="gpu.nvidia.com"'
    assert f'{claim},dra_pool_name="claimed"' in engine.scrape()
    kubelet.pods = []
    until(held, [])
