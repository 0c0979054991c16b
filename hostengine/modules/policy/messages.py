"""What a notify action tells people. A title never has a user's words in it, as mail makes a header of it."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from hostengine.core.notices import Notice
from hostengine.modules.policy.episodes import ActionRequest
from hostengine.modules.policy.stored import Message
from hostengine.modules.policy.subjects import THE_NODE

LINE_LENGTH = 400  # With this, a message stays within what each service takes.

ENDS = {
    "cleared": "It is no longer seen, or has been acknowledged.",
    "detached": "It has detached or gone, so it is no longer judged.",
    "removed": "The policy no longer covers it.",
}


class Origin(NamedTuple):
    hostname: str
    is_simulated: bool
    unix_time: float


def of_event(origin: Origin, request: ActionRequest, notice: Notice, seq: int) -> Message:
    subject = _subject(notice)
    violation = request.violation
    if violation:
        title = f"{subject} needs attention"
        lines = [f"What happened: {violation.text}", f"What to do: {violation.advice}"]
        tone = "failure" if violation.is_failure else "warning"
    else:
        title = f"the alert on {subject} has ended"
        lines = [f"What happened: {notice.message}. {ENDS[str(notice.data['reason'])]}"]
        tone = "success" if notice.data["reason"] == "cleared" else "info"
    if notice.uuid:
        lines.append(f"GPU: {notice.uuid}" if notice.gpu is None else f"GPU: {notice.gpu}, {notice.uuid}")
    lines.append(f"Policy: group {request.episode.group}, {request.episode.condition.label} (event {seq})")
    if request.episode.is_drill:
        lines.insert(0, "This is a drill: the value is injected, and nothing needs to be done.")
        return _message(origin, "[drill] ", title, lines, "info")
    return _message(origin, "", title, lines, tone)


def of_test(origin: Origin, group: int) -> Message:
    lines = [f"This is a test. Violations of the policy of group {group} will be sent here."]
    return _message(origin, "[test] ", "messages arrive", lines, "info")


def _subject(notice: Notice) -> str:
    if notice.gpu is not None:
        return f"GPU {notice.gpu}"
    entity = str(notice.data.get("entity", "a GPU"))
    return "the node" if entity == THE_NODE.kind else entity


def _message(origin: Origin, mark: str, title: str, lines: list[str], tone: str) -> Message:
    title = f"{mark}{origin.hostname}: {title}"
    return Message(_one_line(title), tuple(map(_one_line, [*lines, *_footer(origin)])), tone)


def _footer(origin: Origin) -> Iterator[str]:
    yield f"Node: {origin.hostname}{', with simulated GPUs' if origin.is_simulated else ''}"
    yield f"Time: {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(origin.unix_time))}"


def _one_line(text: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= LINE_LENGTH else f"{text[: LINE_LENGTH - 3]}..."
