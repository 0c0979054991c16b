"""One HTTP connection, with bounds on what a slow, idle, stalled or hasty client can hold."""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from hostengine.api.accepted import LoadDcgm, Notify
from hostengine.api.peers import Peer, uid_and_address
from hostengine.services import Caller, Connection, WireProtocol

# Keys in each request's scope. The guard adds the last.
HAS_CERTIFICATE = "hostengine.has_certificate"
CONNECTION = "hostengine.connection"
CALLER = "hostengine.caller"

PATIENCE_S = 10  # For a whole request to arrive, and for a client to read on.
HEAD_BYTES = 64 * 1024
PIPELINE = 16  # Requests that may be sent before the first of them is answered.

DCGM_FIRST_BYTE = 0xAD  # No HTTP request starts with it.


class HttpConnection(HttpToolsProtocol):
    """uvicorn alone waits for a request, and for a reader, without end, and queues any number of requests.

    Decisions follow the parser's callbacks, so a request means the same wherever TCP splits it.
    """

    is_dropped = False
    _deadline: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None
    _handing_over: asyncio.Task[None] | None = None
    _has_certificate = False
    _is_in_head = False
    _is_in_request = False
    _is_malformed = False
    _has_progressed = False  # The latest data has ended a head or a request, or has added to a body.
    _bytes_without_progress = 0  # The parser holds back an unfinished header, however long it gets.

    def __init__(
        self, link: socket.socket, client: Peer, asked: Notify, ended: Notify, dcgm: LoadDcgm | None, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._dcgm = dcgm  # Until the first data has come.
        self._connection = Connection(persists=True)  # Over REST, only streams end with the connection.
        self._link = link
        self._client = client
        self._asked = asked
        self._ended = ended
        self._requests: list[RequestResponseCycle] = []

    @property
    def is_idle(self) -> bool:
        return bool(self._deadline or self._stall) or not self._unanswered()

    @property
    def serves_admin(self) -> bool:
        if self.is_idle:
            return False
        caller = self.cycle.scope.get(CALLER)
        return isinstance(caller, Caller) and caller.is_admin

    def drop(self) -> None:
        self._end()
        if self.transport:
            self.transport.abort()
        else:  # It is still being set up, which now fails.
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)

    def shutdown(self) -> None:
        if self.transport:
            super().shutdown()
        else:
            self.drop()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.client = self._client
        self._has_certificate = bool(transport.get_extra_info("peercert"))  # It is empty unless it was verified.
        if self.is_dropped:
            transport.abort()
        else:
            self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        if self.transport:
            super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Returns whether to stay open, for a client such as `nc -N` that ends its side and then waits."""
        self._connection.hang_up()
        waiting = self._unanswered()
        if not waiting or self._connection.is_closed or self._is_in_request or self.scheme == "https":
            return False
        waiting[-1].keep_alive = False
        return True

    def data_received(self, data: bytes) -> None:
        if self.is_dropped or self._is_malformed:
            return
        if self._dcgm and data[0] == DCGM_FIRST_BYTE:
            self.transport.pause_reading()
            self._handing_over = self.loop.create_task(self._hand_over(self._dcgm, data))
            return
        self._dcgm = None
        self._unset_keepalive_if_required()
        self._has_progressed = False
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._is_malformed = True
            self._refuse_in_turn()
        if self.is_dropped:
            return
        # Most requests come in one piece, and need no timer: uvicorn starts its own once it has answered.
        if self._is_in_request or not self._unanswered():
            self._await_request()
        if self._has_progressed:
            self._bytes_without_progress = 0
        else:
            self._bytes_without_progress += len(data)
        if self._bytes_without_progress > HEAD_BYTES or self._queued_bytes() > HEAD_BYTES:
            self.drop()

    def on_message_begin(self) -> None:
        self._is_in_head = True
        self._is_in_request = True
        super().on_message_begin()
        cast(dict[str, object], self.scope)[CONNECTION] = self._connection
        cast(dict[str, object], self.scope)[HAS_CERTIFICATE] = self._has_certificate

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # uvicorn would add a body's trailers to headers that the app may have read already.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._has_progressed = True
        self._requests = self._unanswered()
        if len(self.url) + _size_of(self.headers) > HEAD_BYTES or len(self._requests) >= PIPELINE:
            self.drop()
            raise ValueError("the head is too large, or too many requests are waiting")  # This stops the parser.
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is not a proxy")
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._requests.append(self.cycle)
        self.flow.resume_reading()  # Or the client's leaving would go unseen behind a queued request.
        self._asked(self)

    def on_body(self, body: bytes) -> None:
        self._has_progressed = True
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_in_request = False
        self._has_progressed = True
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_malformed:
            self._refuse_in_turn()

    def pause_writing(self) -> None:
        self._stall = self.loop.call_later(PATIENCE_S, self.drop)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
        super().resume_writing()

    async def _hand_over(self, load: LoadDcgm, data: bytes) -> None:
        """A connection of DCGM's protocol takes over the transport, and this one's place in the listener."""
        connect = await load()
        if self.is_dropped:
            return
        uid, address = uid_and_address(self._client)
        caller = Caller(WireProtocol.DCGM, Connection(), uid=uid, address=address)
        successor = connect(self.transport, caller, self._ended)
        self.transport.set_protocol(cast(asyncio.Protocol, successor))
        self.connections.discard(self)
        self._end()
        self._asked(successor)
        successor.data_received(data)

    def _parse(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer an upgrade. It is declined, and the request is served as it is.

        The parser stops at the end of such a head and skips the body, so a new one gets the head without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                (head_end,) = upgrade.args
                data = self._head_without_upgrade() + data[head_end:]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own has.

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _refuse_in_turn(self) -> None:
        """Answer 400 to what could not be parsed, once the whole requests before it have their answers."""
        if self.is_dropped or self.transport.is_closing():
            return
        if any(not request.more_body for request in self._unanswered()):
            return
        self.send_400_response("Invalid HTTP request received.")
        self._abandon_requests()
        self._await_request()  # A client that never reads that would keep the connection from closing.

    def _queued_bytes(self) -> int:
        """The size of the requests that wait behind another."""
        size = 0
        for request, _ in self.pipeline:
            scope = request.scope
            size += len(scope["raw_path"]) + len(scope["query_string"]) + _size_of(scope["headers"]) + len(request.body)
        return size

    def _unanswered(self) -> list[RequestResponseCycle]:
        return [request for request in self._requests if not request.response_complete]

    def _await_request(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(PATIENCE_S, self.drop)

    def _abandon_requests(self) -> None:
        """uvicorn tells only the newest request, which is not the one being answered if others are queued."""
        for request in self._unanswered():
            request.disconnected = True
            request.message_event.set()

    def _end(self) -> None:
        if self.is_dropped:
            return
        self.is_dropped = True
        self._connection.close()
        self._abandon_requests()
        self._unset_keepalive_if_required()
        for timer in (self._deadline, self._stall):
            if timer:
                timer.cancel()
        self._ended(self)


def _size_of(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(len(name) + len(b": ") + len(value) + len(b"\r\n") for name, value in headers)
