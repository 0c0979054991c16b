"""One GPU through CuPy. The tests use `xp` for all that CuPy and NumPy share, and this class for the rest."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from hostengine.core.host import parse_bus_id

Array = Any
CHUNK_BYTES = 256 * 2**20  # Several times any GPU's cache.


class CannotRun(Exception):
    """The test cannot run, which says nothing about the GPU. The arguments are the kind of finding and the message."""


class Cuda:
    def __init__(self, uuid: str, bus_id: str, peers: Sequence[str], loaded: Callable[[], None]) -> None:
        """The GPU becomes CUDA's device 0, and its peers the next ones."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([uuid, *peers])
        try:
            self.xp = import_module("cupy")
            self.host = import_module("numpy")
            self._cupyx = import_module("cupyx")
        except ImportError as error:
            raise CannotRun("no_cuda", f"CuPy cannot be loaded: {str(error).strip()[-300:]}") from None
        loaded()
        self._runtime = self.xp.cuda.runtime
        # CuPy hands the 16 bytes over as a C string, which ends at a zero byte. So the address is checked too.
        got = self._runtime.getDeviceProperties(0)["uuid"][:16]
        found_at = self._runtime.deviceGetPCIBusId(0)
        is_same = bytes.fromhex(uuid.removeprefix("GPU-").replace("-", "")).startswith(got)
        if not is_same or parse_bus_id(found_at) != bus_id:
            raise CannotRun("wrong_gpu", f"CUDA gave the GPU at {found_at} in place of {uuid} at {bus_id}")
        self.peers = len(peers)
        self.free_bytes, self.total_bytes = self._runtime.memGetInfo()
        self.chunk_words: int = min(CHUNK_BYTES, self.total_bytes // 64) // 8

    def chunk(self) -> Array:
        return self.xp.empty(self.chunk_words, "uint64")

    def differences(self, array: Array, expected: Array) -> int:
        """A NaN differs from everything."""
        return int(self.xp.count_nonzero(array != expected))

    def seconds(self, work: Callable[[], object], times: int = 1) -> float:
        """Runs the work `times` times, and returns the mean time by the GPU's own clock."""
        start = self.xp.cuda.Event()
        end = self.xp.cuda.Event()
        start.record()
        for _ in range(times):
            work()
        end.record()
        end.synchronize()
        milliseconds = float(self.xp.cuda.get_elapsed_time(start, end))
        return max(milliseconds, 1e-6) / 1000 / times  # Never zero, as rates are divided by it.

    def probe(self) -> Callable[[], None]:
        """A call that returns once the GPU has answered. It has its own stream, so it waits for no other work."""
        stream = self.xp.cuda.Stream(non_blocking=True)
        event = self.xp.cuda.Event()

        def ask() -> None:
            event.record(stream)
            event.synchronize()

        return ask

    def pinned(self, words: int) -> Array:
        return self._cupyx.empty_pinned(words, "uint64")

    def can_reach(self, peer: int) -> bool:
        return bool(self._runtime.deviceCanAccessPeer(0, peer))

    def on(self, peer: int) -> Any:
        return self.xp.cuda.Device(peer)

    def nccl(self) -> Any:
        try:
            nccl = import_module("cupy.cuda.nccl")
            if nccl.available:
                return nccl
        except ImportError as error:
            raise CannotRun("no_cuda", f"NCCL cannot be loaded: {error}") from None
        raise CannotRun("no_cuda", "CuPy finds no NCCL")
