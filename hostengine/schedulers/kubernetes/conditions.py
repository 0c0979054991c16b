"""The node's health, as two conditions of its Node."""

import asyncio
import logging
import re
import time
from collections.abc import Sequence

from hostengine.schedulers.kubernetes import client, node
from hostengine.schedulers.kubernetes.errors import checks_answers
from hostengine.schedulers.scheduler import Finding, SchedulerError

log = logging.getLogger(__name__)

FAILURE = "HostengineFailure"
WARNING = "HostengineWarning"
HEARTBEAT_S = 300  # As the kubelet's own. Each write goes to everyone who watches nodes.
RETRY_S = 30
LONGEST_MESSAGE = 1000


class Conditions:
    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._findings: Sequence[Finding] = ()
        self._written: list[tuple[str, str, bool]] | None = None
        self._writing = asyncio.Lock()  # A slow heartbeat must not land after a later change.
        self._heartbeat: asyncio.Task[None] | None = None

    async def publish(self, findings: Sequence[Finding]) -> None:
        """A message that only has new numbers waits for the heartbeat."""
        self._findings = findings
        if not self._heartbeat:
            self._heartbeat = asyncio.create_task(self._beat())
        async with self._writing:
            if _without_messages(self._findings) != self._written:
                await self._write()

    async def close(self) -> None:
        """The conditions stay: an upgrade of the engine must not hide a failure."""
        if self._heartbeat:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])

    async def _beat(self) -> None:
        has_failed = False
        while True:
            await asyncio.sleep(RETRY_S if has_failed else HEARTBEAT_S)
            try:
                async with self._writing:
                    await self._write()
            except SchedulerError as error:
                if not has_failed:
                    log.warning("the node's conditions are not up to date: %s", error)
                has_failed = True
            else:
                has_failed = False

    @checks_answers
    async def _write(self) -> None:
        findings = self._findings
        self._written = None  # A write that gets no answer may still have been made.
        current = await node.read(self._node_name)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(current.read_at))
        conditions = [
            _condition(FAILURE, [finding for finding in findings if finding.is_failure], current, now),
            _condition(WARNING, [finding for finding in findings if not finding.is_failure], current, now),
        ]
        await client.request(
            "PATCH",
            f"/api/v1/nodes/{self._node_name}/status",
            "patch nodes/status",
            {"status": {"conditions": conditions}},
            content_type=client.STRATEGIC_MERGE_PATCH,  # It merges by type, and so leaves the kubelet's alone.
        )
        self._written = _without_messages(findings)


def _without_messages(findings: Sequence[Finding]) -> list[tuple[str, str, bool]]:
    return sorted((finding.system, finding.rule, finding.is_failure) for finding in findings)


def _condition(kind: str, findings: Sequence[Finding], current: node.Node, now: str) -> dict[str, str]:
    status = "True" if findings else "False"
    changed_at = now
    for old in current.status.get("conditions", ()):
        if old["type"] == kind and old["status"] == status:
            changed_at = old.get("lastTransitionTime") or now
    return {
        "type": kind,
        "status": status,
        "reason": camel_case(findings[0].rule) if findings else "NoIncident",
        "message": "; ".join(finding.message for finding in findings)[:LONGEST_MESSAGE],
        "lastHeartbeatTime": now,
        "lastTransitionTime": changed_at,
    }


def camel_case(name: str) -> str:
    """Kubernetes writes reasons so."""
    return "".join(word[:1].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))
