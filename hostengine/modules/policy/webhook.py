"""Posts an event as JSON."""

import asyncio
import socket
import ssl
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dcgmi_py.locations import is_loopback
from hostengine.modules.policy import destinations
from hostengine.modules.policy.destinations import URL_LENGTH
from hostengine.modules.policy.failure import ActionFailed

if TYPE_CHECKING:
    import httpx

DEADLINE_S = 5
LONGEST_RETRY_AFTER_S = 3600

# Apart from the threads that programs and the database need. Each is started only when no other is free.
_LOOK_UPS = ThreadPoolExecutor(max_workers=1024)
_SET_UP = ThreadPoolExecutor(max_workers=1)


def require_well_formed(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_plain = url.isprintable() and " " not in url and len(url) <= URL_LENGTH
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            raise ValueError
    except ValueError:
        advice = destinations.advice_for_webhook(url)
        raise ActionFailed(advice or f"give an http:// or https:// URL of at most {URL_LENGTH} characters") from None


async def validate(url: str) -> None:
    require_well_formed(url)
    if destinations.refuses_webhooks(url):
        raise ActionFailed(f"that service does not take its JSON: {destinations.advice_for_webhook(url)}")
    try:
        await _look_up(url)  # No more than that: a server that is down now may be up when it is needed.
    except (OSError, UnicodeError):
        raise ActionFailed(f"the host {urlsplit(url).hostname} is not known") from None


async def post(url: str, event: Mapping[str, object]) -> str:
    """One try."""
    try:
        response = await _send(url, event)
    except TimeoutError:
        raise ActionFailed(f"no answer in {DEADLINE_S} s") from None
    except Exception as error:
        if _is_caused_by(error, ssl.SSLCertVerificationError):
            raise ActionFailed("its certificate is not trusted") from None
        if _is_network_error(error):
            raise ActionFailed(f"no answer ({type(error).__name__})") from None
        # This one is logged. Its message may hold the URL, which is a secret, so only its type and traceback go on.
        raise RuntimeError(f"{type(error).__name__} in a webhook").with_traceback(error.__traceback__) from None
    outcome = f"HTTP {response.status_code}"
    if not response.is_success:
        if response.status_code == 400 and (advice := destinations.advice_for_webhook(url)):
            outcome += f": {advice}"
        raise ActionFailed(outcome, retry_after_s=retry_after_s(response.headers, time.time()))
    return outcome


def retry_after_s(headers: Mapping[str, str], now: float) -> float:
    """How long the receiver asks to be left alone. A date is held against its own clock, as ours may differ."""
    text = headers.get("retry-after", "")
    if text.isascii() and text.isdigit():
        seconds = float(text)
    else:
        until = _unix_time(text) or 0
        receivers_now = _unix_time(headers.get("date", "")) or now
        seconds = until - receivers_now
    return min(max(0, seconds), LONGEST_RETRY_AFTER_S)


def _is_caused_by(error: BaseException | None, cause: type[Exception]) -> bool:
    while error and not isinstance(error, cause):
        error = error.__cause__ or error.__context__
    return error is not None


def _is_network_error(error: Exception) -> bool:
    import httpx

    return isinstance(error, (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError))


def _unix_time(date: str) -> float | None:
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


async def _send(url: str, event: Mapping[str, object]) -> "httpx.Response":
    is_local = is_loopback(urlsplit(url).hostname or "")
    client = await asyncio.get_running_loop().run_in_executor(_SET_UP, _client, is_local)
    async with asyncio.timeout(DEADLINE_S):
        await _look_up(url)
        # The answer's body is never read, and a redirect is not followed.
        async with client.stream("POST", url, json=event) as response:
            return response


async def _look_up(url: str) -> None:
    """In a thread of its own, since a few names that hang would take up all of the event loop's."""
    from urllib.request import getproxies

    parts = urlsplit(url)
    if not getproxies().keys() & {parts.scheme, "all"}:  # Behind a proxy, only the proxy may know the name.
        await asyncio.get_running_loop().run_in_executor(_LOOK_UPS, socket.getaddrinfo, parts.hostname, None)


@cache
def _client(is_local: bool) -> "httpx.AsyncClient":
    import httpx

    unlimited = httpx.Limits(max_connections=None)  # Or receivers that hang would take all places in the pool.
    return httpx.AsyncClient(
        verify=ssl.create_default_context(), trust_env=not is_local, timeout=None, limits=unlimited
    )
