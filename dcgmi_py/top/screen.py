"""Draws the frames on the terminal, and restores its modes at the end."""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live

from dcgmi_py import Client
from dcgmi_py.terminal import unfiltered
from dcgmi_py.top.feeds import Feeds
from dcgmi_py.top.frame import draw

FRAME_S = 0.5
STDIN = 0


def show(client: Client, once: bool) -> None:
    console = Console(file=unfiltered(sys.stdout))
    feeds = Feeds(client)
    feeds.wait()
    if once or not sys.stdout.isatty() or console.is_dumb_terminal:
        with console.capture() as capture:  # rich would turn a closed pipe into an exit code of its own.
            console.print(Group(*draw(feeds, console.width, is_ascii=console.options.ascii_only)))
        print(capture.get(), end="", file=console.file)
        return
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(*draw(feeds, *console.size, console.options.ascii_only)), refresh=True)
            if _is_told_to_quit():
                return


@contextmanager
def _single_keys() -> Iterator[None]:
    if not os.isatty(STDIN):
        yield
        return
    before = termios.tcgetattr(STDIN)
    try:
        tty.setcbreak(STDIN)
        mode = termios.tcgetattr(STDIN)
        mode[tty.CC][termios.VSUSP] = b"\0"  # Ctrl-Z would leave the shell on our screen, with no cursor.
        termios.tcsetattr(STDIN, termios.TCSANOW, mode)
        yield
    finally:
        termios.tcsetattr(STDIN, termios.TCSAFLUSH, before)


def _is_told_to_quit() -> bool:
    """Waits for a key until the next frame is due."""
    if not os.isatty(STDIN):
        time.sleep(FRAME_S)
        return False
    return bool(select.select([STDIN], [], [], FRAME_S)[0]) and b"q" in os.read(STDIN, 1024).lower()
