"""The main thread: takes orders and sends heartbeats. It makes no NVML call, so that none can silence it."""

import os
import sys
import threading
import time
from contextlib import nullcontext
from typing import NoReturn

import pynvml

from hostengine.core.messages import (
    HEARTBEAT_S,
    ROOT_FLAG,
    SERIAL_FLAG,
    DriverCause,
    Heartbeat,
    InitFailed,
    Ready,
    Request,
    next_heartbeat,
)
from hostengine.driver import host
from hostengine.driver.channel import Channel
from hostengine.driver.device import NVML_ERRORS, Device, code_of, describe
from hostengine.driver.installed import follow_library, load_from
from hostengine.driver.sampler import Sampler, read_in_turn
from hostengine.driver.serial_access import SerialAccess
from hostengine.parent import die_with_parent


def serve(arguments: list[str]) -> NoReturn:
    """Talk to the engine on standard input, a socket. The first argument is the host's root."""
    # The process also ends when its socket closes, but it would not notice that while it is stopped by a signal.
    die_with_parent()
    threading.excepthook = _crash
    host.root = arguments[0]
    is_serial = SERIAL_FLAG in arguments
    # A serial process holds no readings back: until they arrive, the engine blames a crash on their GPU.
    channel = Channel(sys.stdin.fileno(), gathers=not is_serial)
    roots = [word.removeprefix(ROOT_FLAG) for word in arguments if word.startswith(ROOT_FLAG)]
    threading.Thread(target=_initialise, args=(channel, roots), daemon=True).start()

    access = SerialAccess(channel.send).take if is_serial else nullcontext
    samplers: dict[str, Sampler] = {}
    if not is_serial:
        threading.Thread(target=read_in_turn, args=(samplers,), daemon=True).start()
    beat_at = 0.0
    while True:
        for orders in channel.receive(until=beat_at):
            if isinstance(orders, Request):
                samplers[orders.bus_id].request(orders)
                continue
            for bus_id, intervals in orders.items():
                if bus_id in samplers:
                    samplers[bus_id].order(intervals)
                else:
                    samplers[bus_id] = Sampler(
                        bus_id, intervals, channel.send, access, position=len(samplers), has_shared_thread=not is_serial
                    )
                    samplers[bus_id].start()
        now = time.monotonic()
        if now >= beat_at:
            if now - beat_at > HEARTBEAT_S:  # The whole process has stood still, so no GPU is to blame.
                Device.restart_deadlines()
            beat_at = next_heartbeat(now)
            stuck = tuple(bus_id for bus_id, sampler in samplers.items() if sampler.device.is_stuck)
            channel.send(Heartbeat(stuck))
            for sampler in samplers.values():
                sampler.wake_if_late(now)


def _initialise(channel: Channel, roots: list[str]) -> None:
    # The engine looked before it started this process, and the module may have been unloaded since.
    if host.text("sys/module/nvidia/initstate") != "live":
        channel.send(InitFailed("the nvidia kernel module is not loaded"))
        return
    obstacle = load_from(roots) if roots else None
    if obstacle:
        channel.send(InitFailed(obstacle))
        return
    try:
        pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_GPUS)
        version = pynvml.nvmlSystemGetDriverVersion()
        channel.send(Ready(version, has_gpus=pynvml.nvmlDeviceGetCount() > 0))
    except NVML_ERRORS as error:
        is_mismatch = code_of(error) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        channel.send(InitFailed(describe(error), DriverCause.VERSION_MISMATCH if is_mismatch else None))
    else:
        follow_library(channel.send)


def _crash(arguments: threading.ExceptHookArgs) -> NoReturn:
    """Ends the process. If only the thread died, its GPU would go on looking healthy."""
    threading.__excepthook__(arguments)
    os._exit(1)
