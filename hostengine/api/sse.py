"""Server-sent events."""

import json
from collections.abc import AsyncIterator

from dcgmi_py.types import Error
from hostengine.api.responses import PiecewiseResponse
from hostengine.core.errors import Refusal

MEDIA_TYPE = "text/event-stream"
KEEPALIVE = ": alive\n\n"  # Lets a client tell a quiet engine from a dead one.


def error(refusal: Refusal) -> str:
    """The last event of a stream that cannot go on."""
    return f"event: error\n{data(Error(code=refusal.code, message=str(refusal)))}"


def data(payload: object) -> str:
    return f"data: {json.dumps(payload)}\n\n"


def stream(messages: AsyncIterator[str]) -> PiecewiseResponse:
    return PiecewiseResponse(messages, MEDIA_TYPE, {"Cache-Control": "no-store"})
