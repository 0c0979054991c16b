"""A kubelet's pod-resources service: real gRPC, with answers encoded here and not by the engine's schema."""

from concurrent.futures import ThreadPoolExecutor

import grpc


def field(number, *parts):
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    assert len(body) < 2**14
    size = bytes([len(body)] if len(body) < 128 else [len(body) & 127 | 128, len(body) >> 7])
    return bytes([number << 3 | 2]) + size + body


def pod(name, *devices, resource="nvidia.com/gpu", namespace="team", container="main"):
    given = field(2, field(1, resource), *(field(2, device) for device in devices), field(3, field(1, b"\x08\x01")))
    cpus = field(3, b"\x01\x02")  # As the topology above, this is for the engine to skip.
    return field(1, field(1, name), field(2, namespace), field(3, field(1, container), given, cpus))


def pod_with_claim(name, pool, *devices, driver="gpu.nvidia.com"):
    given = (field(4, field(2, driver), field(3, pool), field(4, device)) for device in devices)
    claim = field(5, field(2, f"{name}-claim"), field(3, "team"), *given)
    return field(1, field(1, name), field(2, "team"), field(3, field(1, "main"), claim))


class Kubelet:
    def __init__(self, socket):
        self.socket, self.pods = socket, []

    def start(self):
        method = grpc.unary_unary_rpc_method_handler(lambda request, context: b"".join(self.pods))
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": method})
        self._server = grpc.server(ThreadPoolExecutor(1), [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()
        return self

    def stop(self):
        self._server.stop(0).wait()
