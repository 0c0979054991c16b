"""Which GPU or MIG instance a device of NVIDIA's DRA driver is.

The kubelet gives only its name. The number in `gpu-3` has been the index in some releases of that driver and the minor
in others, so the UUIDs come from the node's ResourceSlices.
"""

import os
import re
from typing import Any, NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.node import Node
from hostengine.export import ExportError, apiserver
from hostengine.export.kubelet import DRA_DRIVER, Claim

_PLACEMENT = re.compile(r"gpu-\d+-mig-.+-\d+-(\d+)")  # The profile's name and id, and the first memory slice.


class Device(NamedTuple):
    gpu_uuid: str
    mig_profile: str | None = None
    mig_uuid: str | None = None
    mig_start: int | None = None  # An instance that is made only when it is claimed has this in place of a UUID.


def list_devices() -> dict[tuple[str, str], Device]:
    """By pool and name. While a pool is being replaced, its newer generation counts."""
    node_name = os.environ.get("NODE_NAME")
    if not node_name:
        raise ExportError("DRA claims need an engine that runs in a pod, with $NODE_NAME set")
    found = {}
    selector = f"spec.nodeName={node_name},spec.driver={DRA_DRIVER}"
    answer = apiserver.get("/apis/resource.k8s.io/v1/resourceslices", "list resourceslices", fieldSelector=selector)
    specs = [item["spec"] for item in answer["items"] or ()]
    for spec in sorted(specs, key=lambda spec: spec["pool"]["generation"]):
        for listed in spec.get("devices") or ():
            if device := _device(listed):
                found[spec["pool"]["name"], listed["name"]] = device
    return found


def is_device_of(node: Node, entity: Entity, device: Device) -> bool:
    gpu = node.registry.gpus[entity.root]
    if gpu.uuid != device.gpu_uuid:
        return False
    instance = node.registry.instances.get(entity)
    if not instance:
        return device.mig_profile is None
    for part in node.instances.layouts[gpu].slices:
        if part.nvml_id == instance.nvml_ids[0]:
            if device.mig_uuid:
                return any(compute.uuid == device.mig_uuid for compute in part.compute)
            return device.mig_start is not None and device.mig_start == part.start
    return False


def claim_labels(claim: Claim, device: Device) -> dict[str, str | None]:
    """As dcgm-exporter names them."""
    return {
        "dra_claim_name": claim.claim_name,
        "dra_claim_namespace": claim.claim_namespace,
        "dra_driver_name": DRA_DRIVER,
        "dra_pool_name": claim.pool,
        "dra_device_name": claim.device,
        "dra_mig_profile": device.mig_profile,
        "dra_mig_device_uuid": device.mig_uuid,
    }


def _device(listed: Any) -> Device | None:
    """None for any other type, such as a card that is passed through to a virtual machine."""
    attributes = {name: value.get("string") for name, value in listed.get("attributes", {}).items()}
    if attributes.get("type") == "gpu" and attributes.get("uuid"):
        return Device(attributes["uuid"])
    if attributes.get("type") == "mig" and attributes.get("parentUUID"):
        placement = _PLACEMENT.fullmatch(listed["name"])
        start = int(placement[1]) if placement else None
        return Device(attributes["parentUUID"], attributes.get("profile") or "", attributes.get("uuid"), start)
    return None
