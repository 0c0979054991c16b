"""Polls for a change that the kernel does not announce, and lets the loop sleep until there is one."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress


class PollThread:
    """`has_news` runs on a thread of its own, and may block. It only says when the loop should look for itself."""

    def __init__(self, name: str, period_s: float, has_news: Callable[[], bool], on_news: Callable[[], None]) -> None:
        self._period_s = period_s
        self._has_news = has_news
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._polled_at = time.monotonic()
        self._is_stopped = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @property
    def silent_s(self) -> float:
        """The time since a poll last returned."""
        return time.monotonic() - self._polled_at

    @property
    def is_stalled(self) -> bool:
        return self.silent_s > 2 * self._period_s

    def stop(self) -> None:
        self._is_stopped = True

    def _serve(self) -> None:
        while not self._is_stopped:
            time.sleep(self._period_s)
            self._poll()

    def _poll(self) -> None:
        has_news = True
        with suppress(Exception):  # The loop's own look meets it too, and reports it.
            has_news = self._has_news()
        self._polled_at = time.monotonic()
        if has_news:
            try:
                self._loop.call_soon_threadsafe(self._on_news)
            except RuntimeError:  # The loop has closed.
                self.stop()
