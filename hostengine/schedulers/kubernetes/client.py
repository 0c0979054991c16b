"""One request to the API server, as the service account of the engine's pod."""

import asyncio
import json
import os
import re
import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dcgmi_py.bounded import size_text
from dcgmi_py.locations import join_address
from dcgmi_py.text import read_text
from hostengine.schedulers.scheduler import SchedulerError

if TYPE_CHECKING:
    import httpx

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MANAGER = "hostengine"  # The server takes the name in managedFields from the user agent.
DEADLINE_S = 10
ANSWER_BYTES = 64 * 2**20
LONGEST_RETRY_AFTER_S = 600
LONGEST_DETAIL = 400

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"
ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
FROM_CACHE = {"resourceVersion": "0"}  # It spares etcd, and may be out of date.


class ApiError(SchedulerError):
    """`status` is None if no answer came. `detail` is what the server itself said."""

    def __init__(self, message: str, status: int | None = None, detail: str = "", retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.detail = detail
        self.retry_after_s = retry_after_s


class Answer(NamedTuple):
    body: Any
    date: str | None  # The server's clock, as an HTTP date.


async def get(path: str, purpose: str, query: dict[str, str] | None = None, accept: str = JSON) -> Any:
    return (await request("GET", path, purpose, query=query, accept=accept)).body


async def request(
    method: str,
    path: str,
    purpose: str,
    body: Any = None,
    *,
    query: dict[str, str] | None = None,
    accept: str = JSON,
    content_type: str = JSON,
) -> Answer:
    """`purpose` is for errors, and follows "must be able to"."""
    session, token = await asyncio.to_thread(_open_session, purpose)
    import httpx

    headers = {"Accept": accept, "Content-Type": content_type}
    content = None if body is None else json.dumps(body)
    try:
        async with (
            session,
            asyncio.timeout(DEADLINE_S),
            session.stream(method, path, params=query, headers=headers, content=content) as response,
        ):
            answer = await _read(response, purpose)
    except TimeoutError:
        raise ApiError(f"no answer from the API server within {DEADLINE_S} s") from None
    except (httpx.HTTPError, OSError) as error:
        # The text of other errors may quote a header.
        cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
        raise ApiError(f"no answer from the API server ({cause})") from None
    if not response.is_success:
        raise _refusal(response, answer, purpose, token)
    try:
        return Answer(json.loads(answer), response.headers.get("Date"))
    except (ValueError, RecursionError):
        raise ApiError("the API server's answer is not JSON. Look for a proxy in between") from None


async def _read(response: "httpx.Response", purpose: str) -> bytearray:
    answer = bytearray()
    async for piece in response.aiter_bytes():
        answer += piece
        if len(answer) > ANSWER_BYTES:
            raise ApiError(f"the API server's answer is over {size_text(ANSWER_BYTES)} when asked to {purpose}")
    return answer


def _open_session(purpose: str) -> tuple["httpx.AsyncClient", str]:
    """Each request has its own, as the token and the authority are rotated, and a kept connection may be dead."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "")
    if not (host and port.isdecimal()):
        raise ApiError(f"only an engine that runs in a pod can {purpose}")
    import httpx

    token = read_text(ACCOUNT / "token", _not_mounted).strip()
    if not re.fullmatch("[!-~]+", token):
        raise ApiError(f"{ACCOUNT / 'token'} holds no token")
    try:
        context = ssl.create_default_context(cadata=read_text(ACCOUNT / "ca.crt", _not_mounted) or "none")
    except (ssl.SSLError, TypeError):
        raise ApiError(f"{ACCOUNT / 'ca.crt'} holds no certificate") from None
    session = httpx.AsyncClient(
        base_url=f"https://{join_address(host, int(port))}",
        headers={"Authorization": f"Bearer {token}", "User-Agent": MANAGER},
        verify=context,
        trust_env=False,
        timeout=None,  # Its own applies to each read, and so never ends an answer that trickles.
    )
    return session, token


def _not_mounted(message: str) -> ApiError:
    return ApiError(f"{message}. The pod needs automountServiceAccountToken: true")


def _refusal(response: "httpx.Response", answer: bytearray, purpose: str, token: str) -> ApiError:
    status = response.status_code
    detail = " ".join(_detail(answer).replace(token, "...").split())[:LONGEST_DETAIL]
    message = f"the API server answers {status}: {_advice(status, purpose)}"
    if detail:
        message += f" ({detail})"
    return ApiError(message, status, detail, _seconds(response.headers.get("Retry-After", "")))


def _detail(answer: bytearray) -> str:
    """Only from a Status: a proxy's page may repeat the request's headers."""
    try:
        status = json.loads(answer)
        if status["kind"] != "Status":
            return ""
        causes = status.get("details", {}).get("causes", ())
        budgets = [cause["message"] for cause in causes if cause.get("reason") == "DisruptionBudget"]
        return str(budgets[0] if budgets else status["message"])
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return ""


def _advice(status: int, purpose: str) -> str:
    if status == 401:
        return "it does not take the service account's token. If the account was made anew, restart the pod"
    if status == 403:
        return f"the service account must be able to {purpose}"
    if status == 404:
        return f"it finds nothing when asked to {purpose}"
    if status in (400, 409, 422):
        return f"it refuses the request to {purpose}"
    if status == 429:
        return "it is overloaded or limits its clients, and is asked again later"
    if status >= 500:
        return "it is failing or restarting, and is asked again later"
    return f"it does not take the request to {purpose}. Look for a proxy in between"


def _seconds(retry_after: str) -> int:
    """Kubernetes gives a number, and never a date."""
    if not re.fullmatch("[0-9]{1,20}", retry_after):
        return 0
    return min(int(retry_after), LONGEST_RETRY_AFTER_S)
