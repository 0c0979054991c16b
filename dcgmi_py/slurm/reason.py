"""A drain's reason. Slurm keeps nothing else about a drain, so the reason also says whose it is.

    hostengine: TEXT [automatic]
    hostengine: TEXT [automatic, since 2026-03-01T12:00:00Z, reboot] : reboot issued

An operator who writes another reason, or adds to this one, takes the drain over. Slurm adds its own notes after " : ".
"""

import re
from datetime import UTC, datetime
from typing import NamedTuple

MAX_TEXT_BYTES = 160  # slurmdbd keeps 255 bytes, and the marks and Slurm's notes need room.
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
OWN_REASON = re.compile(
    r"hostengine: (?P<text>[^\[\]]*) \[automatic(, since (?P<since>[-\dT:]+Z))?(?P<reboot>, reboot)?\]( : .*)?"
)
REPLACEMENTS = {
    "[": "(",
    "]": ")",
    # Slurm 22.05 drops a whole reason that already holds the note which it is about to add.
    "reboot issued": "reboot was issued",
    "reboot timed out": "reboot has timed out",
}


class Reason(NamedTuple):
    text: str
    since: int | None = None  # The time of the drain. Slurm's own stamp has it only until the reason is first changed.
    asks_reboot: bool = False

    def __str__(self) -> str:
        marks = ["automatic"]
        if self.since is not None:
            marks.append(f"since {datetime.fromtimestamp(self.since, UTC):{TIME_FORMAT}}")
        if self.asks_reboot:
            marks.append("reboot")
        return f"hostengine: {self.text} [{', '.join(marks)}]"


def parse(reason: str) -> Reason | None:
    """None if the engine did not write it."""
    match = OWN_REASON.fullmatch(reason)
    if not match:
        return None
    try:
        since = int(datetime.fromisoformat(match["since"]).timestamp()) if match["since"] else None
    except ValueError:
        return None
    return Reason(match["text"], since, bool(match["reboot"]))


def plain(text: str) -> str:
    """One short line, which cannot be taken for a mark."""
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    encoded = text.encode()
    if len(encoded) > MAX_TEXT_BYTES:
        return encoded[: MAX_TEXT_BYTES - 3].decode(errors="ignore") + "..."
    return text
