"""Counts the cluster's GPU nodes, and those that engines have taken out."""

import time
from math import inf

from hostengine.schedulers.kubernetes import client
from hostengine.schedulers.kubernetes.node import DRAINED
from hostengine.schedulers.scheduler import Cluster, SchedulerError

TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
RECOUNT_S = 300


class NodeCounter:
    def __init__(self, selector: str) -> None:
        self._selector = selector
        self._gpu_nodes: set[str] = set()
        self._counted_at = -inf

    async def count(self) -> Cluster:
        if time.monotonic() - self._counted_at > RECOUNT_S:
            self._gpu_nodes = await self._list_gpu_nodes()
            self._counted_at = time.monotonic()
        drained = await _list_drained()
        # A node whose GPUs have vanished may have lost the label that selects it.
        return Cluster(len(self._gpu_nodes.union(drained)), drained)

    async def _list_gpu_nodes(self) -> set[str]:
        """As rows of a table: even a node's metadata is kilobytes of labels and managedFields."""
        query = {"labelSelector": self._selector, "includeObject": "None"} | client.FROM_CACHE
        table = await client.get("/api/v1/nodes", "list nodes", query, TABLE)
        if not table["rows"]:
            raise SchedulerError(f"no GPU nodes match {self._selector}: set --kubernetes-gpu-nodes to their label")
        return {row["cells"][0] for row in table["rows"]}


async def _list_drained() -> list[str]:
    """Not from the server's cache, which may lack the drains of the last moment."""
    answer = await client.get("/api/v1/nodes", "list nodes", {"labelSelector": DRAINED}, client.ONLY_METADATA)
    nodes = [item["metadata"] for item in answer["items"] or ()]
    return [name for _, name in sorted((_seconds(node["labels"][DRAINED]), node["name"]) for node in nodes)]


def _seconds(label: str) -> int:
    return int(label) if label.isdecimal() else 0
