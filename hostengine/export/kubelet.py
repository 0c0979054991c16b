"""Asks the kubelet's pod-resources API which container was given which device."""

import os
from collections.abc import Container
from functools import cache
from typing import Any, NamedTuple

from hostengine.export import ExportError

DEADLINE_S = 3
DRA_DRIVER = "gpu.nvidia.com"
METHOD = "/v1.PodResourcesLister/List"
# The part of the API's schema that is read: each message's fields by number, with * where they repeat.
SCHEMA = {
    "Answer": {1: ("pods", "*Pod")},
    "Pod": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("containers", "*Container")},
    "Container": {1: ("name", "string"), 2: ("devices", "*Devices"), 5: ("claims", "*Claim")},
    "Devices": {1: ("resource", "string"), 2: ("ids", "*string")},
    "Claim": {2: ("name", "string"), 3: ("namespace", "string"), 4: ("devices", "*ClaimedDevice")},
    "ClaimedDevice": {2: ("driver", "string"), 3: ("pool", "string"), 4: ("name", "string")},
}
OPTIONS = {
    "grpc.default_authority": "localhost",  # By default it is the socket's path, which Go's server refuses.
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": 16 * 2**20,
    "grpc.use_local_subchannel_pool": 1,  # So that each try connects anew, with no back-off from the last.
}


class Allocation(NamedTuple):
    namespace: str
    pod: str
    container: str
    device: str


class Claim(NamedTuple):
    """A device that a container has through Dynamic Resource Allocation."""

    namespace: str
    pod: str
    container: str
    device: str
    pool: str
    claim_name: str
    claim_namespace: str


def list_allocations(socket: str, more_resources: Container[str]) -> list[Allocation | Claim]:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # The engine forks only to start other programs.
    import grpc

    try:
        with grpc.insecure_channel(f"unix:{socket}", list(OPTIONS.items())) as channel:
            answer = _answer_class().FromString(channel.unary_unary(METHOD)(b"", timeout=DEADLINE_S))
    except grpc.RpcError as error:
        raise ExportError(f"no answer at {socket} ({error.code().name})") from None
    found: list[Allocation | Claim] = []
    for pod in answer.pods:
        for container in pod.containers:
            holder = (pod.namespace, pod.name, container.name)
            for given in container.devices:
                if _is_gpu(given.resource) or given.resource in more_resources:
                    found += (Allocation(*holder, device) for device in given.ids)
            for claim in container.claims:
                gpus = (device for device in claim.devices if device.driver == DRA_DRIVER)
                found += (Claim(*holder, gpu.name, gpu.pool, claim.name, claim.namespace) for gpu in gpus)
    return sorted(found)


def _is_gpu(resource: str) -> bool:
    return resource == "nvidia.com/gpu" or resource.startswith(("nvidia.com/gpu.", "nvidia.com/mig-"))


@cache
def _answer_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in fields.items():
            shape = {"type": "TYPE_STRING"} if kind.endswith("string") else {"type_name": kind.lstrip("*")}
            label = "LABEL_REPEATED" if kind.startswith("*") else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **shape)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Answer"))
