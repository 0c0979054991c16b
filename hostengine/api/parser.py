"""Reads HTTP requests from a connection's bytes, with httptools."""

from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

import httptools

HEAD_BYTES = 64 * 1024


class Head(NamedTuple):
    scope: dict[str, Any]  # The request's own part of ASGI's.
    size: int
    keeps_alive: bool
    awaits_continue: bool


class Reader(Protocol):
    """Any of these may raise, which stops the parser."""

    def on_request(self, head: Head) -> None: ...

    def on_body(self, data: bytes) -> None: ...

    def on_request_end(self) -> None: ...


class RequestParser:
    """Decisions follow httptools' callbacks, so a request means the same wherever TCP splits it."""

    def __init__(self, reader: Reader) -> None:
        self.is_in_request = False
        self.is_malformed = False
        self.is_too_large = False
        self._reader = reader
        self._parser = self._new_parser()
        self._is_in_head = False
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._awaits_continue = False
        self._has_progressed = False  # The latest data has ended a head or a request, or has added to a body.
        self._bytes_without_progress = 0  # httptools holds back an unfinished header, however long it gets.

    def feed(self, data: bytes) -> None:
        self._has_progressed = False
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.is_malformed = True
        self._bytes_without_progress = 0 if self._has_progressed else self._bytes_without_progress + len(data)
        if self._bytes_without_progress > HEAD_BYTES:
            self.is_too_large = True

    def on_message_begin(self) -> None:
        self.is_in_request = True
        self._is_in_head = True
        self._url = b""
        self._headers = []
        self._head_bytes = 0
        self._awaits_continue = False

    def on_url(self, part: bytes) -> None:
        self._url += part
        self._head_bytes += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_head:  # A body's trailers would join headers that the app may have read already.
            return
        name = name.lower()
        value = value.rstrip(b" \t")
        if name == b"expect" and value.lower() == b"100-continue":
            self._awaits_continue = True
        self._headers.append((name, value))
        self._head_bytes += len(name) + len(b": ") + len(value) + len(b"\r\n")

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._has_progressed = True
        if self._head_bytes > HEAD_BYTES:
            self.is_too_large = True
            raise ValueError("the head is too large")
        method = self._parser.get_method().decode("ascii")
        if method == "CONNECT":
            raise ValueError("this is not a proxy")
        if self._parser.should_upgrade():
            return
        url = httptools.parse_url(self._url)
        version = self._parser.get_http_version()
        scope = {
            "type": "http",
            "http_version": version,
            "method": method,
            "path": unquote(url.path.decode("ascii")),
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keeps_alive = version == "1.1" and self._parser.should_keep_alive()
        awaits_continue = version == "1.1" and self._awaits_continue
        self._reader.on_request(Head(scope, self._head_bytes, keeps_alive, awaits_continue))

    def on_body(self, data: bytes) -> None:
        self._has_progressed = True
        self._reader.on_body(data)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self.is_in_request = False
            self._has_progressed = True
            self._reader.on_request_end()

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # What follows a last request is ignored.
        return parser

    def _parse(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer an upgrade. It is declined, and the request is served as it is.

        httptools stops at the end of such a head and skips the body, so a new parser gets the head without the offer.
        """
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                (head_end,) = upgrade.args
                data = self._head_without_upgrade() + data[head_end:]
                self._parser = self._new_parser()

    def _head_without_upgrade(self) -> bytes:
        version = self._parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self._parser.get_method(), self._url, version)]
        lines += [b"%s: %s" % (name, value) for name, value in self._headers if name != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
