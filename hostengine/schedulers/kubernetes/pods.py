"""The work that runs on the node, and its eviction."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from hostengine.schedulers.kubernetes import client

MIRROR = "kubernetes.io/config.mirror"
DEVICE_RESOURCES = ("nvidia.com/", "deviceclass.resource.kubernetes.io/")
MANAGED_BY = {"app.kubernetes.io/managed-by": "hostengine"}  # The admission policy picks our evictions by it.


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str
    has_gpu: bool
    is_leaving: bool

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


async def list_work(node_name: str) -> list[Pod]:
    """Not from the server's cache: a pod that it lacked would lose its GPU to a reset."""
    selector = f"spec.nodeName={node_name},status.phase!=Succeeded,status.phase!=Failed"
    answer = await client.get("/api/v1/pods", "list pods", {"fieldSelector": selector})
    return [_summary(pod) for pod in answer["items"] or () if not _belongs_to_node(pod["metadata"])]


async def evict(pods: Iterable[Pod]) -> list[str]:
    """Returns those that must stay for now, each with the reason."""
    blocked = []
    for pod in pods:
        if not pod.is_leaving and (reason := await _evict(pod)):
            blocked.append(f"{pod}: {reason}")
    return blocked


async def _evict(pod: Pod) -> str | None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace, "labels": MANAGED_BY},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},  # A StatefulSet's next pod has the same name.
    }
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
    try:
        await client.request("POST", path, "evict pods", eviction)
    except client.ApiError as error:
        if error.status in (404, 409):  # It has ended, or was replaced. The next list shows what is left.
            return None
        if error.status in (429, 500) and error.detail:  # A budget forbids it, or two budgets cover the pod.
            return error.detail
        if error.status in (400, 403, 422):  # A policy may protect this pod and not the next.
            return str(error)
        raise
    return None


def _belongs_to_node(metadata: Any) -> bool:
    owners = metadata.get("ownerReferences", ())
    is_daemon = any(owner["kind"] == "DaemonSet" and owner.get("controller") for owner in owners)
    return is_daemon or MIRROR in metadata.get("annotations", {})


def _summary(pod: Any) -> Pod:
    metadata = pod["metadata"]
    return Pod(metadata["namespace"], metadata["name"], metadata["uid"], _has_gpu(pod), "deletionTimestamp" in metadata)


def _has_gpu(pod: Any) -> bool:
    """In doubt it has one. So a claim counts, whichever device it is for."""
    spec = pod["spec"]
    if spec.get("resourceClaims") or pod.get("status", {}).get("extendedResourceClaimStatus"):
        return True
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        limits = container.get("resources", {}).get("limits", {})  # An extended resource must have a limit.
        if any(_is_gpu(resource) and amount != "0" for resource, amount in limits.items()):
            return True
    return False


def _is_gpu(resource: str) -> bool:
    """Plugins that share GPUs have names of their own, such as volcano.sh/vgpu-number."""
    return resource.startswith(DEVICE_RESOURCES) or "gpu" in resource.lower()
