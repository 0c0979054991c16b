"""Accepts connections, and keeps their number within what the process's descriptors allow."""

import asyncio
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain

from hostengine.api.accepted import Accepted
from hostengine.api.connection import PATIENCE_S, HttpConnection
from hostengine.api.peers import Peer, peer_of, uid_and_address
from hostengine.services.callers import share_of_peer

CONNECTIONS = 512
LISTENERS = 3  # The API's port and its socket, and the metrics port. One for DCGM's protocol takes from the free half.
BATCH = 16  # Accepted in one pass of the loop. A dropped connection frees its descriptor only in a later pass.
RETRY_S = 0.1


def most_connections() -> int:
    """To each listener. Half of all descriptors stay free for sysfs, the database and the engine's processes."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(CONNECTIONS, descriptors // 2 // LISTENERS)


class Listener:
    """Does its own accepting, since the loop's servers show a TLS connection only after its handshake."""

    def __init__(self, link: socket.socket, connect: Callable[..., HttpConnection], tls: ssl.SSLContext | None) -> None:
        self._link = link
        self._connect = connect
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._by_share: dict[str, dict[Accepted, None]] = {}  # The one that has asked last comes last.
        self._count = 0
        self._opening: set[asyncio.Task[None]] = set()
        link.setblocking(False)
        link.listen(socket.SOMAXCONN)
        self._listen()

    def set_tls(self, tls: ssl.SSLContext | None) -> None:
        """Close what was let in under the old rules, once it has its answer."""
        self._tls = tls
        for connections in list(self._by_share.values()):
            for connection in list(connections):
                connection.shutdown()

    def close(self) -> None:
        if self._link.fileno() >= 0:
            self._loop.remove_reader(self._link.fileno())
            self._link.close()

    def _listen(self) -> None:
        if self._link.fileno() >= 0:
            self._loop.add_reader(self._link.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(BATCH):
            try:
                link, address = self._link.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors or memory. The client waits in the kernel's queue.
                self._loop.remove_reader(self._link.fileno())
                self._loop.call_later(RETRY_S, self._listen)
                return
            self._admit(link, peer_of(link, address))

    def _admit(self, link: socket.socket, client: Peer) -> None:
        share = share_of_peer(*uid_and_address(client))
        connection = self._connect(link, client, partial(self._renew, share), partial(self._forget, share))
        self._renew(share, connection)
        opening = self._loop.create_task(self._open(link, connection, self._tls))
        self._opening.add(opening)
        opening.add_done_callback(self._opening.discard)
        while self._count > most_connections():
            dropped = self._most_dispensable() or connection
            dropped.drop()
            if connection.is_dropped:
                break

    async def _open(self, link: socket.socket, connection: HttpConnection, tls: ssl.SSLContext | None) -> None:
        patience_s = PATIENCE_S if tls else None
        with suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: connection, link, ssl=tls, ssl_handshake_timeout=patience_s
            )
            return
        connection.drop()
        link.close()

    def _most_dispensable(self) -> Accepted | None:
        """One of the caller that has the most. Its newer half is safe, since those may be just about to ask."""
        most = max(self._by_share.values(), key=len)
        connections = list(most)
        older_half = connections[: (len(connections) + 1) // 2]
        candidates = [each for each in older_half if not each.serves_admin]
        silent = (each for each in candidates if not each.has_sent_data)
        idle = (each for each in candidates if each.is_idle)
        return next(chain(silent, idle, reversed(candidates)), None)

    def _renew(self, share: str, connection: Accepted) -> None:
        """Counts the connection, as its caller's newest."""
        connections = self._by_share.setdefault(share, {})
        if connection in connections:
            del connections[connection]
        else:
            self._count += 1
        connections[connection] = None

    def _forget(self, share: str, connection: Accepted) -> None:
        self._count -= 1
        del self._by_share[share][connection]
        if not self._by_share[share]:
            del self._by_share[share]
