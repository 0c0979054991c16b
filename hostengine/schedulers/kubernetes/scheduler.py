"""What a repair asks of a scheduler, done in Kubernetes."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from hostengine.schedulers.kubernetes import client, device_taints, node, pods, sentinel
from hostengine.schedulers.kubernetes.breaker import NodeCounter
from hostengine.schedulers.kubernetes.conditions import LONGEST_MESSAGE, Conditions, camel_case
from hostengine.schedulers.kubernetes.errors import checks_answers
from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from hostengine.schedulers.scheduler import Card, Cluster, Finding, NodeState, Scheduler


class Kubernetes(Scheduler):
    name = "kubernetes"

    def __init__(self, node_name: str, host_root: Path, settings: KubernetesSettings) -> None:
        self.node_name = node_name
        self._uses_cordon = settings.drain == "cordon"
        self._sentinel = host_root / settings.reboot_sentinel.lstrip("/")
        self._counter = NodeCounter(settings.gpu_nodes)
        self._conditions = Conditions(node_name)

    @checks_answers
    async def state(self) -> NodeState:
        drained_by, reason = (await node.read(self.node_name)).drain_state()
        running = await pods.list_work(self.node_name)
        with_gpu = [str(pod) for pod in running if pod.has_gpu]
        without_gpu = [str(pod) for pod in running if not pod.has_gpu]
        return NodeState(drained_by, reason, with_gpu, without_gpu)

    @checks_answers
    async def cluster(self) -> Cluster:
        return await self._counter.count()

    @checks_answers
    async def drain(self, reason: str) -> None:
        await node.change(self.node_name, lambda current: current.patch_to_drain(reason, self._uses_cordon))

    @checks_answers
    async def resume(self) -> None:
        await node.change(self.node_name, node.Node.patch_to_resume)

    @checks_answers
    async def evict(self) -> Sequence[str]:
        return await pods.evict(pod for pod in await pods.list_work(self.node_name) if pod.has_gpu)

    @checks_answers
    async def evict_others(self) -> Sequence[str]:
        return await pods.evict(pod for pod in await pods.list_work(self.node_name) if not pod.has_gpu)

    @checks_answers
    async def reboot(self, reason: str) -> None:
        # kured lifts any cordon if its own drain fails, and never touches the taint.
        await node.change(self.node_name, lambda current: current.patch_to_drain(reason, with_cordon=False))
        await asyncio.to_thread(sentinel.create, self._sentinel, reason)

    async def cancel_reboot(self) -> None:
        await asyncio.to_thread(sentinel.remove, self._sentinel)

    @checks_answers
    async def pause_gpu_clients(self) -> None:
        await node.change(self.node_name, lambda current: current.patch_gpu_clients("true", node.PAUSED))

    @checks_answers
    async def resume_gpu_clients(self) -> None:
        await node.change(self.node_name, lambda current: current.patch_gpu_clients(node.PAUSED, "true"))

    async def publish(self, findings: Sequence[Finding]) -> None:
        await self._conditions.publish(findings)

    async def announce(self, kind: str, text: str, is_warning: bool) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = {
            "metadata": {"name": f"hostengine.{uuid.uuid4().hex}"},
            # The kubelet too gives the name as the UID, and `kubectl describe node` looks for that.
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self.node_name, "uid": self.node_name},
            "source": {"component": client.MANAGER, "host": self.node_name},
            "type": "Warning" if is_warning else "Normal",
            "reason": camel_case(kind),
            "message": text[:LONGEST_MESSAGE],
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await client.request("POST", "/api/v1/namespaces/default/events", "create events in `default`", event)

    @checks_answers
    async def exclude(self, cards: Sequence[Card], reason: str) -> str | None:
        return await device_taints.exclude(self.node_name, cards, reason[: node.LONGEST_REASON])

    async def close(self) -> None:
        await self._conditions.close()
