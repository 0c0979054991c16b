"""Shows the node's health, and the steps of its repairs, in the scheduler."""

import asyncio
from collections import deque
from collections.abc import Mapping

from hostengine.engine import Engine
from hostengine.schedulers.scheduler import Finding
from hostengine.workflows.drains import Drains
from hostengine.workflows.runner import Wait

PART = "publisher"
RETRY_S = 10.0
PAUSE_S = 1.0  # Between two writes, however fast the incidents come and go.
KEPT_ANNOUNCEMENTS = 32


class Publisher:
    def __init__(self, engine: Engine, drains: Drains) -> None:
        self._engine = engine
        self._drains = drains
        self._findings: Mapping[object, Finding] | None = None
        self._published: Mapping[object, Finding] | None = None
        self._announcements: deque[tuple[str, str, bool]] = deque(maxlen=KEPT_ANNOUNCEMENTS)
        self._is_running = False

    def show(self, findings: Mapping[object, Finding], is_complete: bool) -> None:
        """While incidents may be hidden, none is taken back, and the node is not called healthy."""
        if not is_complete:
            findings = {**(self._findings or {}), **findings}
            if not any(finding.is_failure for finding in findings.values()):
                return
        if self._findings is None or findings.keys() != self._findings.keys():
            self._findings = findings
            self._start()

    def announce(self, kind: str, text: str, is_warning: bool) -> None:
        self._announcements.append((kind, text, is_warning))
        self._start()

    def _start(self) -> None:
        if not self._is_running and not self._engine.is_stopping:
            self._is_running = True
            self._engine.spawn(self._run(), PART)

    async def _run(self) -> None:
        try:
            while self._findings is not self._published or self._announcements:
                try:
                    await self._send()
                except Wait:
                    await asyncio.sleep(RETRY_S)
                await asyncio.sleep(PAUSE_S)
        finally:
            self._is_running = False

    async def _send(self) -> None:
        scheduler = self._drains.scheduler
        findings = self._findings
        if findings is not None and findings is not self._published:
            with self._drains.asking():
                await scheduler.publish(list(findings.values()))
            self._published = findings
        while self._announcements:  # One that fails is dropped, as the journal has it too.
            with self._drains.asking():
                await scheduler.announce(*self._announcements.popleft())
