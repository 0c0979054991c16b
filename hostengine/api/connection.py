"""One HTTP connection, with bounds on what a slow, idle, stalled or hasty client can hold."""

import asyncio
import socket
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from starlette.types import ASGIApp

from hostengine.api.accepted import LoadDcgm, Notify
from hostengine.api.exchange import Exchange, Header, Link, Shortcut
from hostengine.api.parser import HEAD_BYTES, Head, RequestParser
from hostengine.api.peers import Peer, uid_and_address
from hostengine.api.scope import CALLER, CONNECTION, HAS_CERTIFICATE
from hostengine.services import Caller, Connection, WireProtocol

PATIENCE_S = 10  # For a whole request to arrive, and for a client to read on.
KEEP_ALIVE_S = 75  # Over the usual scrape intervals.
PIPELINE = 16  # Requests that may be sent before the first of them is answered.
USUAL_REQUEST_BYTES = 2048

DCGM_FIRST_BYTE = 0xAD  # No HTTP request starts with it.

_tasks: set[asyncio.Task[None]] = set()  # An operation can outlast its connection, and the loop holds tasks weakly.


class Served(NamedTuple):
    """What a port serves."""

    app: ASGIApp
    headers: Sequence[Header] = ()  # Of every answer.
    dcgm: LoadDcgm | None = None
    shortcut: Shortcut | None = None


class HttpConnection(asyncio.Protocol):
    """Answers its requests one at a time, in their order."""

    _link: Link  # From `connection_made` on.
    _newest: Exchange  # A body that comes is this one's, even after its answer.

    def __init__(self, served: Served, accepted: socket.socket, client: Peer, asked: Notify, ended: Notify) -> None:
        self.is_dropped = False
        self.has_sent_data = False
        self._served = served
        self._socket = accepted
        self._client = client
        self._asked = asked
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._connection = Connection(persists=True)  # Over REST, only streams end with the connection.
        self._parser = RequestParser(weakref.proxy(self))  # A cycle would keep TLS buffers until a collection.
        self._scope: dict[str, object] = {}  # What all of its requests have in common.
        self._unanswered: deque[Exchange] = deque()
        self._is_made = False
        self._is_answering = False
        self._answered_at = 0.0
        self._usual_request: bytes | None = None  # The latest data, if it was one request that took the shortcut.
        self._deadline: asyncio.TimerHandle | None = None
        self._stall: asyncio.TimerHandle | None = None
        self._keep_alive: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return bool(self._deadline or self._stall) or not self._unanswered

    @property
    def serves_admin(self) -> bool:
        if self.is_idle:
            return False
        caller = self._unanswered[0].scope.get(CALLER)
        return isinstance(caller, Caller) and caller.is_admin

    def drop(self) -> None:
        self._end()
        if self._is_made:
            self._link.transport.abort()
        else:  # It is still being set up, which now fails.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def shutdown(self) -> None:
        """Close it once it has its answers."""
        if self._unanswered:
            self._unanswered[-1].keeps_alive = False
        elif self._is_made:
            self._link.transport.close()
        else:
            self.drop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = Link(cast(asyncio.Transport, transport), asyncio.Event(), self._served.headers)
        self._link.is_writable.set()
        self._is_made = True
        if self.is_dropped:
            self._link.transport.abort()
            return
        own = transport.get_extra_info("sockname")
        self._scope = {
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "client": self._client,
            "server": own[:2] if isinstance(own, tuple) else (own, None),
            CONNECTION: self._connection,
            HAS_CERTIFICATE: bool(transport.get_extra_info("peercert")),  # It is empty unless it was verified.
        }
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def eof_received(self) -> bool:
        """Returns whether to stay open, for a client such as `nc -N` that ends its side and then waits."""
        self._connection.hang_up()
        can_answer = not (self._connection.is_closed or self._parser.is_in_request or self._scope["scheme"] == "https")
        if not (self._unanswered and can_answer):
            return False
        self.shutdown()
        return True

    def data_received(self, data: bytes) -> None:
        if self.is_dropped or self._parser.is_malformed:
            return
        if data == self._usual_request and self._answer_again():
            return
        if not self.has_sent_data and self._served.dcgm and data[0] == DCGM_FIRST_BYTE:
            self._link.transport.pause_reading()
            _keep(self._loop.create_task(self._hand_over(self._served.dcgm, data)))
            return
        self.has_sent_data = True
        self._read(data)

    def pause_writing(self) -> None:
        self._stall = self._loop.call_later(PATIENCE_S, self.drop)
        self._link.is_writable.clear()

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
        self._link.is_writable.set()

    def on_request(self, head: Head) -> None:
        if len(self._unanswered) >= PIPELINE:
            self.drop()
            raise ValueError("too many requests are waiting")
        head.scope.update(self._scope)
        self._newest = Exchange(head, self._link)
        self._unanswered.append(self._newest)
        self._asked(self)

    def on_body(self, data: bytes) -> None:
        self._newest.add_to_body(data)

    def on_request_end(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        self._newest.end_body()

    async def _hand_over(self, load: LoadDcgm, data: bytes) -> None:
        """A connection of DCGM's protocol takes over the transport, and this one's place in the listener."""
        connect = await load()
        if self.is_dropped:
            return
        uid, address = uid_and_address(self._client)
        caller = Caller(WireProtocol.DCGM, Connection(), uid=uid, address=address)
        successor = connect(self._link.transport, caller, self._ended)
        self._link.transport.set_protocol(cast(asyncio.Protocol, successor))
        self._end()
        self._asked(successor)
        successor.data_received(data)

    def _read(self, data: bytes) -> None:
        parser = self._parser
        was_between_requests = not (parser.is_in_request or self._unanswered)
        parser.feed(data)
        if self.is_dropped or parser.is_too_large or self._queued_bytes() > HEAD_BYTES:
            self.drop()
            return
        if parser.is_in_request or not self._unanswered:  # Most requests come in one piece, and need no timer.
            self._await_request()
        is_one_request = was_between_requests and len(self._unanswered) == 1 and not parser.is_in_request
        self._answer_next()
        took_shortcut = is_one_request and not self._unanswered
        self._usual_request = data if took_shortcut and len(data) <= USUAL_REQUEST_BYTES else None

    def _answer_again(self) -> bool:
        """A scraper sends the same bytes each time, which need not be parsed again."""
        if self._link.transport.is_closing() or not self._takes_shortcut(self._newest):
            return False
        self._asked(self)
        self._answered_at = self._loop.time()
        return True

    def _answer_next(self) -> None:
        if self._link.transport.is_closing():
            return
        exchange = self._unanswered[0] if self._unanswered else None
        if self._parser.is_malformed and not (exchange and exchange.is_whole):
            self._refuse()
        elif exchange and not self._is_answering:
            if self._takes_shortcut(exchange):
                self._finish()
            else:
                self._is_answering = True
                _keep(self._loop.create_task(self._answer(exchange)))

    def _takes_shortcut(self, exchange: Exchange) -> bool:
        """Not for a pipeline, whose answers must leave the loop to others in between."""
        shortcut = self._served.shortcut
        if not shortcut or len(self._unanswered) > 1 or self._stall:
            return False
        return exchange.try_shortcut(shortcut)

    async def _answer(self, exchange: Exchange) -> None:
        await exchange.run(self._served.app)
        self._is_answering = False
        if not self.is_dropped:
            self._finish()

    def _finish(self) -> None:
        if not self._unanswered.popleft().keeps_alive:
            self._link.transport.close()
        self._answered_at = self._loop.time()
        self._keep_alive = self._keep_alive or self._loop.call_later(KEEP_ALIVE_S, self._close_if_unused)
        self._answer_next()

    def _close_if_unused(self) -> None:
        """One timer serves many requests, since a new one for each would be a good part of a scrape's cost."""
        self._keep_alive = None
        left_s = self._answered_at + KEEP_ALIVE_S - self._loop.time()
        if left_s > 0:
            self._keep_alive = self._loop.call_later(left_s, self._close_if_unused)
        elif not (self._unanswered or self._parser.is_in_request):
            self._link.transport.close()

    def _refuse(self) -> None:
        """Answer 400 to what could not be parsed. The whole requests before it have had their answers."""
        self._link.send_last(400, b"Invalid HTTP request received.")
        self._abandon_requests()
        self._await_request()  # A client that never reads that would keep the connection from closing.

    def _queued_bytes(self) -> int:
        """The size of the requests that wait behind another. One whose answer is out may stay for a moment longer."""
        waiting = [exchange for exchange in self._unanswered if not exchange.is_over]
        return sum(exchange.size for exchange in waiting[1:])

    def _await_request(self) -> None:
        self._deadline = self._deadline or self._loop.call_later(PATIENCE_S, self.drop)

    def _abandon_requests(self) -> None:
        for exchange in self._unanswered:
            exchange.end()

    def _end(self) -> None:
        if self.is_dropped:
            return
        self.is_dropped = True
        self._connection.close()
        self._abandon_requests()
        if self._is_made:
            self._link.is_writable.set()
        for timer in (self._deadline, self._stall, self._keep_alive):
            if timer:
                timer.cancel()
        self._ended(self)


def _keep(task: asyncio.Task[None]) -> None:
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
