"""Stands before every route. It finds out who calls, and refuses what it can before the body is read.

That is a foreign Host, a body that is too large, and an operation that the table of rights does not give the caller.
"""

import hmac
import ipaddress
import socket
from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dcgmi_py.challenge import CHALLENGE_HEADER, PROOF_HEADER, proof_of
from dcgmi_py.locations import API_PORT, is_loopback, split_address
from hostengine.api.errors import response_to
from hostengine.api.peers import uid_and_address
from hostengine.api.routing import Route, find_route
from hostengine.api.scope import CALLER, CONNECTION, HAS_CERTIFICATE
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.services import Caller, Connection, TokenCheck, WireProtocol
from hostengine.services.rights import is_allowed


def is_change(scope: Scope) -> bool:
    return scope["method"] not in ("GET", "HEAD")


class Guard:
    """Each route has the name of the operation that it calls."""

    def __init__(self, app: ASGIApp, token: str, routes: Iterable[Route]) -> None:
        self._app = app
        self._token = token
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        caller = self._caller(scope, headers.get(b"authorization"))
        scope[CALLER] = caller
        try:
            _require_local_name(scope, caller, headers.get(b"host", b"").decode("latin-1"))
            if challenge := headers.get(CHALLENGE_HEADER.encode()):
                send = self._with_proof(scope, caller, challenge.decode("latin-1"), send)
            _require_small(int(headers.get(b"content-length", 0)))
            self._require_allowed(scope, caller)
            if is_change(scope):
                receive = await _buffered(receive)
        except Exception as error:  # Finding the route may have to load it, which can fail.
            await response_to(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _caller(self, scope: Scope, authorization: bytes | None) -> Caller:
        uid, address = uid_and_address(scope["client"])
        connection = scope.get(CONNECTION) or Connection(persists=True)  # An app can be called with no server.
        return Caller(
            WireProtocol.REST,
            connection,
            self._check(authorization),
            uid,
            address,
            has_certificate=_has_certificate(scope),
        )

    def _check(self, authorization: bytes | None) -> TokenCheck:
        if authorization is None:
            return TokenCheck.ABSENT
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token.encode()):
            return TokenCheck.RIGHT
        return TokenCheck.WRONG

    def _require_allowed(self, scope: Scope, caller: Caller) -> None:
        """The operation checks this too, but only after its request has been parsed."""
        if caller.is_admin:
            return
        route = find_route(self._routes, scope["method"], scope["path"])
        if route and is_allowed(caller, route.name):
            return
        if not route and not is_change(scope):  # The page, the OpenAPI document, or a 404.
            return
        problem = "this needs the header `Authorization: Bearer TOKEN`"
        if caller.token is TokenCheck.WRONG:
            problem = "the token is wrong"
        raise Refusal(Code.UNAUTHORIZED, f"{problem}: use the one in the file `token` in the engine's state folder")

    def _with_proof(self, scope: Scope, caller: Caller, challenge: str, send: Send) -> Send:
        ends = (scope["client"], scope["server"]) if caller.uid is None else None
        header = (PROOF_HEADER.encode(), proof_of(self._token, challenge, ends).encode())

        async def send_with_proof(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], header]}
            await send(message)

        return send_with_proof


def _has_certificate(scope: Scope) -> bool:
    """A browser would also present its certificate for the page of another site, so there it does not count."""
    is_certified = scope.get(HAS_CERTIFICATE, False)
    return is_certified and not any(name in (b"origin", b"sec-fetch-site") for name, _ in scope["headers"])


def _require_local_name(scope: Scope, caller: Caller, host: str) -> None:
    """A web page can point its own name at loopback. It cannot reach a Unix socket, and TLS checks the name."""
    if not host or scope["scheme"] == "https" or caller.uid is not None:
        return
    if is_loopback(scope["server"][0].removeprefix("::ffff:")) and not _is_local_name(host):
        advice = "call it as localhost or by its IP address"
        raise Refusal(Code.NO_PERMISSION, f"the API on loopback does not answer to the Host {quoted(host)}: {advice}")


def _is_local_name(host: str) -> bool:
    try:
        name, _ = split_address(host, API_PORT)
        if name.lower().removesuffix(".") not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(Code.TOO_LARGE, f"the body is over the limit of {limits.BODY_BYTES // 2**20} MiB")


async def _buffered(receive: Receive) -> Receive:
    """Read the whole body now, since a chunked one does not declare its size."""
    body = bytearray()
    has_more = True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            raise Refusal(Code.INVALID, "the request was cut short")
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
        _require_small(len(body))
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
