"""The API's Unix socket."""

import errno
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dcgmi_py.locations import SOCKET, is_private
from hostengine.api.listener import Listener
from hostengine.daemon import StartError

log = logging.getLogger(__name__)

Serve = Callable[[socket.socket], Listener]


class LocalSocket:
    """`serve` and `close` do nothing unless a call to listen has succeeded."""

    def __init__(self) -> None:
        self._bound: tuple[Path, socket.socket] | None = None
        self._server: Listener | None = None

    @property
    def path(self) -> str | None:
        return str(self._bound[0]) if self._bound else None

    def listen(self, path: Path) -> None:
        """Open to every local user who can reach the path, as the port is."""
        mask = os.umask(0o111)  # A chmod afterwards would follow a link that was put in its place.
        try:
            self._bound = (path, _bind(path))
        except OSError as error:
            raise StartError(f"cannot listen on --socket {path}: {_cause(error)}") from None
        finally:
            os.umask(mask)

    def listen_if_possible(self, path: Path) -> None:
        try:
            if str(path) != SOCKET:
                path.parent.mkdir(mode=0o700, exist_ok=True)
                if not is_private(str(path.parent)):
                    raise StartError(f"{path.parent} is not a folder of this user's alone")
            self.listen(path)
        except (StartError, OSError) as error:
            log.warning("the API is served on its port alone: %s", error)

    def serve(self, serve: Serve) -> None:
        if self._bound:
            path, link = self._bound
            self._server = serve(link)
            log.info("the API is also on unix://%s", path)

    def close(self) -> None:
        if self._bound and self._server:
            self._server.close()
            path, _ = self._bound
            with suppress(OSError):
                _remove_if_dead(path)


def _bind(path: Path) -> socket.socket:
    with suppress(FileExistsError):
        path.parent.mkdir(mode=0o755)
        path.parent.chmod(0o755)
    _remove_if_dead(path)
    with socket.socket(socket.AF_UNIX) as link:
        link.bind(str(path))
        link.listen()
        return link.dup()


def _remove_if_dead(path: Path) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


def _cause(error: OSError) -> str:
    return "another engine or another file is there" if error.errno == errno.EADDRINUSE else str(error)
