"""Serves the OpenAPI document, which a child writes at the first request for it."""

import asyncio
import logging
import subprocess
import sys
import time

from hostengine.api.errors import failure_response
from hostengine.api.responses import Response
from hostengine.api.routing import Router

log = logging.getLogger(__name__)

WRITER = (sys.executable, "-P", "-m", "hostengine.api.openapi")
WRITING_S = 60
RETRY_S = 60  # Anyone may ask, and must not be able to keep a child running that always fails.


class Document:
    def __init__(self, title: str) -> None:
        self._command = [*WRITER, title]
        self._writing = asyncio.Lock()
        self._text = b""
        self._retry_at = 0.0

    async def text(self) -> bytes:
        """Empty if it could not be written."""
        async with self._writing:
            if not self._text and time.monotonic() >= self._retry_at:
                await self._write()
        return self._text

    async def _write(self) -> None:
        try:
            self._text = await asyncio.to_thread(subprocess.check_output, self._command, timeout=WRITING_S)
        except (OSError, subprocess.SubprocessError) as error:
            log.error("cannot write the OpenAPI document, and will not try again for %d s: %s", RETRY_S, error)
            self._retry_at = time.monotonic() + RETRY_S


def document_router(title: str) -> Router:
    router = Router()
    document = Document(title)

    @router.get("/openapi.json")
    @router.add("HEAD", "/openapi.json")
    async def get_document() -> Response:
        text = await document.text()
        return Response(text) if text else failure_response()

    return router
