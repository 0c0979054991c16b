"""XIDs, as NVML announces them."""

import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.core.messages import Message, Xid
from hostengine.driver.device import NVML_ERRORS, Device
from hostengine.driver.mig import NO_INSTANCE

WAIT_MS = 60_000


def listen_for_xids(device: Device, send: Callable[[Message], None]) -> Missing | None:
    """Start a thread that reports the GPU's XIDs, or say why that cannot be done."""
    # A set for each GPU: NVML does not promise that one can be added to while another thread waits on it.
    events = device.ask(pynvml.nvmlEventSetCreate)
    if isinstance(events, Missing):
        return events
    refusal = device.ask(pynvml.nvmlDeviceRegisterEvents, device.handle, pynvml.nvmlEventTypeXidCriticalError, events)
    if isinstance(refusal, Missing):
        return refusal
    threading.Thread(target=_report, args=(events, device.bus_id, send), daemon=True).start()
    return None


def _report(events: Any, bus_id: str, send: Callable[[Message], None]) -> None:
    while True:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, WAIT_MS)
        except pynvml.NVMLError_Timeout:
            continue
        except NVML_ERRORS:
            time.sleep(1)  # The wait on a lost GPU fails at once. Its sampler reports the loss.
        else:
            instance = None if event.gpuInstanceId == NO_INSTANCE else event.gpuInstanceId
            send(Xid(bus_id, time.monotonic(), event.eventData, instance))
