"""Profiling fields, which NVML works out from two samples of the GPU's counters."""

import struct
import time
from typing import Any

import pynvml

from hostengine.core.field_table import Missing, Value
from hostengine.driver.device import Device, attempt, reason_for

MIN_WINDOW_S = 0.11  # NVML refreshes the counters every 100 ms.

_ENTRY = struct.Struct("=4xId24x")  # An nvmlGpmMetric_t: its status and value.


class GpmWindow:
    def __init__(self, device: Device, instance: int | None = None) -> None:
        self._device = device
        self._instance = instance
        self._samples: list[Any] = []  # The older one first.
        self._taken_at: float | None = None
        self._asked: list[int] = []
        self._request: Any = None  # It has room for every metric, 19 KB, and so is kept.
        self._answers = memoryview(b"")  # The part of it that is in use.

    def read(self, metrics: list[int]) -> list[Value] | Missing | None:
        """The metrics since the previous read, or None if that is too soon to tell."""
        if self._taken_at is not None and time.monotonic() - self._taken_at < MIN_WINDOW_S:
            return None
        answers: list[Value] | Missing | None = self._device.ask(self._advance, metrics)
        return answers

    def close(self) -> None:
        while self._samples:
            self._device.ask(pynvml.nvmlGpmSampleFree, self._samples.pop())
        self._taken_at = None

    def _advance(self, metrics: list[int]) -> list[Value] | Missing | None:
        if not self._samples and not pynvml.nvmlGpmQueryDeviceSupport(self._device.handle).isSupportedDevice:
            return Missing.NOT_SUPPORTED
        while len(self._samples) < 2:
            self._samples.append(pynvml.nvmlGpmSampleAlloc())
        if self._instance is None:
            pynvml.nvmlGpmSampleGet(self._device.handle, self._samples[0])
        else:
            pynvml.nvmlGpmMigSampleGet(self._device.handle, self._instance, self._samples[0])
        self._samples.reverse()
        is_first = self._taken_at is None
        self._taken_at = time.monotonic()
        if is_first:
            return None
        answers: list[Value] | Missing = attempt(self._compute, metrics)
        if answers is Missing.NOT_SUPPORTED and len(metrics) > 1:  # A metric that is newer than the driver fails all.
            singly = (attempt(self._compute, [metric]) for metric in metrics)
            return [answer if isinstance(answer, Missing) else answer[0] for answer in singly]
        return answers

    def _compute(self, metrics: list[int]) -> list[Value]:
        if metrics != self._asked:
            self._request = _request_for(metrics)
            self._answers = memoryview(self._request.metrics)[: len(metrics)]
            self._asked = metrics
        request = self._request
        request.sample1, request.sample2 = self._samples
        pynvml.nvmlGpmMetricsGet(request)
        return [reason_for(status) if status else value for status, value in _ENTRY.iter_unpack(self._answers)]


def _request_for(metrics: list[int]) -> Any:
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    request.numMetrics = len(metrics)
    for entry, metric in zip(request.metrics, metrics, strict=False):
        entry.metricId = metric
    return request
