"""The signals that end a command."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def catching_signals(interrupts: bool = False) -> Iterator[list[int]]:
    """For a loop that has something to stop before it leaves. With `interrupts`, each one acts as Ctrl-C does."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        if interrupts:
            raise KeyboardInterrupt

    wanted = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    before = {number: signal.signal(number, catch) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
