"""One thread for each GPU, so that a call which never returns costs that GPU alone.

Waking a thread costs more than a round of reads does. So one shared thread reads the rounds that fall on a whole
second, for one GPU after another. A GPU that it has not reached by the heartbeat is read by its own thread.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from queue import Empty, SimpleQueue
from typing import NoReturn, Protocol

from hostengine.core.field_table import XID_FIELD, Kind, row_of
from hostengine.core.messages import Identified, Lost, Message, Request
from hostengine.driver.bounds import Bounds
from hostengine.driver.device import Device, GpuLost, OutOfReach
from hostengine.driver.requests import carry_out
from hostengine.driver.rounds import Rounds
from hostengine.driver.xids import listen_for_xids

STAGGER_S = 0.0005  # Threads that wake together pass the GIL back and forth at every NVML call.

Access = Callable[[str], AbstractContextManager[object]]  # A thread holds it, for its bus id, while it calls NVML.


class Send(Protocol):
    def __call__(self, message: Message, can_wait: bool = False) -> None: ...


class Sampler(threading.Thread):
    def __init__(
        self,
        bus_id: str,
        intervals: Mapping[int, float],
        send: Send,
        access: Access,
        position: int = 0,
        has_shared_thread: bool = False,
    ) -> None:
        super().__init__(name=bus_id, daemon=True)
        self.device = Device(bus_id)
        self._bounds = Bounds(self.device)
        self._rounds = Rounds(self.device, self._bounds, intervals, delay_s=position * STAGGER_S)
        self._send = send
        self._access = access
        self._has_shared_thread = has_shared_thread
        self._inbox: SimpleQueue[Request | None] = SimpleQueue()  # None only wakes the thread.
        self._turn = threading.Lock()  # Held by the thread that is reading the GPU.
        self._is_lost = False

    def order(self, intervals: Mapping[int, float]) -> None:
        if intervals != self._rounds.intervals:
            self._rounds.intervals = intervals
            self._rounds.is_outdated = True
            self._inbox.put(None)

    def request(self, request: Request) -> None:
        self._inbox.put(request)

    def read_if_due(self, now: float) -> None:
        """For the shared thread. What may take long, such as a slow field, is left to the GPU's own."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            rounds = self._rounds
            if rounds.due <= now and rounds.has_whole_seconds and not (rounds.is_outdated or self._is_lost):
                self._send(rounds.read_due({}), can_wait=True)
                if rounds.is_outdated:
                    self._inbox.put(None)
        except GpuLost as error:
            self._lose(error)
        finally:
            self._turn.release()

    def wake_if_late(self, now: float) -> None:
        rounds = self._rounds
        if rounds.due <= now and rounds.has_whole_seconds and not (self._turn.locked() or self._is_lost):
            self._inbox.put(None)

    def run(self) -> None:
        self._take_turn(self._attach)
        while not self._is_lost:
            self._take_turn(self._work, self._wait())  # One request in each pass, so that many cannot starve sampling.

    def _take_turn(self, work: Callable[..., None], *arguments: object) -> None:
        with self._turn:
            if self._is_lost:
                return
            try:
                with self._access(self.device.bus_id):
                    work(*arguments)
            except GpuLost as error:
                self._lose(error)

    def _attach(self) -> None:
        self._send(Identified(self.device.bus_id, self.device.open()))
        if reason := listen_for_xids(self.device, self._send):
            self._rounds.constants[XID_FIELD] = reason
        self._send(self._rounds.read(with_slow=False))  # Slow fields must not hold up an attach.

    def _work(self, request: Request | None) -> None:
        rounds = self._rounds
        if request and request.expires > time.monotonic():
            reply = carry_out(self.device, self._bounds, request, rounds.constants)
            self._send(reply)
            rounds.settle({field: value for field, value in reply.values.items() if row_of(field).kind is Kind.SLOW})
        can_wait = rounds.can_wait and not rounds.is_outdated
        self._send(rounds.read(), can_wait=can_wait)

    def _wait(self) -> Request | None:
        rounds = self._rounds
        now = time.monotonic()
        is_shared = self._has_shared_thread and rounds.has_whole_seconds and rounds.due > now and rounds.due % 1 == 0
        until = rounds.ask_again_at if is_shared else min(rounds.due, rounds.ask_again_at)
        try:
            return self._inbox.get(timeout=0 if rounds.is_outdated else max(0, until - now))
        except Empty:
            return None

    def _lose(self, error: GpuLost) -> None:
        self._is_lost = True
        self._inbox.put(None)
        Device.answering.pop(self.device.bus_id, None)
        self._send(Lost(self.device.bus_id, str(error), isinstance(error, OutOfReach)))


def read_in_turn(samplers: Mapping[str, Sampler]) -> NoReturn:
    """The shared thread. Another thread adds to `samplers`."""
    while True:
        time.sleep(1 - time.monotonic() % 1)
        now = time.monotonic()
        for sampler in list(samplers.values()):
            sampler.read_if_due(now)
