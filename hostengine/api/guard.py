"""Stands before every route: refuses a change without the token, and a body that is too large."""

import hmac
import re

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dcgmi_py.types import Error
from hostengine.core import limits
from hostengine.core.errors import Code, Refusal

TOKEN_REFUSAL = "hostengine.token_refusal"  # In each request's scope. None if it has the token.

PEER = "uid"  # In place of the client's host, on the Unix socket. The uid is in place of its port.

# What a local user may ask without the token. Each of these routes checks whose thing it is.
_OWN = re.compile(
    r"POST /v1/(groups|jobs|groups/\d+/entities|jobs/.+/stop)"
    r"|DELETE /v1/(groups/\d+(/entities|/process-watch)?|jobs/.+)"
    r"|PUT /v1/groups/\d+/process-watch"
)
_STATUS = {Code.INVALID: 422, Code.UNAUTHORIZED: 401, Code.NO_PERMISSION: 403, Code.TOO_LARGE: 413, Code.STORAGE: 507}


def peer_of(scope: Scope) -> int | None:
    client = scope.get("client")
    return client[1] if client and client[0] == PEER else None


def refusal_response(refusal: Refusal) -> JSONResponse:
    status = 404 if refusal.code.startswith("unknown_") else _STATUS.get(refusal.code, 409)
    headers = {401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return JSONResponse(Error(code=refusal.code, message=str(refusal)), status, headers)


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            _require_small(int(headers.get(b"content-length", 0)))
            scope[TOKEN_REFUSAL] = self._refusal_of(headers.get(b"authorization", b""))
            if scope["method"] not in ("GET", "HEAD"):
                is_user = peer_of(scope) is not None and b"authorization" not in headers
                if scope[TOKEN_REFUSAL] and not (is_user and _OWN.fullmatch(f"{scope['method']} {scope['path']}")):
                    raise Refusal(Code.UNAUTHORIZED, scope[TOKEN_REFUSAL])
                receive = await _buffered(receive)
                # `curl -d` calls JSON a form. The token, not this header, is what keeps web pages out.
                scope["headers"] = list((headers | {b"content-type": b"application/json"}).items())
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal_of(self, authorization: bytes) -> str | None:
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token):
            return None
        problem = "the token is wrong" if token else "this needs the header `Authorization: Bearer TOKEN`"
        return f"{problem}: use the one in the file `token` in the engine's state folder"


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(Code.TOO_LARGE, f"the body is over the limit of {limits.BODY_BYTES // 2**20} MiB")


async def _buffered(receive: Receive) -> Receive:
    """Read the whole body now, since a chunked one does not declare its size."""
    body, has_more = bytearray(), True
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
