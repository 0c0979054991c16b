"""Keeps single GPUs from new pods with DeviceTaintRules, where NVIDIA's DRA driver gives them out."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hostengine.core.host import parse_bus_id
from hostengine.schedulers.kubernetes import client, node
from hostengine.schedulers.scheduler import Card

GROUP = "resource.k8s.io"
DRIVER = "gpu.nvidia.com"
TAINT = {"key": "hostengine/excluded", "effect": "NoSchedule"}  # NoExecute would evict, and ignore budgets.
OF_NODE = "hostengine/node"
BUS_ID = "hostengine/bus-id"
PLUGIN_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-")


class Device(NamedTuple):
    pool: str
    name: str


async def exclude(node_name: str, cards: Sequence[Card], reason: str) -> str | None:
    versions = await _find_versions()
    if not {"devicetaintrules", "resourceslices"} <= versions.keys():
        return "this cluster has no DeviceTaintRules, which are the only way to keep one GPU back" if cards else None
    rules = _Rules(node_name, versions["devicetaintrules"])
    existing = await rules.list()
    why_not = None
    wanted: set[str] = set()
    if cards:
        current = await node.read(node_name)
        query = {"fieldSelector": f"spec.nodeName={node_name},spec.driver={DRIVER}"}
        slices = await client.get(f"/apis/{versions['resourceslices']}/resourceslices", "list resourceslices", query)
        if _has_device_plugin(current):
            why_not = "NVIDIA's device plugin gives out this node's GPUs, and cannot be told to keep one back"
    for card in cards:
        devices = {rules.name_of(card, device.name): device for device in _devices_of(card, slices["items"] or ())}
        for name in devices.keys() - existing.keys():
            await rules.create(name, devices[name], {BUS_ID: card.bus_id, node.REASON: reason}, current)
        # The slices are gone while the DRA driver restarts, and the card's rules must outlast that.
        names = devices.keys() or {name for name, bus_id in existing.items() if bus_id == card.bus_id}
        if not names:
            why_not = why_not or f"the DRA driver {DRIVER} does not offer the GPU at {card.bus_id}"
        wanted.update(names)
    for name in existing.keys() - wanted:
        await rules.delete(name)
    return why_not


def _has_device_plugin(current: node.Node) -> bool:
    allocatable = current.status.get("allocatable", {})
    return any(name.startswith(PLUGIN_RESOURCES) and amount != "0" for name, amount in allocatable.items())


async def _find_versions() -> dict[str, str]:
    """The most preferred version that serves each resource. Rules and slices have not matured together."""
    try:
        group = await client.get(f"/apis/{GROUP}", "list its APIs")
    except client.ApiError as error:
        if error.status == 404:
            return {}
        raise
    versions: dict[str, str] = {}
    for version in group["versions"]:
        served = await client.get(f"/apis/{version['groupVersion']}", "list its APIs")
        for resource in served["resources"]:
            versions.setdefault(resource["name"], version["groupVersion"])
    return versions


def _devices_of(card: Card, slices: Sequence[Any]) -> Iterator[Device]:
    """The card itself, and each of its MIG devices."""
    for one in slices:
        for device in one["spec"].get("devices", ()):
            attributes = device.get("basic", device).get("attributes", {})  # v1beta1 has them under `basic`.
            texts = {name: value.get("string", "") for name, value in attributes.items()}
            has_uuid = card.uuid and card.uuid in (texts.get("uuid"), texts.get("parentUUID"))
            if has_uuid or parse_bus_id(texts.get("resource.kubernetes.io/pciBusID", "")) == card.bus_id:
                yield Device(one["spec"]["pool"]["name"], device["name"])


class _Rules:
    """Those that this node's engine has made."""

    def __init__(self, node_name: str, version: str) -> None:
        self._node_name = node_name
        self._version = version
        self._path = f"/apis/{version}/devicetaintrules"
        self._node_hash = _short_hash(node_name)  # A node's name may be too long for a label.

    def name_of(self, card: Card, device: str) -> str:
        """With the card, as a reboot may give the device's name to another."""
        return f"hostengine-{device}-{_short_hash(f'{self._node_name} {card.bus_id}')}"

    async def list(self) -> dict[str, str]:
        """The bus id of each, by its name."""
        query = {"labelSelector": f"{OF_NODE}={self._node_hash}"}
        answer = await client.get(self._path, "list devicetaintrules", query, client.ONLY_METADATA)
        found = (item["metadata"] for item in answer["items"] or ())
        return {rule["name"]: rule.get("annotations", {}).get(BUS_ID, "") for rule in found}

    async def create(self, name: str, device: Device, annotations: dict[str, str], owner: node.Node) -> None:
        reference = {"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": owner.metadata["uid"]}
        rule = {
            "apiVersion": self._version,
            "kind": "DeviceTaintRule",
            "metadata": {
                "name": name,
                "labels": {OF_NODE: self._node_hash},
                "annotations": annotations,
                "ownerReferences": [reference],  # The rule goes when the node does.
            },
            "spec": {"deviceSelector": {"driver": DRIVER, "pool": device.pool, "device": device.name}, "taint": TAINT},
        }
        await self._send("POST", self._path, "create", rule, unless=409)

    async def delete(self, name: str) -> None:
        await self._send("DELETE", f"{self._path}/{name}", "delete", None, unless=404)

    async def _send(self, method: str, path: str, verb: str, body: Any, unless: int) -> None:
        """The status `unless` means that it was done before."""
        try:
            await client.request(method, path, f"{verb} devicetaintrules", body)
        except client.ApiError as error:
            if error.status != unless:
                raise


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
