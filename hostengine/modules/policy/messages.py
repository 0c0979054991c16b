"""What a notify action tells people. A title never has a user's words in it, as mail makes a header of it."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcgmi_py.tenants import describe
from hostengine.core.tenant import Tenant
from hostengine.engine.journal import tenant_view
from hostengine.modules.policy.monitors import PolicyViolation
from hostengine.modules.policy.stored import Message, PendingAction
from hostengine.modules.policy.subjects import THE_NODE

# With these, a message stays within what each service takes.
LINE_BYTES = 400
NAME_BYTES = 110
NAMED = 6

ENDS = {
    "cleared": "It is no longer seen, or has been acknowledged.",
    "detached": "It has detached or gone, so it is no longer judged.",
    "removed": "The policy no longer covers it.",
}


class Origin(NamedTuple):
    hostname: str
    is_simulated: bool
    unix_time: float


def of_event(origin: Origin, event: PendingAction, violation: PolicyViolation | None) -> Message:
    """An end has no violation."""
    subject = _subject(event)
    if violation:
        title = f"{subject} needs attention"
        lines = [f"What happened: {violation.text}", f"What to do: {violation.advice}", *_affected(event.tenants)]
        tone = "failure" if violation.is_failure else "warning"
    else:
        reason = str(event.data["reason"])
        title = f"the alert on {subject} has ended"
        lines = [f"What happened: {event.message}. {ENDS[reason]}"]
        tone = "success" if reason == "cleared" else "info"
    if event.uuid:
        lines.append(f"GPU: {event.uuid}" if event.gpu is None else f"GPU: {event.gpu}, {event.uuid}")
    episode = event.episode
    lines.append(f"Policy: group {episode.group}, {episode.condition.label} (event {event.seq})")
    if episode.is_drill:
        lines.insert(0, "This is a drill: the value is injected, and nothing needs to be done.")
        return _message(origin, "[drill] ", title, lines, "info")
    return _message(origin, "", title, lines, tone)


def of_test(origin: Origin, group: int) -> Message:
    lines = [f"This is a test. Violations of the policy of group {group} will be sent here."]
    return _message(origin, "[test] ", "messages arrive", lines, "info")


def _subject(event: PendingAction) -> str:
    if event.gpu is not None:
        return f"GPU {event.gpu}"
    entity = str(event.data.get("entity", "a GPU"))
    return "the node" if entity == THE_NODE.kind else entity


def _affected(tenants: Sequence[Tenant]) -> Iterator[str]:
    names = list(dict.fromkeys(describe(tenant_view(tenant)) for tenant in tenants))
    for name in names[:NAMED]:
        # Slack gets these as entities, with which a user could make the message too long to be taken.
        yield f"Affected: {_one_line(re.sub('[&<>]', '?', name), NAME_BYTES)}"
    if len(names) > NAMED:
        yield f"Affected: {len(names) - NAMED} more, whom the event names"


def _message(origin: Origin, mark: str, title: str, lines: list[str], tone: str) -> Message:
    title = f"{mark}{origin.hostname}: {title}"
    return Message(_one_line(title), tuple(map(_one_line, [*lines, *_footer(origin)])), tone)


def _footer(origin: Origin) -> Iterator[str]:
    yield f"Node: {origin.hostname}{', with simulated GPUs' if origin.is_simulated else ''}"
    yield f"Time: {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(origin.unix_time))}"


def _one_line(text: str, size: int = LINE_BYTES) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    encoded = text.encode()
    return text if len(encoded) <= size else f"{encoded[: size - 3].decode(errors='ignore')}..."
