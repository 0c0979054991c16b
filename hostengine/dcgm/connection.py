"""One client's connection, with bounds on what a slow, stalled or hasty client can hold."""

import asyncio
from collections.abc import Callable

from hostengine.dcgm.dispatch import answer
from hostengine.dcgm.framing import BODY_BYTES, COMMAND_HEADER, HEADER, MAGIC, Kind, frame
from hostengine.dcgm.memory import SMALL_BYTES, Memory
from hostengine.dcgm.refusals import Refusals
from hostengine.dcgm.session import Session
from hostengine.services import Caller, Services

PATIENCE_S = 10  # For a whole message to arrive, and for a client to read on.
COMMANDS_AT_ONCE = 16  # A client's threads share its connection, and one may wait for a whole diagnostic.

Ended = Callable[["DcgmConnection"], None]


class DcgmConnection(asyncio.Protocol):
    def __init__(
        self,
        services: Services,
        refusals: Refusals,
        memory: Memory,
        transport: asyncio.Transport,
        caller: Caller,
        ended: Ended,
    ) -> None:
        self.is_dropped = False
        self.has_sent_data = True  # Its first byte told the protocol.
        self._refusals = refusals
        self._memory = memory
        self._transport = transport
        self._caller = caller
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._session = Session(services, caller, self._send, self._hold)
        self._received = bytearray()
        self._under_way: dict[asyncio.Task[None], int] = {}  # With the size of each.
        self._deadline: asyncio.TimerHandle | None = None
        self._stall: asyncio.TimerHandle | None = None
        self._unsent_bytes = 0  # The transport holds all of a message until its last byte has gone.
        transport.set_write_buffer_limits(0)

    @property
    def is_idle(self) -> bool:
        """The engine waits for it. To be silent between messages does not count, as libdcgm never connects again."""
        return bool(self._deadline or self._stall)

    @property
    def serves_admin(self) -> bool:
        return self._caller.is_admin and bool(self._under_way) and not self.is_idle

    def drop(self) -> None:
        if self.is_dropped:
            return
        self.is_dropped = True
        self._received.clear()
        self._unsent_bytes = 0
        self._transport.abort()
        for timer in (self._deadline, self._stall):
            if timer:
                timer.cancel()
        self._record_memory()
        self._ended(self)
        self._caller.connection.close()

    def shutdown(self) -> None:
        self.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drop()

    def eof_received(self) -> None:
        self.drop()

    def data_received(self, data: bytes) -> None:
        if not self.is_dropped:
            self._received += data
            self._advance()

    def pause_writing(self) -> None:
        self._stall = self._loop.call_later(PATIENCE_S, self.drop)

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
        self._unsent_bytes = 0
        self._advance()

    @property
    def _has_room(self) -> bool:
        return not self._stall and len(self._under_way) < COMMANDS_AT_ONCE

    def _advance(self) -> None:
        """Starts the commands that have arrived, and reads on only while there is room for another."""
        while self._has_room and self._start_next():
            self._cancel_deadline()
        if self._record_memory() > SMALL_BYTES:
            self._memory.enforce()
        if self.is_dropped:
            return
        if self._has_room or not self._received:  # With nothing queued, go on reading to see the client leave.
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()
        if self._has_room and self._received:
            self._deadline = self._deadline or self._loop.call_later(PATIENCE_S, self.drop)
        else:
            self._cancel_deadline()

    def _start_next(self) -> bool:
        if len(self._received) < HEADER.size:
            return False
        magic, request_id, length, kind, _ = HEADER.unpack_from(self._received)
        if magic != MAGIC or kind != Kind.COMMAND or not COMMAND_HEADER.size <= length <= BODY_BYTES:
            self.drop()
            return False
        end = HEADER.size + length
        if len(self._received) < end:
            return False
        task = self._loop.create_task(self._answer(request_id, self._received[HEADER.size : end]))
        del self._received[:end]
        self._under_way[task] = length
        task.add_done_callback(self._finish)
        return True

    async def _answer(self, request_id: int, body: bytearray) -> None:
        if await self._session.services.take_turn(self._caller):
            status, reply = await answer(self._session, self._refusals, request_id, body)
            self._send(frame(request_id, Kind.COMMAND, status, reply))

    def _finish(self, task: asyncio.Task[None]) -> None:
        del self._under_way[task]
        self._advance()

    def _hold(self, size: int) -> None:
        task = asyncio.current_task()
        assert task
        self._under_way[task] += size
        if self._record_memory() > SMALL_BYTES:
            self._memory.enforce()

    def _send(self, message: bytes) -> None:
        """A notification is sent in the midst of the engine's own work, so a drop for it has to wait."""
        if not self._transport.is_closing():
            self._transport.write(message)
            if self._stall:
                self._unsent_bytes += len(message)
                self._loop.call_soon(self._advance)

    def _record_memory(self) -> int:
        size = len(self._received) + sum(self._under_way.values()) + self._unsent_bytes
        self._memory.record(self._caller.share, self, size)
        return size

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
