"""HTTP to one engine, with a deadline on every wait. Proxies are never used."""

from __future__ import annotations

import json
import os
import socket
import ssl
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlencode

from dcgmi_py import locations, tokens
from dcgmi_py.errors import ClientError, NotRunning, Refused, Unreachable

TYPE_CHECKING = False  # Spares each command the import of `typing`.
if TYPE_CHECKING:
    from typing import Any

    from dcgmi_py.remote import Remote

CONNECT_S = 5
LONGEST_S = 2_000_000  # A socket counts its timeout in milliseconds, in 31 bits.
USER_CHANGE_EXTRA_S = 20  # It may wait for its turn, and then for a GPU that does not answer.
STREAM_SILENCE_S = 15  # The engine says something every 5 s.


class TokenUse(Enum):
    """When a request carries the token."""

    NEVER = auto()
    # It only gives a stream the capacity reserved for the token's holder, which is not worth the risk of a leak.
    IF_PROVEN = auto()
    IF_ANY = auto()
    REQUIRED = auto()


class Transport:
    def __init__(
        self,
        address: str,
        token: str | None,
        ca_file: str | None,
        timeout_s: float,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        scheme, _, rest = address.rpartition("://")
        self._remote: Remote | None = None
        if scheme in locations.REMOTE_SCHEMES:
            from dcgmi_py import remote

            self._remote = remote.Remote(address)
            rest = ""
        elif scheme not in ("", "tcp", "http", "https", "unix"):
            forms = "HOST[:PORT], https://HOST[:PORT], unix://PATH, ssh://HOST or kubectl://NAMESPACE/POD"
            raise ClientError(f"{scheme}:// is not supported: give {forms}")
        self._socket_path: str | None = None
        if scheme == "unix":
            if not rest:
                raise ClientError("unix:// needs the socket's path")
            self._socket_path = rest
            rest = ""
        try:
            host, self._port = locations.split_address(rest.removesuffix("/"), locations.API_PORT)
        except ValueError as error:
            raise ClientError(str(error)) from None
        self._uses_tls = scheme == "https"
        # "localhost" would try ::1 first, where any user could be listening for the token.
        if not host or (host.lower() == "localhost" and not self._uses_tls):
            host = "127.0.0.1"
        self._host = host
        self._token = token
        self._ca_file = ca_file
        self._cert_file = cert_file
        self._key_file = key_file
        self._timeout_s = timeout_s
        self.simulated: bool | None = None  # Known from the first answer on.

    def at(self, address: str, timeout_s: float) -> Transport:
        other = Transport(address, self._token, self._ca_file, timeout_s, self._cert_file, self._key_file)
        if other._uses_tls:
            _tls_context(self._ca_file, self._cert_file, self._key_file)  # A bad file is refused now, and once.
        elif self._token is not None and not locations.is_loopback(other._host):
            raise ClientError(f"the token would travel to {address} in the clear: use TLS or ssh, or give no token")
        return other

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def set_timeout(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    def request(self, method: str, path: str, body: object = None, extra_s: float = 0, **query: object) -> Any:
        token_use = TokenUse.NEVER if method == "GET" else self._token_for_changes
        with self._exchange(method, path, body, query, self._timeout_s + extra_s, token_use) as response:
            return json.loads(response.read() or "null")

    def change_as_user(self, method: str, path: str, body: object = None) -> Any:
        """A change that is to belong to the caller. Only the Unix socket tells the engine who that is."""
        route = self if self._socket_path or self._remote else self._own_socket()
        if isinstance(route, Transport):
            return route.request(method, path, body, USER_CHANGE_EXTRA_S)
        try:
            return self.request(method, path, body, USER_CHANGE_EXTRA_S)
        except Refused as refusal:
            if refusal.status != 401:
                raise
            cure = f"start the engine with --socket {locations.SOCKET}, and share that folder with any container"
            raise Refused(401, refusal.code, f"{route}: {cure}. Over TCP, {refusal}") from None

    def _own_socket(self) -> Transport | str:
        """The way to this very engine by its Unix socket, or why there is none."""
        node = self.request("GET", "/v1/node")
        path = node.get("socket")
        if not path:
            return f"the engine at {self._address} has no Unix socket"
        local = Transport(f"unix://{path}", self._token, None, self._timeout_s)
        try:
            other = local.request("GET", "/v1/node")
        except Unreachable as error:
            return f"the engine's socket {path} is out of reach here ({error.__cause__})"
        # The port may be another machine's, or forwarded to one, with an engine of this machine at the same path.
        if any(other.get(key) != node[key] for key in ("hostname", "engine_started")):
            return f"the engine at {self._address} is not the one at {path} here"
        return local

    def require_token_if_remote(self) -> None:
        if self._token is None and not self._has_certificate and not locations.is_loopback(self._host):
            raise tokens.unauthorized(f"this needs the token of {self._address}")

    def read_secrets(self, path: str, is_required: bool = False, **query: object) -> Any:
        """A read whose answer has more in it with the token."""
        token_use = self._token_for_changes if is_required else TokenUse.IF_ANY
        with self._exchange("GET", path, None, query, self._timeout_s, token_use) as response:
            return json.loads(response.read())

    def read_names(self, path: str) -> Any:
        """A read that names tenants with the token. Monitoring repeats it, so the engine must first prove itself."""
        with self._exchange("GET", path, None, {}, self._timeout_s, TokenUse.IF_PROVEN) as response:
            return json.loads(response.read())

    def read_pages(self, path: str, **query: object) -> list[Any]:
        """A whole list, with its secrets if there is a token."""
        items = []
        while path:
            with self._exchange("GET", path, None, query, self._timeout_s, TokenUse.IF_ANY) as response:
                items += json.loads(response.read())
                path = response.getheader("Link", "").partition(">")[0].removeprefix("<")
            query = {}
        return items

    def stream(
        self, path: str, has_secrets: bool = False, on_open: Callable[[], None] | None = None, **query: object
    ) -> Generator[Any]:
        """The data of each server-sent event. Closing the generator closes the connection."""
        token_use = TokenUse.IF_ANY if has_secrets else TokenUse.IF_PROVEN
        with self._exchange("GET", path, None, query, max(self._timeout_s, STREAM_SILENCE_S), token_use) as response:
            if on_open:
                on_open()
            for line in response:
                if line.startswith(b"event: error"):
                    error = json.loads(response.readline().removeprefix(b"data:"))
                    raise Refused(409 if error["code"] == "limit" else 404, **error)
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))
        raise Unreachable(f"the engine at {self._address} ended the stream: it is stopping")

    @property
    def _token_for_changes(self) -> TokenUse:
        """On a Unix socket the engine knows who calls, and lets a user make some changes without the token."""
        return TokenUse.IF_ANY if self._socket_path or self._remote else TokenUse.REQUIRED

    @property
    def _has_certificate(self) -> bool:
        return self._uses_tls and self._cert_file is not None

    @property
    def _address(self) -> str:
        if self._remote:
            return self._remote.address
        return self._socket_path or locations.join_address(self._host, self._port)

    @contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        body: object,
        query: dict[str, object],
        timeout_s: float,
        token_use: TokenUse,
    ) -> Iterator[HTTPResponse]:
        if token_use is TokenUse.REQUIRED:
            self.require_token_if_remote()
        if parameters := {name: value for name, value in query.items() if value is not None}:
            path += "?" + urlencode(parameters, doseq=True, errors="replace")
        content = None if body is None else json.dumps(body, default=list)
        connection = self._connection(min(CONNECT_S, timeout_s))
        tunnel = self._remote.connect(min(self._timeout_s, LONGEST_S)) if self._remote else None
        is_reusable = False
        try:
            if tunnel:
                connection.sock = tunnel.link.dup()
            else:
                self._connect(connection)
            connection.sock.settimeout(min(self._timeout_s, LONGEST_S))
            token, token_file = self._credential(connection, token_use) or (None, None)
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.sock.settimeout(min(timeout_s, LONGEST_S))
            connection.request(method, path, content, headers | {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                self.simulated = response.getheader(locations.SIMULATED_HEADER) == "true"
                if response.status == 401:
                    if not token:
                        raise tokens.unauthorized(
                            "only your own groups, jobs and reservations can be changed without the token"
                        )
                    raise tokens.unauthorized(f"{token_file or 'the given token'} is not this engine's token")
                if response.status >= 300:
                    error = json.load(response)
                    raise Refused(response.status, error["code"], error["message"])
                yield response
                is_reusable = response.isclosed() and not response.will_close
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            kind = NotRunning if isinstance(error, ConnectionRefusedError | FileNotFoundError) else Unreachable
            raise kind(self._explain(error)) from error
        finally:
            connection.close()
            if self._remote and tunnel and is_reusable:
                self._remote.keep(tunnel)
            elif tunnel:
                tunnel.close()

    def _connection(self, timeout_s: float) -> HTTPConnection:
        if not self._uses_tls:
            return HTTPConnection(self._host, self._port, timeout=timeout_s)
        context = _tls_context(self._ca_file, self._cert_file, self._key_file)
        return HTTPSConnection(self._host, self._port, timeout=timeout_s, context=context)

    def _connect(self, connection: HTTPConnection) -> None:
        if self._socket_path:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(connection.timeout)
            connection.sock.connect(self._socket_path)
        elif self._uses_tls or not self._host.isascii():
            connection.connect()
        else:  # As bytes, the name needs no IDNA codec, which takes longer to load than a request.
            name: Any = self._host.encode()
            connection.sock = socket.create_connection((name, self._port), connection.timeout)
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ConnectionRefusedError | FileNotFoundError):
            return (
                f"no engine is running at {self._address}: start one with `hostengine` "
                "(`hostengine --simulate` needs no GPU), or name another with --host"
            )
        if isinstance(error, TimeoutError):
            return f"the engine at {self._address} did not answer in time"
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"the certificate of {self._address} is not trusted ({error.verify_message}): see --ca-file"
        if self._has_certificate and isinstance(error, ssl.SSLError | ConnectionError):
            return f"TLS with {self._address} failed ({error}): its --tls-admin-ca must have signed --cert-file"
        if isinstance(error, ssl.SSLError):
            return f"TLS with {self._address} failed ({error.reason}): leave out https:// if the engine has no TLS"
        if isinstance(error, OSError) and not isinstance(error, ConnectionError):
            return f"cannot reach an engine at {self._address}: {error}"
        if self.simulated is not None and isinstance(error, ConnectionError | HTTPException):
            return f"the connection to the engine at {self._address} broke"
        return (
            f"what listens at {self._address} does not answer as a hostengine does: "
            "it may be DCGM, the metrics port, or an engine that needs https://"
        )

    def _credential(self, connection: HTTPConnection, token_use: TokenUse) -> tokens.Credential | None:
        if token_use is TokenUse.NEVER:
            return None
        try:
            if self._token is not None:
                given = tokens.given(self._token)
                return tokens.proven(connection, [given]) if token_use is TokenUse.IF_PROVEN else given
            if self._remote or not locations.is_loopback(self._host):  # The token of this machine never leaves it.
                return None
            if self._has_certificate:
                return None
            found = tokens.found()
            if credential := tokens.proven(connection, found):
                return credential
            paths = " or ".join(str(path) for _, path in found)
            raise tokens.unauthorized(
                f"this needs the token, and what listens at {self._address} did not write {paths}"
            )
        except Refused:
            if token_use is TokenUse.REQUIRED:
                raise
            return None


def _tls_context(ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    """Loading takes longer than a request, so it is done again only for a file that was renewed."""
    changed = tuple(
        os.stat(path).st_mtime_ns for path in (ca_file, cert_file, key_file) if path and os.path.isfile(path)
    )
    return _load_tls(ca_file, cert_file, key_file, changed)


@lru_cache(maxsize=8)
def _load_tls(ca_file: str | None, cert_file: str | None, key_file: str | None, changed: object) -> ssl.SSLContext:
    from dcgmi_py import pem  # Spares a command without TLS the import of ctypes.

    def read(what: str, path: str) -> str:
        return pem.read(path, lambda cause: ClientError(f"cannot load the {what}: {cause}"))

    try:
        with pem.as_file(read("CA file", ca_file)) if ca_file else nullcontext() as path:
            context = ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise ClientError(f"cannot load the CA file {ca_file}: it is not a PEM certificate") from None
    try:
        if cert_file:
            key = read("key", key_file) if key_file else ""
            pem.load_certificate(context, read("certificate", cert_file), key, password=None)
    except OSError as error:
        raise ClientError(f"cannot load the certificate {cert_file} and its key: {error}") from None
    return context
