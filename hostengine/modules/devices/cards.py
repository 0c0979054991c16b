"""The steps that all operations share: one at a time, letting go of the driver, and the writes to sysfs."""

import os
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from hostengine.core.entity import State
from hostengine.core.errors import Code, Refusal
from hostengine.core.host import sysfs_address
from hostengine.core.inventory import Gpu
from hostengine.core.notices import Notice
from hostengine.engine import Engine
from hostengine.hotplug.holders import HoldingProcess
from hostengine.modules.devices.holders import Holders

UNBIND_PAUSE_S = 2  # The longest that all GPUs go unsampled, once the driver process has gone.


def sysfs_obstacle(root: Path) -> str | None:
    """Why no write can ever work. This can block."""
    folder = root / "sys/bus/pci/devices"
    return None if os.access(folder, os.W_OK) else f"the engine needs root, and {folder} not mounted read-only"


class Cards:
    def __init__(
        self, engine: Engine, holders: Holders, command: Sequence[str], user_of: Callable[[Gpu], str | None]
    ) -> None:
        """`user_of` names the engine's own work on a GPU, such as a diagnostic."""
        self.current: str | None = None  # The operation under way, as messages name it.
        self.deadline = 0.0
        self._engine = engine
        self._node = engine.node
        self._holders = holders
        self._command = command
        self._user_of = user_of
        self._writes: dict[str, subprocess.Popen[str]] = {}  # The latest for each slot.

    @contextmanager
    def operation(self, title: str, timeout_s: float) -> Iterator[None]:
        self.require_no_operation()
        self.current = title
        self.deadline = time.monotonic() + timeout_s
        try:
            yield
        finally:
            self.current = None

    def require_no_operation(self) -> None:
        if self.current:
            raise Refusal(Code.IN_USE, f"{self.current} is under way: try again when it is over")

    def require_ours(self, bus_id: str) -> None:
        driver = self._node.host.cards.get(bus_id)
        if driver not in (None, "nvidia"):
            raise Refusal(Code.CONFLICT, f"the card at {bus_id} belongs to {driver}, and is left alone")
        if self.is_busy(bus_id):
            raise Refusal(Code.IN_USE, f"the kernel is still busy with {bus_id}: `dcgmi_py holders` may show why")

    def require_free(self, bus_ids: Collection[str], processes: Sequence[HoldingProcess], unseen: str | None) -> None:
        for bus_id in bus_ids:
            gpu = self._node.inventory.in_slot(bus_id)
            user = self._user_of(gpu) if gpu else None
            if gpu and user:
                raise Refusal(Code.IN_USE, f"GPU {gpu.id} is in use by {user}")
            holding = [process for process in processes if bus_id in process.bus_ids]
            holders = [f"{process.command} (process {process.pid}, {process.user})" for process in holding]
            if holders:
                raise Refusal(Code.IN_USE, f"the card at {bus_id} is held by {', '.join(holders[:20])}")
        if unseen:
            raise Refusal(Code.IN_USE, f"a holder may be unseen, as {unseen}. Force it, if you are sure")

    @asynccontextmanager
    async def driver_closed(self) -> AsyncIterator[None]:
        """NVML cannot let go of one GPU alone. None detaches for this."""
        supervisor = self._node.supervisor
        was_suspended = supervisor.is_suspended
        supervisor.is_suspended = True
        try:
            self._engine.refresh()
            await self.until(lambda: not supervisor.sessions or supervisor.is_stuck, "the engine could not let go")
            if supervisor.sessions:
                raise Refusal(Code.NO_ANSWER, "the driver process is stuck in the kernel: the node needs a reboot")
            yield
        finally:
            supervisor.is_suspended = was_suspended
            self._engine.refresh()

    async def unbind(self, bus_id: str) -> None:
        """From driver 595 on, an unbind that starts while the GPU is held can hang for good. So close NVML first."""
        node = self._node
        if not node.host.cards.get(bus_id):
            return
        async with self.driver_closed():
            # Seconds may have passed since the caller has looked. No name is told, as anyone can read the journal.
            if any(bus_id in job.bus_ids for job in (await self._holders.census()).jobs):
                raise Refusal(Code.IN_USE, "a job has started meanwhile")
            write = self.start("unbind", bus_id)
            await self._engine.until(
                lambda: write.poll() is not None or not node.host.cards.get(bus_id), UNBIND_PAUSE_S
            )
        if_late = "the kernel still waits for a holder, such as nvidia_drm, and ends the unbind when that lets go"
        await self.finish(write, if_late)
        await self.until(lambda: not node.host.cards.get(bus_id) and bus_id not in node.host.leaving, if_late)

    async def bind(self, bus_id: str) -> None:
        node = self._node
        if not node.host.cards.get(bus_id):
            await self.finish(self.start("bind", bus_id), "the driver has not finished probing it")
        await self.until(lambda: bus_id in {bound.bus_id for bound in node.host.bound}, "the driver did not take it")
        if not node.definitions.is_driver_detached:
            await self.until(lambda: self.attached_in(bus_id), "NVML lacks it")
            gpu = self.attached_in(bus_id)
            if gpu and gpu.state is not State.OK:
                raise Refusal(Code.NO_ANSWER, f"it is bound, but {gpu.state}: {gpu.reason}")

    def attached_in(self, bus_id: str) -> Gpu | None:
        gpu = self._node.inventory.in_slot(bus_id)
        return gpu if gpu and gpu.is_attached else None

    def is_unbound(self, bus_id: str) -> bool:
        """The card is there, and no driver has it."""
        cards = self._node.host.cards
        return bus_id in cards and cards[bus_id] is None

    def is_busy(self, bus_id: str) -> bool:
        is_writing = bus_id in self._writes and self._writes[bus_id].poll() is None
        return is_writing or bus_id in self._node.host.leaving

    def start(self, verb: str, bus_id: str) -> subprocess.Popen[str]:
        command = [*self._command, str(self._engine.root), verb, sysfs_address(bus_id)]
        try:
            self._writes[bus_id] = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        except OSError as error:
            raise Refusal(Code.NO_ANSWER, f"cannot start the process that writes to sysfs: {error}") from None
        return self._writes[bus_id]

    async def finish(self, write: subprocess.Popen[str], if_late: str) -> None:
        await self.until(lambda: write.poll() is not None, if_late)
        if write.returncode:
            _, errors = write.communicate()
            raise Refusal(Code.NO_ANSWER, errors.strip()[-300:] or f"exit code {write.returncode}")

    async def until(self, condition: Callable[[], object], if_late: str) -> None:
        if not await self._engine.until(condition, self.deadline - time.monotonic()):
            raise Refusal(Code.NO_ANSWER, f"the time is up, and {if_late}")

    @contextmanager
    def announced(self, verb: str, bus_ids: Collection[str]) -> Iterator[None]:
        """Something is changed in this block, so a refusal within it is a failure."""
        try:
            yield
        except Refusal as refusal:
            self._announce(f"gpu_{verb}_failed", bus_ids, f"failed: {refusal}")
            raise Refusal(Code.OPERATION_FAILED, f"{self.current} failed: {refusal}") from None
        self._announce(f"gpu_{verb}", bus_ids, "is done")

    def _announce(self, kind: str, bus_ids: Collection[str], outcome: str) -> None:
        for bus_id in bus_ids:
            notice = Notice(kind, f"{self.current} {outcome}", data={"pci_bus_id": bus_id})
            if gpu := self._node.inventory.in_slot(bus_id):
                notice = notice._replace(gpu=gpu.id, uuid=gpu.uuid)
            self._node.notices.append(notice)
        self._engine.refresh()
