"""The census of holders, as clients see it."""

import asyncio
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.tenant import UNKNOWN, Occupant
from hostengine.hotplug.holders import Census, HoldingProcess, take_census

CENSUS_S = 10


class Holders:
    def __init__(self, node: Node, root: Path) -> None:
        self._node = node
        self._root = root
        self._census: asyncio.Future[Census] | None = None

    async def census(self) -> Census:
        """One at a time, on a thread of its own: anyone can ask, and a stuck process can block it for good."""
        try:
            async with asyncio.timeout(CENSUS_S):
                if self._census and not self._census.done():  # It began before this question, so it may be outdated.
                    await asyncio.wait([self._census])
                if not self._census or self._census.done():
                    self._census = asyncio.wrap_future(self._start())
                return await asyncio.shield(self._census)
        except TimeoutError:
            raise Refusal(Code.NO_ANSWER, f"/proc was not read in {CENSUS_S} s: a process or a GPU is stuck") from None
        except OSError as error:
            raise Refusal(Code.NO_ANSWER, f"cannot read /proc: {error}") from None

    async def blind_spot(self) -> str | None:
        try:
            return (await self.census()).blind_spot
        except Refusal as refusal:
            return str(refusal)

    def view(self, process: HoldingProcess, occupants: Iterable[Occupant], with_details: bool) -> types.Holder:
        """`occupants` add what the census cannot know: the pod and the memory."""
        own = [each for each in occupants if each.process and each.process.pid == process.pid]
        sizes = [each.process.memory_bytes for each in own if each.process]
        memory = sum(filter(None, sizes)) if sizes and None not in sizes else None
        tenant = own[0].tenant if own else UNKNOWN
        gpus = (self._node.inventory.in_slot(bus_id) for bus_id in process.bus_ids)
        return types.Holder(
            pid=process.pid,
            gpus=[gpu.id for gpu in gpus if gpu],
            devices=process.devices,
            daemon=process.daemon.daemon.name if process.daemon else None,
            command=process.command if with_details else None,
            user=process.user if with_details else None,
            unit=process.unit if with_details else None,
            container=tenant.container or process.container if with_details else None,
            job=tenant.job or process.job if with_details else None,
            pod=tenant.pod if with_details else None,
            namespace=tenant.namespace if with_details else None,
            memory_bytes=memory if with_details else None,
        )

    def _start(self) -> Future[Census]:
        minors = {
            gpu.identity.minor: gpu.binding.bus_id
            for gpu in self._node.inventory.attached
            if gpu.identity and isinstance(gpu.identity.minor, int)
        }
        outcome = Future[Census]()

        def take() -> None:
            try:
                outcome.set_result(take_census(self._root, minors))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=take, daemon=True).start()
        return outcome
