"""Takes the place of libnvidia-ml in pynvml: it takes ctypes arguments, fills in the outputs and returns a status.

It has the behaviour that makes hotplug hard. Init takes a snapshot of the GPUs and holds them all until the process
ends, the library must match the module, and a faulty GPU fails, blocks or crashes its caller.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pynvml as nvml

from hostengine.core.host import parse_bus_id
from hostengine.sim.gpu import SimulatedGpu
from hostengine.sim.machine import Machine
from hostengine.sim.modelled_gpu import ModelledGpu
from hostengine.sim.nvml.answers import NAMES, answer
from hostengine.sim.nvml.arguments import REFERENCE, fail, fill, handle_number, value_of, write_handle
from hostengine.sim.nvml.devices import CALLS, MIG_HANDLES, SETTERS, gpu_instance_info
from hostengine.sim.nvml.links import are_joined
from hostengine.sim.nvml.modelled import GPM_PEAKS, path
from hostengine.sim.nvml.replay import ReplayedGpu, error_in
from hostengine.sim.nvml.structures import NO_INSTANCE
from hostengine.sim.world import CONTROL_NODE, LIBRARY, WORLD, SimulatedCard, World

POLL_S = 0.1


class Library:
    """pynvml finds each public method by its name. One that is absent is a symbol that this driver lacks."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._machine = Machine(root)
        self._recording = self._machine.recording
        self._stamp: object = None
        self._cached = World.load(root)
        self._version = self._cached.library  # A process keeps the library that it loaded.
        self._uuids: list[str] = []  # The snapshot, in index order.
        self._objects: list[dict[str, Any]] = []  # Event sets and GPM samples.
        self._lock = threading.Lock()
        if self._version:
            with open(root / LIBRARY, "rb") as file:  # Mapped, as the loader would have it.
                self._image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getattr__(self, name: str) -> Callable[..., int]:
        if setter := SETTERS.get(name.removeprefix("nvmlDevice")):
            return partial(self._on_gpu, partial(self._set, *setter))
        if name in CALLS:
            return partial(self._on_gpu, CALLS[name])
        if name.removeprefix("nvmlDeviceGet") in NAMES or any(name in card.faults for card in self._world().cards):
            return partial(self._on_gpu, partial(_get, name))
        raise AttributeError(name)

    def nvmlInitWithFlags(self, flags: int) -> int:
        if not self._version:
            return fail("LIBRARY_NOT_FOUND")
        self._wait_for_init()
        world = self._world()
        if not world.module:
            return fail("DRIVER_NOT_LOADED")
        if world.module != self._version:
            return fail("LIB_RM_VERSION_MISMATCH")
        if not all(map(world.is_persistent_on, world.cards)):
            self._machine.forget_idle_settings()
        grabs_leaving = int(self._version.partition(".")[0]) <= 570
        cards = [card for card in world.cards if card.minor is not None and (grabs_leaving or not card.leaving)]
        for card in cards:
            if card.faults.get("init_fails"):
                self._log_failed_start(card)
        cards = [card for card in cards if card.can_open or _is_forbidden(card)]
        for node in (CONTROL_NODE, *(card.node for card in cards if card.can_open)):
            fcntl.flock(os.open(self._root / node, os.O_RDONLY), fcntl.LOCK_SH)
        self._uuids = [card.uuid for card in cards]
        return 0 if cards or flags & nvml.NVML_INIT_FLAG_NO_GPUS else fail("DRIVER_NOT_LOADED")

    def nvmlSystemGetDriverVersion(self, text: Any, size: Any) -> int:
        return fill([text], self._version)

    def nvmlSystemGetNVMLVersion(self, text: Any, size: Any) -> int:
        return fill([text], None if self._recording else f"13.{self._version}")

    def nvmlSystemGetCudaDriverVersion_v2(self, version: Any) -> int:
        return fill([version], self._recording.cuda_version if self._recording else 13000)

    nvmlSystemGetCudaDriverVersion = nvmlSystemGetCudaDriverVersion_v2

    def nvmlSystemGetConfComputeState(self, state: Any) -> int:
        if self._recording and not self._awaits_ready_state():
            return fail("NOT_SUPPORTED")
        return fill([state], {"ccFeature": self._awaits_ready_state()})

    def nvmlSystemGetConfComputeGpusReadyState(self, is_ready: Any) -> int:
        return fill([is_ready], 0 if self._awaits_ready_state() else None)

    def nvmlDeviceGetHandleByPciBusId_v2(self, bus_id: Any, handle: Any) -> int:
        for card in self._world().cards:
            if card.uuid in self._uuids and parse_bus_id(bus_id.value.decode()) == parse_bus_id(card.address):
                if _is_forbidden(card):
                    return fail("NO_PERMISSION")
                recorded = self._machine.recorded(card)
                if recorded and recorded.handle_error:
                    return fail(error_in(recorded.handle_error) or "UNKNOWN")
                write_handle(handle, self._uuids.index(card.uuid))
                return 0 if self._enter(handle._obj) else fail("GPU_IS_LOST")
        return fail("NOT_FOUND")

    def nvmlDeviceGetCount_v2(self, count: Any) -> int:
        return fill([count], len(self._uuids))

    def nvmlSystemGetProcessName(self, pid: Any, text: Any, size: Any) -> int:
        return fill([text], Path(f"/proc/{pid.value}/comm").read_text().strip())

    def nvmlDeviceGetTopologyCommonAncestor(self, handle: Any, other: Any, level: Any) -> int:
        own = self._enter(handle)
        peer = self._enter(other)
        if not (own and peer):
            return fail("GPU_IS_LOST")
        return fill(
            [level], path(own, peer) if isinstance(own, ModelledGpu) and isinstance(peer, ModelledGpu) else None
        )

    def nvmlDeviceGetP2PStatus(self, handle: Any, other: Any, kind: int, status: Any) -> int:
        own = self._enter(handle)
        peer = self._enter(other)
        if not (own and peer):
            return fail("GPU_IS_LOST")
        if isinstance(own, ReplayedGpu) or isinstance(peer, ReplayedGpu):
            return fail("NOT_SUPPORTED")
        is_joined = are_joined(own, peer)
        return fill([status], nvml.NVML_P2P_STATUS_OK if is_joined else nvml.NVML_P2P_STATUS_NOT_SUPPORTED)

    nvmlGpuInstanceGetInfo = staticmethod(gpu_instance_info)

    def nvmlEventSetCreate(self, events: Any) -> int:
        return self._allocate(events, uuids=[], seen=self._world().xids_raised)

    def nvmlDeviceRegisterEvents(self, handle: Any, kinds: Any, events: Any) -> int:
        gpu = self._enter(handle)
        if not gpu:
            return fail("GPU_IS_LOST")
        self._objects[handle_number(events)]["uuids"].append(gpu.card.uuid)
        return 0

    def nvmlEventSetWait_v2(self, events: Any, event: Any, timeout_ms: Any) -> int:
        state = self._objects[handle_number(events)]
        deadline = time.monotonic() + timeout_ms.value / 1000
        while time.monotonic() < deadline:
            for number, uuid, code in self._world().xids:
                if number > state["seen"] and uuid in state["uuids"]:
                    state["seen"] = number
                    kind = nvml.nvmlEventTypeXidCriticalError
                    return fill([event], {"eventType": kind, "eventData": code, "gpuInstanceId": NO_INSTANCE})
            time.sleep(POLL_S)
        return fail("TIMEOUT")

    def nvmlGpmQueryDeviceSupport(self, handle: Any, support: Any) -> int:
        def query(gpu: SimulatedGpu) -> int:
            return fill([support], {"isSupportedDevice": gpu.has("gpm")} if isinstance(gpu, ModelledGpu) else None)

        return self._on_gpu(query, handle)

    def nvmlGpmSampleAlloc(self, sample: Any) -> int:
        return self._allocate(sample)

    def nvmlGpmSampleFree(self, sample: Any) -> int:
        self._objects[handle_number(sample)].clear()
        return 0

    def nvmlGpmSampleGet(self, handle: Any, sample: Any) -> int:
        gpu = self._enter(handle)
        if not gpu:
            return fail("GPU_IS_LOST")
        if not (isinstance(gpu, ModelledGpu) and gpu.has("gpm")):
            return fail("NOT_SUPPORTED")
        self._objects[handle_number(sample)].update(time=gpu.uptime_s, busy=gpu.busy_s)
        return 0

    def nvmlGpmMigSampleGet(self, handle: Any, gpu_instance: int, sample: Any) -> int:
        gpu = self._enter(handle)
        if gpu and not 0 < gpu_instance <= len(gpu.card.mig or ()):
            return fail("INVALID_ARGUMENT")
        status = self.nvmlGpmSampleGet(handle, sample)
        taken = self._objects[handle_number(sample)]
        taken["busy"] = taken.get("busy", 0) / gpu_instance  # So that the instances differ.
        return status

    def nvmlGpmMetricsGet(self, reference: Any) -> int:
        request = reference._obj
        older = self._objects[handle_number(request.sample1)]
        newer = self._objects[handle_number(request.sample2)]
        seconds = newer["time"] - older["time"]
        if seconds <= 0.1:
            return fail("NO_DATA")
        for metric in request.metrics[: request.numMetrics]:
            metric.nvmlReturn = 0 if metric.metricId in GPM_PEAKS else fail("NOT_SUPPORTED")
            metric.value = GPM_PEAKS.get(metric.metricId, 0) * (newer["busy"] - older["busy"]) / seconds
        return 0

    def _wait_for_init(self) -> None:
        start = time.monotonic()
        while True:
            init_s = self._world().init_s  # Read each time, so that a hang can be ended.
            if init_s is not None and time.monotonic() - start >= init_s:
                return
            time.sleep(POLL_S)

    def _awaits_ready_state(self) -> bool:
        return any(card.faults.get("cc_not_ready") for card in self._world().cards)

    def _log_failed_start(self, card: SimulatedCard) -> None:
        self._machine.log(f"NVRM: GPU {card.address}: RmInitAdapter failed! (0x62:0x40:1860)")
        self._machine.log(f"NVRM: GPU {card.address}: rm_init_adapter failed, device minor number {card.minor}")

    def _on_gpu(self, function: Callable[..., int], handle: Any, *arguments: Any) -> int:
        gpu = self._enter(handle)
        if not gpu:
            return fail("GPU_IS_LOST")
        if handle_number(handle) >= MIG_HANDLES and not gpu.part:
            return fail("INVALID_ARGUMENT")
        return function(gpu, *arguments)

    def _set(
        self,
        is_supported: Callable[[SimulatedGpu], bool],
        setter: Callable[..., Any],
        gpu: SimulatedGpu,
        *arguments: Any,
    ) -> int:
        if not is_supported(gpu):
            return fail("NOT_SUPPORTED")
        if not gpu.world.is_root or gpu.fault("settings_fail"):
            return fail("UNKNOWN" if gpu.world.is_root else "NO_PERMISSION")
        settings = setter(gpu, *map(value_of, arguments))
        if not settings:
            return fail("INVALID_ARGUMENT")
        if "persistence" in settings:
            self._machine.set_card_persistent(gpu.card.slot, bool(settings["persistence"]))
        else:
            self._machine.configure(gpu.card.slot, settings)
        return 0

    def _enter(self, handle: Any) -> SimulatedGpu | None:
        """The handle's GPU, or None if it is lost. On a card with that fault, this hangs or crashes."""
        position, index = divmod(handle_number(handle), MIG_HANDLES)
        while True:
            world = self._world()
            card = next((card for card in world.cards if card.uuid == self._uuids[index]), None)
            if not card or card.minor is None or card.fault == "lost":
                return None
            if card.fault == "crash":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.raise_signal(signal.SIGSEGV)
            if card.fault != "hang":
                recorded = self._machine.recorded(card)
                gpu = ReplayedGpu(world, card, index, recorded) if recorded else ModelledGpu(world, card, index)
                if position and position <= len(gpu.mig_devices):
                    gpu.part = gpu.mig_devices[position - 1]
                return gpu
            time.sleep(POLL_S)

    def _allocate(self, handle: Any, **state: Any) -> int:
        with self._lock:
            write_handle(handle, len(self._objects))
            self._objects.append(state)
        return 0

    def _world(self) -> World:
        with self._lock:
            status = os.stat(f"{self._root}/{WORLD}")
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
            if stamp != self._stamp:
                self._cached = World.load(self._root)
                self._stamp = stamp
            return self._cached


def _is_forbidden(card: SimulatedCard) -> bool:
    """NVML counts such a GPU, and gives no handle to it."""
    return card.faults.get("out_of_reach") == 2


def _get(function: str, gpu: SimulatedGpu, *arguments: Any) -> int:
    outputs = [a for a in arguments if isinstance(a, REFERENCE | ctypes.Array)]
    inputs = [value_of(a) for a in arguments if not isinstance(a, REFERENCE | ctypes.Array)]
    found = answer(gpu, function.removeprefix("nvmlDeviceGet"), *inputs)
    if found is None and len(outputs) == 1:
        found = gpu.card.faults.get(function)  # From `hostengine-sim answer`.
    return fill(outputs, found)
