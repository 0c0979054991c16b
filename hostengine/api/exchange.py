"""One HTTP request and its answer, as an ASGI app sees them."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Scope

from hostengine.api.parser import Head

log = logging.getLogger(__name__)

Header = tuple[bytes, bytes]
Answer = tuple[int, Sequence[Header], bytes]  # The status, the headers with a content-length among them, and the body.
# Gives the answer that the app would, if that needs no wait. A task and its messages would double a scrape's cost.
Shortcut = Callable[[Scope], Answer | None]

UNREAD_BYTES = 64 * 1024  # Of a body. Past that, the client has to wait for the app.

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Link(NamedTuple):
    """What the exchanges of a connection share."""

    transport: asyncio.Transport
    is_writable: asyncio.Event
    headers: Sequence[Header]  # Of every answer.

    def head(self, status: int, headers: Iterable[Header], keeps_alive: bool) -> bytes:
        lines = [_STATUS_LINES[status]]
        for name, value in (*self.headers, *headers):
            if _CONTROL.search(value):
                raise ValueError(f"the header {name!r} has a control character")
            lines.append(b"%s: %s\r\n" % (name.lower(), value))
        lines.append(b"\r\n" if keeps_alive else b"connection: close\r\n\r\n")
        return b"".join(lines)

    def send_last(self, status: int, text: bytes) -> None:
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(text))]
        self.transport.write(self.head(status, headers, keeps_alive=False) + text)
        self.transport.close()


class Exchange:
    def __init__(self, head: Head, link: Link) -> None:
        self.scope = head.scope
        self.keeps_alive = head.keeps_alive
        self.is_whole = False  # All of the request has come.
        self.is_over = False  # It has its answer, or the client has left.
        self._unread = bytearray()
        self._head_bytes = head.size
        self._link = link
        self._awaits_continue = head.awaits_continue
        self._has_answer_begun = False
        self._is_chunked = False
        self._changed = asyncio.Event()

    @property
    def size(self) -> int:
        """Of what it holds of the request."""
        return self._head_bytes + len(self._unread)

    def add_to_body(self, data: bytes) -> None:
        if self.is_over:
            return
        self._unread += data
        if len(self._unread) > UNREAD_BYTES:
            self._link.transport.pause_reading()
        self._changed.set()

    def end_body(self) -> None:
        self.is_whole = True
        self._changed.set()

    def end(self) -> None:
        self.is_over = True
        self._changed.set()
        self._take_unread()

    def try_shortcut(self, shortcut: Shortcut) -> bool:
        """Returns False if it is left to the app."""
        try:
            answer = shortcut(self.scope)
            if not answer:
                return False
            status, headers, body = answer
            head = self._link.head(status, headers, self.keeps_alive)
            self._link.transport.writelines([head] if self.scope["method"] == "HEAD" else [head, body])
        except Exception:
            self._fail()
        self.end()
        return True

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self.scope, self._receive, self._send)
            if not (self.is_over or self._link.transport.is_closing()):
                raise RuntimeError("the app has left its answer unfinished")
        except Exception:
            self._fail()
        self.end()

    def _fail(self) -> None:
        log.exception("a request has failed")
        if self._has_answer_begun or self.is_over:
            self._link.transport.close()
        else:
            self._link.send_last(500, b"Internal Server Error")

    async def _receive(self) -> Message:
        if self._awaits_continue and not (self._has_answer_begun or self.is_over):
            self._awaits_continue = False
            self._link.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self.is_over:
            await self._changed.wait()
            self._changed.clear()
        if self.is_over:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": self._take_unread(), "more_body": not self.is_whole}

    def _take_unread(self) -> bytes:
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > UNREAD_BYTES and not self._link.transport.is_closing():
            self._link.transport.resume_reading()
        return data

    async def _send(self, message: Message) -> None:
        await self._link.is_writable.wait()
        if self.is_over:
            return
        if message["type"] == "http.response.start":
            self._send_head(message["status"], message["headers"])
        else:
            self._send_body(message.get("body", b""), message.get("more_body", False))

    def _send_head(self, status: int, headers: Sequence[Header]) -> None:
        has_body = self.scope["method"] != "HEAD" and status != HTTPStatus.NO_CONTENT
        has_length = any(name == b"content-length" for name, _ in headers)
        knows_chunks = self.scope["http_version"] == "1.1"  # Otherwise the end of the connection ends the body.
        self._is_chunked = has_body and knows_chunks and not has_length
        if self._is_chunked:
            headers = [*headers, (b"transfer-encoding", b"chunked")]
        self._link.transport.write(self._link.head(status, headers, self.keeps_alive))
        self._has_answer_begun = True

    def _send_body(self, data: bytes, has_more: bool) -> None:
        if self._is_chunked:
            chunk = b"%x\r\n%s\r\n" % (len(data), data) if data else b""  # An empty one would end the body.
            data = chunk if has_more else chunk + b"0\r\n\r\n"
        if self.scope["method"] != "HEAD":
            self._link.transport.write(data)
        if not has_more:
            self.end()
