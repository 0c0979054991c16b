"""Slurm, through its commands on the PATH.

Slurm has no conditional update, so each change comes straight after a read that says whose the drain is.
"""

from collections.abc import Sequence

from dcgmi_py.slurm.nodes import REBOOTING, Node, count, is_out, own_reason
from dcgmi_py.slurm.reason import Reason, parse, plain
from hostengine.schedulers.scheduler import Card, Cluster, DrainedBy, Finding, NodeState, Scheduler, SchedulerError
from hostengine.schedulers.slurm.commands import Refused, read_jobs, read_nodes, run

BUSY = {"allocated", "mixed", "completing"}


class Slurm(Scheduler):
    name = "slurm"

    def __init__(self, node_name: str) -> None:
        self.node_name = node_name

    async def state(self) -> NodeState:
        node = await self._node()
        work = [f"job {job.id}" for job in await read_jobs(node.name)]
        if not work and node.states & BUSY:  # PrivateData hides others' jobs from a user who is no operator.
            work = ["a job that squeue does not show"]
        return NodeState(_drained_by(node), node.reason, work)

    async def cluster(self) -> Cluster:
        nodes = (await read_nodes()).values()
        if not nodes:
            raise SchedulerError("sinfo lists no nodes")
        return Cluster(*count(nodes))

    async def drain(self, reason: str) -> None:
        node = await self._node()
        if _drained_by(node) is DrainedBy.OTHER:
            return
        text = plain(reason)
        own = own_reason(node)
        new = own._replace(text=text) if own else Reason(text)
        if "drain" not in node.states or parse(node.reason) not in (new, Reason(text)):
            await self._update("state=drain", f"reason={new}")

    async def resume(self) -> None:
        await self.cancel_reboot()
        node = await self._node()
        if not own_reason(node):
            return
        if "invalid_reg" in node.states:
            raise SchedulerError(f"slurmd has reported less than is configured for {node.name}: restart slurmd")
        if "down" not in node.states:
            await self._update("state=undrain")  # RESUME would also cancel an operator's request for a reboot.
        elif node.states & REBOOTING:
            raise SchedulerError(f"Slurm is still waiting for {node.name} to reboot")
        else:
            await self._update("state=resume")  # Slurm set it DOWN during the drain, as after a slow boot.

    async def evict(self) -> Sequence[str]:
        remaining = []
        for job in await read_jobs(self.node_name):
            if job.state == "COMPLETING":
                continue
            leader = job.id.partition("+")[0]  # A heterogeneous job can only be requeued whole.
            try:
                await run("scontrol", "requeue", "incomplete", leader)  # A job that has just ended must not run again.
            except Refused as error:
                remaining.append(f"job {job.id}: {error}")
        return remaining

    async def reboot(self, reason: str) -> None:
        """With ASAP or a next state, Slurm would end the drain after the boot."""
        node = await self._node()
        own = own_reason(node)
        if not own:
            raise SchedulerError(f"{node.name} is not rebooted, because the engine has not drained it")
        if node.states & REBOOTING:
            return
        new = own._replace(text=plain(reason), asks_reboot=True)
        if "drain" not in node.states:
            await self._update("state=drain", f"reason={new}")
        await run("scontrol", "reboot", f"reason={new}", node.name)
        node = await self._node()
        if not node.states & REBOOTING:  # It skips a node that is being powered down, and reports success.
            raise SchedulerError(f"Slurm did not take the request to reboot {node.name}")

    async def cancel_reboot(self) -> None:
        node = await self._node()
        own = own_reason(node)
        if not own:
            return
        if own.asks_reboot and "reboot_requested" in node.states:
            await run("scontrol", "cancel_reboot", node.name)
        await self.drain(own.text)  # Drops a spent mark, which would make an operator's next request the engine's.

    async def exclude(self, cards: Sequence[Card], reason: str) -> str | None:
        return "Slurm drains only whole nodes, and would give jobs a GPU that the driver hides" if cards else None

    async def pause_gpu_clients(self) -> None:
        """Slurm has no program that must leave."""

    async def resume_gpu_clients(self) -> None:
        """None was paused."""

    async def publish(self, findings: Sequence[Finding]) -> None:
        """A node's Comment and Extra are the site's."""

    async def announce(self, kind: str, text: str, is_warning: bool) -> None:
        """slurmctld logs each drain and resume by itself."""

    async def close(self) -> None:
        """No connection stays open."""

    async def _node(self) -> Node:
        """Only the exact name is found, so a list of nodes or ALL never reaches scontrol."""
        nodes = await read_nodes(f"--nodes={self.node_name}")
        if self.node_name not in nodes:
            raise SchedulerError(f"no partition of Slurm has a node named {self.node_name!r}: check --node-name")
        return nodes[self.node_name]

    async def _update(self, *settings: str) -> None:
        await run("scontrol", "update", f"nodename={self.node_name}", *settings)


def _drained_by(node: Node) -> DrainedBy:
    if own_reason(node):
        return DrainedBy.ENGINE
    return DrainedBy.OTHER if is_out(node) else DrainedBy.NOBODY
