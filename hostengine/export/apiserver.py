"""Asks Kubernetes's API server for what the kubelet does not tell: a pod's UID and labels, and a ConfigMap."""

import asyncio
import os
from typing import Any, NamedTuple

from hostengine.export import ExportError
from hostengine.schedulers.kubernetes import client


class Metadata(NamedTuple):
    uid: str
    labels: dict[str, str]


def list_pods() -> dict[tuple[str, str], Metadata]:
    """Those of this node, by namespace and name."""
    node = os.environ.get("NODE_NAME")
    if not node:
        raise ExportError("pods' labels and UIDs need an engine that runs in a pod, with $NODE_NAME set")
    answer = get("/api/v1/pods", "list pods", client.ONLY_METADATA, fieldSelector=f"spec.nodeName={node}")
    found = (item["metadata"] for item in answer["items"] or ())
    return {(pod["namespace"], pod["name"]): Metadata(pod["uid"], pod.get("labels", {})) for pod in found}


def read_config_map(namespace: str, name: str) -> dict[str, str]:
    answer = get(f"/api/v1/namespaces/{namespace}/configmaps/{name}", "get this ConfigMap")
    return dict(answer.get("data", {}))


def get(path: str, purpose: str, accept: str = client.JSON, **query: str) -> Any:
    """It blocks, so it is for a source's own thread."""
    try:
        return asyncio.run(client.get(path, purpose, query | client.FROM_CACHE, accept))
    except client.ApiError as error:
        raise ExportError(str(error), error.retry_after_s) from error
