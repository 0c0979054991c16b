"""Asks Kubernetes's API server for what the kubelet does not tell of a pod: its UID and its labels."""

import os
import ssl
from pathlib import Path
from typing import NamedTuple

from dcgmi_py.locations import join_address
from dcgmi_py.text import read_text
from hostengine.export import ExportError

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
DEADLINE_S = 10


class Metadata(NamedTuple):
    uid: str
    labels: dict[str, str]


def list_pods() -> dict[tuple[str, str], Metadata]:
    """Those of this node, by namespace and name."""
    host, port, node = (
        os.environ.get(name) for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "NODE_NAME")
    )
    if not (host and port and node):
        raise ExportError("pods' labels and UIDs need an engine that runs in a pod, with $NODE_NAME set")
    import httpx

    token = read_text(ACCOUNT / "token", ExportError).strip()  # Read afresh, as it is rotated.
    try:
        response = httpx.get(
            f"https://{join_address(host, int(port))}/api/v1/pods",
            # Version 0 is served from the server's cache, and this form leaves out all but the metadata.
            params={"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"},
            headers={
                "Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
                "Authorization": f"Bearer {token}",
            },
            verify=ssl.create_default_context(cadata=read_text(ACCOUNT / "ca.crt", ExportError)),
            trust_env=False,
            timeout=DEADLINE_S,
        )
    except httpx.HTTPError as error:
        raise ExportError(f"no answer from the API server ({type(error).__name__})") from None
    if not response.is_success:
        raise ExportError(
            f"the API server answers {response.status_code}: the service account must be able to list pods"
        )
    found = (item["metadata"] for item in response.json()["items"] or ())
    return {(pod["namespace"], pod["name"]): Metadata(pod["uid"], pod.get("labels", {})) for pod in found}
