"""Serves the files of the node's page. They hold no data: the page asks the other routes for that."""

import asyncio
from functools import cache
from pathlib import Path

from hostengine.api.errors import NoRoute
from hostengine.api.responses import Response
from hostengine.api.routing import Router

FOLDER = Path(__file__).parents[1] / "page"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser refuses to parse a string as HTML.
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # An upgrade must not mix old files with new ones.
}

router = Router()


@router.get("/")
@router.add("HEAD", "/")
async def get_page() -> Response:
    return await get_page_file("index.html")


@router.get("/page/{name}")
async def get_page_file(name: str) -> Response:
    files = await asyncio.to_thread(_read_files)
    if name not in files:
        raise NoRoute
    return Response(files[name], MEDIA_TYPES[Path(name).suffix], headers=HEADERS)


@cache
def _read_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in FOLDER.iterdir() if path.suffix in MEDIA_TYPES}
