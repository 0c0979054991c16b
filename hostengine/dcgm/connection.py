"""One client's connection: its messages are answered one at a time."""

import asyncio
from collections.abc import Callable

from hostengine.dcgm.dispatch import answer
from hostengine.dcgm.framing import BODY_BYTES, COMMAND_HEADER, HEADER, MAGIC, Kind, frame
from hostengine.dcgm.session import Session
from hostengine.services import Caller, Services


class DcgmConnection(asyncio.Protocol):
    def __init__(
        self, services: Services, transport: asyncio.Transport, caller: Caller, ended: Callable[[], None]
    ) -> None:
        self._transport = transport
        self._ended = ended
        self._session = Session(services, caller, transport.write)
        self._reader = asyncio.StreamReader()
        self._reader.set_transport(transport)
        self._task = asyncio.get_running_loop().create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader.feed_eof()
        self._ended()

    async def _serve(self) -> None:
        try:
            while await self._answer_next():
                pass
        except asyncio.IncompleteReadError:
            pass
        finally:
            self._transport.close()

    async def _answer_next(self) -> bool:
        magic, request_id, length, kind, _ = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        if magic != MAGIC or kind != Kind.COMMAND or not COMMAND_HEADER.size <= length <= BODY_BYTES:
            return False
        body = bytearray(await self._reader.readexactly(length))
        if not await self._session.services.take_turn(self._session.caller):
            return False
        status, reply = await answer(self._session, request_id, body)
        if not self._transport.is_closing():
            self._transport.write(frame(request_id, Kind.COMMAND, status, reply))
        return True
