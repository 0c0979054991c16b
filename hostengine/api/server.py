"""Serves an ASGI app on a socket.

uvicorn would wait for a request and for a reader without end, queue any number of requests, and take 3 MiB.
"""

import socket
import ssl
from collections.abc import Sequence
from functools import partial

from starlette.types import ASGIApp

from hostengine.api.accepted import LoadDcgm
from hostengine.api.connection import HttpConnection, Served
from hostengine.api.exchange import Header, Shortcut
from hostengine.api.listener import Listener


def serve(
    app: ASGIApp,
    link: socket.socket,
    headers: Sequence[Header],
    tls: ssl.SSLContext | None = None,
    dcgm: LoadDcgm | None = None,
    shortcut: Shortcut | None = None,
) -> Listener:
    if tls:
        dcgm = None  # libdcgm has no TLS, and nothing on this port may be in the clear.
    return Listener(link, partial(HttpConnection, Served(app, headers, dcgm, shortcut)), tls)
