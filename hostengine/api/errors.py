"""Gives every error the same shape, and each refusal its status."""

import json
import logging

from dcgmi_py.types import Error
from hostengine.api.responses import Response
from hostengine.core.errors import Code, Refusal, quoted

log = logging.getLogger(__name__)

# The codes that no refusal has.
UNKNOWN_ROUTE = "unknown_route"
INTERNAL = "internal"
CODES = sorted([*Code, UNKNOWN_ROUTE, INTERNAL])

_STATUS = {Code.INVALID: 422, Code.UNAUTHORIZED: 401, Code.NO_PERMISSION: 403, Code.TOO_LARGE: 413, Code.STORAGE: 507}


class NoRoute(Exception):
    def __init__(self, status: int = 404) -> None:
        self.status = status


def response_to(error: Exception) -> Response:
    """Any error but a refusal is the engine's own failure, and is logged."""
    if not isinstance(error, Refusal):
        log.error("a request has failed", exc_info=error)
        return failure_response()
    status = 404 if error.code.startswith("unknown_") else _STATUS.get(error.code, 409)
    return _response(status, error.code, str(error))


def no_route_response(status: int, method: str, path: str) -> Response:
    return _response(status, UNKNOWN_ROUTE, f"there is no route {method} {quoted(path)}: see /openapi.json")


def failure_response() -> Response:
    return _response(500, INTERNAL, "the engine failed: see its log")


def _response(status: int, code: str, message: str) -> Response:
    body = json.dumps(Error(code=code, message=message), ensure_ascii=False, separators=(",", ":")).encode()
    return Response(body, status=status, headers={"WWW-Authenticate": "Bearer"} if status == 401 else None)
