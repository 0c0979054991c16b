"""Serves an ASGI app on a socket."""

import socket
import ssl
from collections.abc import Sequence
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from hostengine.api.accepted import LoadDcgm
from hostengine.api.connection import HttpConnection
from hostengine.api.listener import Listener

KEEP_ALIVE_S = 75  # Over the usual scrape intervals.


def serve(
    app: ASGIApp,
    link: socket.socket,
    headers: Sequence[tuple[bytes, bytes]],
    tls: ssl.SSLContext | None = None,
    dcgm: LoadDcgm | None = None,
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
    if tls:
        dcgm = None  # libdcgm has no TLS, and nothing on this port may be in the clear.
    return Listener(link, partial(HttpConnection, dcgm=dcgm, config=config, server_state=state, app_state={}), tls)
