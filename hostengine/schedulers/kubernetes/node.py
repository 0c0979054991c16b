"""The engine's marks on its Node: what they say, and how they are set and removed."""

import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any

from hostengine.schedulers.kubernetes import client
from hostengine.schedulers.scheduler import DrainedBy, SchedulerError

DRAINED = "hostengine/drained"  # The taint's key, and the label whose value is the time of the drain.
REASON = "hostengine/reason"
CORDONED = "hostengine/cordoned"  # An annotation. An operator takes the cordon over by removing it.
TAINT = {"key": DRAINED, "effect": "NoSchedule"}
KURED = "kured"
LONGEST_REASON = 1000
TRIES = 8

# The GPU Operator runs each of these programs, which hold every GPU, on the nodes where its label is "true".
GPU_CLIENTS = [
    f"nvidia.com/gpu.deploy.{name}" for name in ("device-plugin", "dcgm", "dcgm-exporter", "gpu-feature-discovery")
]
PAUSED = "paused-for-gpu-reset"

Patch = dict[str, Any]


class Node:
    """One version of the object."""

    def __init__(self, body: Any, read_at: int) -> None:
        self.metadata = body["metadata"]
        self.labels: dict[str, str] = self.metadata.get("labels", {})
        self.annotations: dict[str, str] = self.metadata.get("annotations", {})
        self.spec = body.get("spec", {})
        self.status = body.get("status", {})
        self.read_at = read_at  # By the server's clock, so that a node's wrong one cannot put it first in the breaker.

    @property
    def other_taints(self) -> list[Any]:
        return [taint for taint in self.spec.get("taints", ()) if taint["key"] != DRAINED]

    @property
    def has_own_taint(self) -> bool:
        return any(taint["key"] == DRAINED for taint in self.spec.get("taints", ()))

    @property
    def is_cordoned(self) -> bool:
        return bool(self.spec.get("unschedulable"))

    @property
    def cordoned_by(self) -> set[str]:
        """The server records who set each field. Whoever lifts a cordon and sets it again becomes its only owner."""
        entries = self.metadata.get("managedFields", ())
        return {one["manager"] for one in entries if "f:unschedulable" in one.get("fieldsV1", {}).get("f:spec", {})}

    @property
    def has_own_cordon(self) -> bool:
        return self.is_cordoned and self.cordoned_by == {client.MANAGER} and CORDONED in self.annotations

    def drain_state(self) -> tuple[DrainedBy, str]:
        is_kureds_beside_ours = self.has_own_taint and self.cordoned_by == {KURED}
        if self.is_cordoned and not (self.has_own_cordon or is_kureds_beside_ours):
            names = ", ".join(sorted(self.cordoned_by - {client.MANAGER}))
            return DrainedBy.OTHER, f"cordoned by {names or 'an operator'}"
        if self.has_own_taint or self.has_own_cordon:
            return DrainedBy.ENGINE, self.annotations.get(REASON, "")
        return DrainedBy.NOBODY, ""

    def patch_to_drain(self, reason: str, with_cordon: bool) -> Patch:
        spec: Patch = {}
        labels: Patch = {}
        annotations: Patch = {}
        # The taint also goes beside another's cordon, or else the sick node would take work once that is lifted.
        needs_taint = not with_cordon or (self.is_cordoned and not self.has_own_cordon)
        if needs_taint and not self.has_own_taint:
            spec["taints"] = [*self.other_taints, TAINT]
        if with_cordon and not self.is_cordoned:
            spec["unschedulable"] = True
            annotations[CORDONED] = "true"
        is_out_already = self.has_own_taint or self.has_own_cordon
        if not (is_out_already and DRAINED in self.labels):
            labels[DRAINED] = str(self.read_at)
        if self.annotations.get(REASON) != reason[:LONGEST_REASON]:
            annotations[REASON] = reason[:LONGEST_REASON]
        return _changes(spec, labels, annotations)

    def patch_to_resume(self) -> Patch:
        spec: Patch = {}
        if self.has_own_taint:
            spec["taints"] = self.other_taints or None
        if self.has_own_cordon:
            spec["unschedulable"] = None
        labels = dict.fromkeys(self.labels.keys() & {DRAINED})
        annotations = dict.fromkeys(self.annotations.keys() & {REASON, CORDONED})
        return _changes(spec, labels, annotations)

    def patch_gpu_clients(self, old: str, new: str) -> Patch:
        return _changes({}, {label: new for label in GPU_CLIENTS if self.labels.get(label) == old}, {})


def _changes(spec: Patch, labels: Patch, annotations: Patch) -> Patch:
    if not (spec or labels or annotations):
        return {}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


async def read(name: str) -> Node:
    answer = await client.request("GET", f"/api/v1/nodes/{name}", f"get the node {name}")
    now = parsedate_to_datetime(answer.date).timestamp() if answer.date else time.time()
    return Node(answer.body, int(now))


async def change(name: str, make_patch: Callable[[Node], Patch]) -> None:
    """In one write, which the server refuses if the node has changed since it was read."""
    for _ in range(TRIES):
        node = await read(name)
        patch = make_patch(node)
        if not patch:
            return
        patch["metadata"]["resourceVersion"] = node.metadata["resourceVersion"]
        try:
            await client.request(
                "PATCH", f"/api/v1/nodes/{name}", f"patch the node {name}", patch, content_type=client.MERGE_PATCH
            )
        except client.ApiError as error:
            if error.status != 409:
                raise
        else:
            return
    raise SchedulerError(f"another program changed the node {name} before each of {TRIES} tries to patch it")
