"""Stops the driver's daemons, and starts them again. Every step is safe to repeat."""

import time
from collections.abc import Iterable
from dataclasses import replace

from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.hotplug.daemons import DAEMONS, MANAGER, PERSISTENCED
from hostengine.modules.devices.stored import HANDED_OVER, PODS_PAUSED, RESETS, STOPPED, Stopped
from hostengine.modules.devices.tools import NVIDIA_SMI, SYSTEMCTL, Tools
from hostengine.schedulers.scheduler import Scheduler, SchedulerError

NOT_ACTIVE = (3, 4)  # systemctl's exit codes for a unit that does not run, and for none at all.
START_S = 180  # For each command, however late the operation is. Fabric Manager can take a minute.


class Daemons:
    """Acts on what is stored, so the caller stores it first."""

    def __init__(self, node: Node, tools: Tools, scheduler: Scheduler | None) -> None:
        self.scheduler = scheduler
        self._node = node
        self._tools = tools

    @property
    def stopped(self) -> Stopped:
        return self._node.definitions.value(STOPPED)

    @property
    def has_any_to_start(self) -> bool:
        return bool(self.stopped.services or self.stopped.persistent - self._awaited_cards())

    async def stop(self, deadline: float) -> None:
        stopped = self.stopped
        for name in reversed(_in_order(stopped.services)):
            await self._tools.run(SYSTEMCTL, "stop", _unit(name), deadline=deadline)
            self._announce("daemon_stopped", name, "is stopped")
            if name == MANAGER.name:
                self._node.amend(lambda old: old.with_value(STOPPED, replace(self.stopped, has_manager_stopped=True)))
        if PERSISTENCED.name not in stopped.services:
            await self._set_persistence(stopped.persistent - self._awaited_cards(), "0", deadline)

    async def is_active(self, name: str, deadline: float) -> bool:
        code, output = await self._tools.ask(SYSTEMCTL, "is-active", _unit(name), deadline=deadline)
        if code and code not in NOT_ACTIVE:
            raise Refusal(Code.NOT_SUPPORTED, f"the engine cannot use the host's systemctl: {output}")
        return code == 0

    async def require_systemd(self, stops: Stopped, deadline: float) -> None:
        """Before anything is stored, as that could not be undone without it either."""
        if stops.services:
            await self.is_active(min(stops.services), deadline)

    async def start(self) -> list[str]:
        """Returns what failed. That costs the others nothing, and is not tried again: health reports it."""
        stopped = self.stopped
        failures = []
        for name in _in_order(stopped.services):
            try:
                await self._tools.run(SYSTEMCTL, "start", _unit(name), deadline=time.monotonic() + START_S)
                self._announce("daemon_started", name, "is started")
            except Refusal as refusal:
                failures.append(str(refusal))
                self._announce("daemon_start_failed", name, f"did not start: {refusal}")
        awaited = stopped.persistent & self._awaited_cards()
        try:
            await self._set_persistence(stopped.persistent - awaited, "1", time.monotonic() + START_S)
        except Refusal as refusal:
            failures.append(str(refusal))
            self._announce("daemon_start_failed", PERSISTENCED.name, f"did not take the GPUs back: {refusal}")
        left = Stopped(persistent=awaited)
        self._node.amend(lambda old: old.with_value(STOPPED, left))
        return failures

    async def pause_pods(self) -> None:
        try:
            if self.scheduler:
                await self.scheduler.pause_gpu_clients()
        except SchedulerError as error:
            raise Refusal(Code.NO_ANSWER, f"the GPU Operator's pods cannot be paused: {error}") from None

    async def resume_pods(self) -> list[str]:
        """Returns what failed. The pods then stay stored as paused."""
        if not self.scheduler or not self._node.definitions.value(PODS_PAUSED):
            return []
        try:
            await self.scheduler.resume_gpu_clients()
        except SchedulerError as error:
            return [f"the GPU Operator's pods are still paused: {error}"]
        self._node.amend(lambda old: old.with_value(PODS_PAUSED, False))
        return []

    def _awaited_cards(self) -> set[str]:
        """Those that a reset has left unbound, or a guest has. They get their persistence mode when they return."""
        definitions = self._node.definitions
        away = definitions.rows(RESETS).keys() | definitions.rows(HANDED_OVER).keys()
        return away - {binding.bus_id for binding in self._node.host.bound}

    async def _set_persistence(self, bus_ids: Iterable[str], mode: str, deadline: float) -> None:
        """Not through the engine's own NVML, which may be unable to reach the daemon's socket."""
        bound = sorted({binding.bus_id for binding in self._node.host.bound}.intersection(bus_ids))
        if bound:
            await self._tools.run(NVIDIA_SMI, "-pm", mode, "-i", ",".join(bound), deadline=deadline)

    def _announce(self, kind: str, name: str, text: str) -> None:
        self._node.notices.append(Notice(kind, f"{DAEMONS[name].program} {text}", data={"daemon": name}))


def _in_order(names: Iterable[str]) -> list[str]:
    return [name for name in DAEMONS if name in names]


def _unit(name: str) -> str:
    return f"{DAEMONS[name].unit}.service"
