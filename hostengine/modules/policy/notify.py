"""Sends a message to people. Apprise runs in a child, which keeps it out of the engine and can be killed in time."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache

from hostengine.modules.policy import destinations
from hostengine.modules.policy.destinations import Service
from hostengine.modules.policy.failure import ActionFailed
from hostengine.modules.policy.stored import Message

COMMAND = (sys.executable, "-P", "-m", "hostengine.programs.send_message")
CHECK_S = 15
DEADLINE_S = 30

# A mention, a link, and a function of Teams' cards. A space of no width after the match leaves each as text.
_ACTIVE = re.compile(r"@|:(?=//)|\{(?=\{)")


class SenderFailed(ActionFailed):
    """The child gave no answer, which says nothing of the URL."""


@lru_cache(maxsize=64)
def check(url: str) -> None:
    """Refuses a URL that Apprise cannot use. It blocks, and touches no network."""
    service = destinations.require_well_formed(url)
    request = _request(url, service, CHECK_S)
    try:
        done = subprocess.run(COMMAND, input=request, capture_output=True, timeout=CHECK_S, cwd="/")
    except subprocess.TimeoutExpired:
        raise SenderFailed(f"it could not be checked in {CHECK_S} s") from None
    except OSError as error:
        raise SenderFailed(f"its sender cannot start: {error.strerror}") from None
    if reason := _error_in(done.stdout, done.returncode):
        raise ActionFailed(f"{reason}: give {service.form}")


async def send(url: str, message: Message) -> str:
    """One try."""
    service = destinations.require_well_formed(url)
    request = _request(url, service, DEADLINE_S, **content(service, message))
    pipe = subprocess.PIPE
    try:
        # Its standard error could quote the URL.
        child = await asyncio.create_subprocess_exec(*COMMAND, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/")
    except OSError as error:
        raise SenderFailed(f"its sender cannot start: {error.strerror}") from None
    try:
        async with asyncio.timeout(DEADLINE_S):
            output, _ = await child.communicate(request)
    except TimeoutError:
        raise ActionFailed(f"{service.name}: no answer in {DEADLINE_S} s") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if reason := _error_in(output, child.returncode):
        raise ActionFailed(f"{service.name}: {reason}")
    return f"sent to {service.name}"


def content(service: Service, message: Message) -> dict[str, str]:
    title = message.title
    line_break = "\n\n" if service is destinations.TEAMS else "\n"  # Markdown would join the lines.
    body = line_break.join(message.lines)
    if service.is_chat:
        title, body = (_ACTIVE.sub("\\g<0>\u200b", text) for text in (title, body))
    return {"title": title, "body": body, "tone": message.tone}


def _request(url: str, service: Service, deadline_s: int, **content: str) -> bytes:
    request = {"url": destinations.for_apprise(url, service), "service": service.name, "deadline_s": deadline_s}
    return json.dumps(request | content).encode()


def _error_in(output: bytes, exit_code: int | None) -> str | None:
    if exit_code != 0:
        raise SenderFailed(f"its sender ended with status {exit_code}")
    error: str | None = json.loads(output)["error"]
    return error
