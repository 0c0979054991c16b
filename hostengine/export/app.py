"""A plain ASGI app, because a scrape should cost little more than sending its bytes."""

import time

from starlette.types import Receive, Scope, Send

from hostengine.engine import Engine
from hostengine.export import counters, managed, own
from hostengine.modules import Modules

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


class Exporter:
    def __init__(self, engine: Engine, modules: Modules, interval_s: float) -> None:
        self._engine, self._modules = engine, modules
        self._page = b""
        self._rendered_from: object = None
        self._fresh_until = 0.0
        engine.node.live.append(counters.watch(interval_s))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, body = self._answer(scope["method"], scope["path"])
        headers = [(b"content-type", CONTENT_TYPE), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _answer(self, method: str, path: str) -> tuple[int, bytes]:
        if method not in ("GET", "HEAD"):
            return 405, b"this port is read-only\n"
        match path:
            case "/metrics":
                return 200, self._metrics()
            case "/health":
                return 200, b"OK\n"
            case "/ready" if self._engine.node.is_ready(time.monotonic()):
                return 200, b"OK\n"
            case "/ready":
                state, reason, _ = self._engine.node.supervisor.status
                return 503, f"no fresh samples: the driver is {state} ({reason or 'no GPU answers'})\n".encode()
        return 200 if path == "/" else 404, b"hostengine serves /metrics, /health and /ready on this port\n"

    def _metrics(self) -> bytes:
        engine, now = self._engine, time.monotonic()
        facts = (
            engine.node.revision,
            engine.streams,
            engine.keeper.error,
            engine.keeper.database.set_aside,
            engine.kernel_log.error,
        )
        if facts != self._rendered_from or now >= self._fresh_until:
            families = (
                *counters.render(engine.node, engine.about.hostname, now),
                *own.render(engine),
                *managed.render(engine.node, self._modules, now),
            )
            self._page = "".join(families).encode(errors="replace")
            self._rendered_from, self._fresh_until = facts, engine.node.cache.next_expiry(now)
        return self._page
