"""What `maintenance` is made of."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    """Beside the command's own output, and not in it. A terminal that has gone must not keep the driver detached."""
    with suppress(OSError):
        print(f"maintenance: {text}", file=sys.stderr, flush=True)
