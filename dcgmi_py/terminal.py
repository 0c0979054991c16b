"""Keeps an engine's text from driving the terminal. It has users' names in it, and may come from another node."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TextIO

# The C0 and C1 controls. JSON has these escaped, so it stays exact.
_CONTROLS = {code: "?" for code in (*range(0x20), *range(0x80, 0xA0)) if chr(code) not in "\t\n"}


class _Filter:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return self.stream.write(without_controls(text))

    def writelines(self, lines: Iterator[str]) -> None:
        self.stream.writelines(map(without_controls, lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def without_controls(text: str) -> str:
    return text.translate(_CONTROLS)


@contextmanager
def filtered_output() -> Iterator[None]:
    """Also into a pipe, which may end at a terminal."""
    with redirect_stdout(_Filter(sys.stdout)), redirect_stderr(_Filter(sys.stderr)):
        yield


def unfiltered(stream: TextIO) -> TextIO:
    """For what draws on the terminal, and filters its text itself."""
    return stream.stream if isinstance(stream, _Filter) else stream
