"""The part of CuPy that the worker uses. Anything else is missing, and so fails in the tests."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy

from hostengine.sim.cuda.devices import MEMORY_BYTES, Array, Context
from hostengine.sim.cuda.nccl import Nccl
from hostengine.sim.machine import Machine

REST_S = 0.01  # At each wait for the GPU, so that a stress test does not take a whole CPU.


def install(machine: Machine) -> None:
    context = Context(machine)
    cupyx = SimpleNamespace(empty_pinned=numpy.empty)
    modules: dict[str, Any] = {"cupy": Cupy(context), "cupy.cuda.nccl": Nccl(context), "cupyx": cupyx}
    sys.modules.update(modules)


class Event:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.time_s = 0.0

    def record(self, stream: object = None) -> None:
        self.time_s = self._context.clock_s

    def synchronize(self) -> None:
        time.sleep(REST_S)
        self._context.synchronize()


class Cupy:
    count_nonzero = staticmethod(numpy.count_nonzero)

    def __init__(self, context: Context) -> None:
        self._context = context
        self._products = count(1)
        runtime = SimpleNamespace(
            getDeviceProperties=self._properties,
            deviceGetPCIBusId=lambda number: context.devices[number].card.address.upper(),
            deviceCanAccessPeer=lambda *pair: context.devices[pair[0]].is_linked_to(context.devices[pair[1]]),
            memGetInfo=lambda: (MEMORY_BYTES * (100 - context.device.fault("memory_taken")) // 100, MEMORY_BYTES),
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            Device=self._using,
            Stream=lambda non_blocking: object(),
            Event=lambda: Event(context),
            get_elapsed_time=lambda start, end: 1000 * (end.time_s - start.time_s),
        )

    def empty(self, shape: Any, dtype: str) -> Array:
        return self.asarray(numpy.empty(shape, dtype))

    def arange(self, stop: int, dtype: str) -> Array:
        return self.asarray(numpy.arange(stop, dtype=dtype))

    def asarray(self, values: Any, dtype: str | None = None) -> Array:
        array = numpy.array(values, dtype).view(Array)
        array.gpu = self._context.device
        return array

    def copyto(self, target: Array, source: Array) -> None:
        target[...] = source
        self._context.spend(2 * target.nbytes, target.gpu.rate("memory"))

    def matmul(self, left: Array, right: Array, out: Array) -> Array:
        wide = numpy.promote_types(out.dtype, "float32")  # As cuBLAS sums, and NumPy's float16 is very slow.
        product = numpy.asarray(left, wide) @ numpy.asarray(right, wide)
        every = out.gpu.fault("wrong_product")
        if every and next(self._products) % every == 0:
            product[0, 0] += 64
        out[...] = product
        self._context.spend(2 * len(out) ** 3, out.gpu.rate("products") * 4 / out.itemsize)
        return out

    def _properties(self, number: int) -> dict[str, bytes]:
        uuid = bytes.fromhex(self._context.devices[number].card.uuid.removeprefix("GPU-").replace("-", ""))
        return {"uuid": uuid.partition(b"\0")[0]}

    @contextmanager
    def _using(self, number: int) -> Iterator[None]:
        before = self._context.current
        self._context.current = number
        try:
            yield
        finally:
            self._context.current = before
