"""A plain ASGI app, because a scrape should cost little more than sending its bytes."""

import time
import zlib
from functools import lru_cache

from starlette.types import Receive, Scope, Send

from hostengine.core.node import Node
from hostengine.export.access import Logins, TokenBucket
from hostengine.export.page import Page
from hostengine.export.web_config import WebConfig

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
HTML = b"text/html; charset=utf-8"
GZIP_LEVEL = 1  # It runs on the loop. Level 6 takes three times as long, and saves only another 8%.
GZIP_FORMAT = 16 + zlib.MAX_WBITS
INDEX = b"hostengine serves /metrics, /health, /ready and /runbook on this port\n"
REFUSALS = {401: b"this port needs a user and a password\n", 429: b"too many logins are waiting to be checked\n"}

Answer = tuple[int, list[tuple[bytes, bytes]], bytes]  # The status, the headers and the body.


class Exporter:
    def __init__(self, node: Node, page: Page, web: WebConfig) -> None:
        self._node = node
        self._page = page
        self.set_web_config(web)

    def set_web_config(self, web: WebConfig) -> None:
        self._logins = Logins(web.users) if web.users else None
        self._bucket = TokenBucket(web.rate_limit, time.monotonic()) if web.rate_limit else None
        self._headers = web.headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers, body = self.answer_at_once(scope) or await self._answer_after_login(scope)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def answer_at_once(self, scope: Scope) -> Answer | None:
        """None if a password has to be checked first."""
        if self._logins and not self._logins.knows(_authorization(scope)):
            return None
        return self._over_limit(scope) or self._serve(scope)

    async def _answer_after_login(self, scope: Scope) -> Answer:
        assert self._logins
        if refusal := self._over_limit(scope):  # It comes first, so that it also slows the guessing of passwords.
            return refusal
        status = await self._logins.status(_authorization(scope), scope["client"][0])
        return self._serve(scope) if status == 200 else self._complete(scope, status, REFUSALS[status])

    def _serve(self, scope: Scope) -> Answer:
        return self._complete(scope, *self._answer(scope["method"], scope["path"]))

    def _over_limit(self, scope: Scope) -> Answer | None:
        if self._bucket and not self._bucket.take(time.monotonic()):
            return self._complete(scope, 429, b"too many requests for the rate_limit of this port\n")
        return None

    def _complete(self, scope: Scope, status: int, body: bytes) -> Answer:
        served = scope["path"] if status == 200 else None
        headers = [(b"content-type", HTML if served == "/runbook" else CONTENT_TYPE), *self._headers]
        if served == "/metrics":
            headers.append((b"vary", b"Accept-Encoding"))
            if _takes_gzip(scope):
                headers.append((b"content-encoding", b"gzip"))
                body = _compressed(body)
        if status == 401:
            headers.append((b"www-authenticate", b"Basic"))
        headers.append((b"content-length", b"%d" % len(body)))
        return status, headers, body

    def _answer(self, method: str, path: str) -> tuple[int, bytes]:
        if method not in ("GET", "HEAD"):
            return 405, b"this port is read-only\n"
        match path:
            case "/metrics":
                return 200, self._page.text()
            case "/runbook":
                from hostengine.export import runbook

                return 200, runbook.page()
            case "/health":
                return 200, b"OK\n"
            case "/ready" if self._node.is_ready(time.monotonic()):
                return 200, b"OK\n"
            case "/ready":
                state, reason, *_ = self._node.supervisor.status
                return 503, f"no fresh samples: the driver is {state} ({reason or 'no GPU answers'})\n".encode()
            case "/":
                return 200, INDEX
        return 404, INDEX


def _authorization(scope: Scope) -> bytes:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    return headers.get(b"authorization", b"")


def _takes_gzip(scope: Scope) -> bool:
    for name, value in scope["headers"]:
        if name == b"accept-encoding" and any(map(_is_gzip, value.lower().split(b","))):
            return True
    return False


def _is_gzip(choice: bytes) -> bool:
    """A weight of 0 refuses it, as in `gzip;q=0`."""
    name, _, weight = b"".join(choice.split()).partition(b";q=")
    try:
        return name == b"gzip" and 0 < float(weight or 1) <= 1
    except ValueError:
        return False


@lru_cache(maxsize=1)  # Scrapes get the same page until something changes, and so share the work.
def _compressed(page: bytes) -> bytes:
    return zlib.compress(page, GZIP_LEVEL, GZIP_FORMAT)
