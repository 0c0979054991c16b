"""Loads DCGM's protocol for its first client, and serves the port that is that protocol's own."""

import asyncio
import importlib
from collections import Counter
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network

from starlette.types import ASGIApp, Receive, Scope, Send

from dcgmi_py.locations import is_loopback
from hostengine.api.accepted import ConnectDcgm
from hostengine.api.responses import Response
from hostengine.services import Services

NO_REST = Response(b"This port serves DCGM's protocol, and not the REST API.\n", "text/plain", 404)


class DcgmLoader:
    def __init__(
        self, services: Services, trusted: Sequence[IPv4Network | IPv6Network], counts: Counter[tuple[str, str]]
    ) -> None:
        self._services = services
        self._trusted = trusted
        self._counts = counts
        self._loading = asyncio.Lock()
        self._connect: ConnectDcgm | None = None

    async def load(self) -> ConnectDcgm:
        async with self._loading:
            if not self._connect:
                await asyncio.to_thread(importlib.import_module, "hostengine.dcgm.server")  # Sampling goes on.
                from hostengine.dcgm.server import DcgmServer

                self._connect = DcgmServer(self._services, self._trusted, self._counts).connect
            return self._connect


def for_loopback_only(api: ASGIApp) -> ASGIApp:
    """For a port that is open to the network for DCGM's protocol, and is also the API's."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_local = is_loopback(scope["client"][0].removeprefix("::ffff:"))
        await (api if is_local else NO_REST)(scope, receive, send)

    return app
