"""Serves an ASGI app on a socket, with bounds on what a slow, idle or stalled client can hold."""

import asyncio
import re
import socket
import ssl
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from hostengine.api.guard import PEER

CREDENTIALS = struct.Struct("iII")  # The kernel's word on a peer: its pid, uid and gid.
CONNECTIONS = 512
PATIENCE_S = 10  # For a whole request to arrive, and for a client to read on.
HEAD_BYTES = 64 * 1024
KEEP_ALIVE_S = 75  # Over the usual scrape intervals.

# Java's client offers HTTP/2 by default. The offer is declined, but the parser would drop the request's body with it.
UPGRADE = re.compile(rb"\r\nupgrade:[^\r\n]*", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """uvicorn alone waits for a request, and for a reader, without end."""

    _deadline: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None
    _is_whole = False  # The latest data has completed a request.
    _head_bytes: int | None = None  # None while no request head is arriving.

    def __init__(self, by_age: dict["Connection", None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._by_age = by_age

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if (link := transport.get_extra_info("socket")).family == socket.AF_UNIX:
            _, uid, _ = CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
            self.client = (PEER, uid)
        self._by_age[self] = None
        self._await_request()
        if len(self._by_age) > CONNECTIONS:
            # The oldest that is not being served makes way, so idle connections can keep nobody out.
            next(other for other in self._by_age if other._is_idle).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._by_age.pop(self, None)
        for timer in (self._deadline, self._stall):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def drop(self) -> None:
        self._by_age.pop(self, None)
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._is_whole = False
        super().data_received(UPGRADE.sub(b"", data))
        # Most requests come in one piece, and need no timer: uvicorn starts its own once it has answered.
        if not self._is_whole or (self.cycle and self.cycle.response_complete):
            self._await_request()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self.drop()

    def on_message_begin(self) -> None:
        self._head_bytes, self._is_whole = 0, False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > HEAD_BYTES:
            raise ValueError("the head is too large")  # uvicorn answers 400, and closes.
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_whole = True
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._stall = self.loop.call_later(PATIENCE_S, self.drop)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
        super().resume_writing()

    @property
    def _is_idle(self) -> bool:
        return bool(self._deadline or self._stall) or self.cycle is None or self.cycle.response_complete

    def _await_request(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(PATIENCE_S, self.drop)


async def serve(
    app: ASGIApp,
    listener: socket.socket,
    headers: Sequence[tuple[bytes, bytes]],
    tls: ssl.SSLContext | None = None,
    connections: dict[Connection, None] | None = None,
) -> asyncio.Server:
    """Start serving. uvicorn's own Server is left out: it takes over the signals, and wakes ten times a second."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        access_log=False,
        log_config=None,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    state = ServerState()
    state.default_headers = list(headers)
    loop = asyncio.get_running_loop()
    create: Any = loop.create_unix_server if listener.family == socket.AF_UNIX else loop.create_server
    server: asyncio.Server = await create(
        partial(
            Connection, {} if connections is None else connections, config=config, server_state=state, app_state={}
        ),
        sock=listener,
        backlog=CONNECTIONS,
        ssl=tls,
        ssl_handshake_timeout=PATIENCE_S if tls else None,
    )
    return server
