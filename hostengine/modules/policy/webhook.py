"""Posts an event as JSON."""

import asyncio
import ssl
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dcgmi_py.locations import is_loopback
from hostengine.modules.policy.failure import ActionFailed

if TYPE_CHECKING:
    import httpx

URL_LENGTH = 2048
DEADLINE_S = 5
RETRY_AFTER_S = (1, 4)
WORTH_A_RETRY = (408, 429, *range(500, 600))


async def vet(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_plain = url.isprintable() and " " not in url and len(url) <= URL_LENGTH
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            raise ValueError
    except ValueError:
        raise ActionFailed(f"give an http:// or https:// URL of at most {URL_LENGTH} characters") from None
    from urllib.request import getproxies

    # Behind a proxy, only the proxy may know the name. A server that is down now may be up when it is needed.
    if not getproxies().keys() & {parts.scheme, "all"}:
        try:
            await asyncio.get_running_loop().getaddrinfo(parts.hostname, None)
        except (OSError, UnicodeError):
            raise ActionFailed(f"the host {parts.hostname} is not known") from None


async def post(url: str, event: Mapping[str, object]) -> str:
    for attempt, wait_s in enumerate((0, *RETRY_AFTER_S), 1):
        await asyncio.sleep(wait_s)
        status, outcome = await _try(url, event)
        if status and 200 <= status < 300:
            return f"{outcome}, at try {attempt}"
        if status and status not in WORTH_A_RETRY:
            break
    raise ActionFailed(f"{outcome}, at try {attempt}")


async def _try(url: str, event: Mapping[str, object]) -> tuple[int | None, str]:
    try:
        client = await asyncio.to_thread(_client, is_loopback(urlsplit(url).hostname or ""))
        # The answer's body is never read, and a redirect is not followed.
        async with asyncio.timeout(DEADLINE_S), client.stream("POST", url, json=event) as response:
            return response.status_code, f"HTTP {response.status_code}"
    except TimeoutError:
        return None, f"no answer in {DEADLINE_S} s"
    except Exception as error:  # httpx has no one base for what a URL or a proxy setting can cause.
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        return None, "its certificate is not trusted" if is_untrusted else f"no answer ({type(error).__name__})"


@cache
def _client(is_local: bool) -> "httpx.AsyncClient":
    import httpx

    return httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=not is_local, timeout=None)
