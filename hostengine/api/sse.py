"""Server-sent events."""

import json
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

KEEPALIVE_S = 5
KEEPALIVE = ": alive\n\n"  # Lets a client tell a quiet engine from a dead one.
DOCUMENTED: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}},
}


def data(payload: object) -> str:
    return f"data: {json.dumps(payload)}\n\n"


class EventStream(StreamingResponse):
    """Holds `place` for exactly as long as the client is connected."""

    def __init__(self, messages: AsyncIterator[str], place: AbstractContextManager[None]) -> None:
        super().__init__(messages, media_type="text/event-stream", headers={"Cache-Control": "no-store"})
        self._place = place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._place:
            await super().__call__(scope, receive, send)
