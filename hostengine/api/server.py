"""Serves an ASGI app on a socket."""

import socket
import ssl
from collections.abc import Sequence
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from hostengine.api.connection import HttpConnection, OpenDcgm
from hostengine.api.listener import Listener

KEEP_ALIVE_S = 75  # Over the usual scrape intervals.


def serve(
    app: ASGIApp,
    link: socket.socket,
    headers: Sequence[tuple[bytes, bytes]],
    tls: ssl.SSLContext | None = None,
    dcgm: OpenDcgm | None = None,
) -> Listener:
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
    return Listener(
        link, partial(HttpConnection, dcgm=None if tls else dcgm, config=config, server_state=state, app_state={}), tls
    )
