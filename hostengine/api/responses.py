"""Answers, as ASGI apps. Starlette's own would load 1 MiB for files, cookies and forms."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from starlette.types import Receive, Scope, Send

JSON = "application/json"


class Response:
    def __init__(
        self, body: bytes = b"", media_type: str = JSON, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        self.body = body
        self.status = status
        content_type = f"{media_type}; charset=utf-8" if media_type.startswith("text/") else media_type
        self.headers = {"content-type": content_type, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        length = {} if self.status == HTTPStatus.NO_CONTENT else {"content-length": str(len(self.body))}
        await self._start(send, self.headers | length)
        await send({"type": "http.response.body", "body": self.body})

    async def _start(self, send: Send, headers: Mapping[str, str]) -> None:
        encoded = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": self.status, "headers": encoded})


class PiecewiseResponse(Response):
    """It is sent a piece at a time, and ends with its connection."""

    def __init__(
        self, pieces: AsyncIterator[str], media_type: str = JSON, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(media_type=media_type, headers=headers)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send_pieces(send))
            while (await receive())["type"] != "http.disconnect":  # That also comes once all is sent.
                pass
            sending.cancel()

    async def _send_pieces(self, send: Send) -> None:
        await self._start(send, self.headers)
        async for piece in self._pieces:
            await send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b""})
