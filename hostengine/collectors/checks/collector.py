"""Lists the checks, and runs each when it is due."""

import asyncio
import json
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path

from hostengine.collectors.checks import results
from hostengine.collectors.checks.results import NOT_RUN, Result
from hostengine.collectors.checks.rules import CHECK, DURATION, MESSAGE, STATUS
from hostengine.collectors.polled import Intervals, ScheduledCollector
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, Value
from hostengine.core.keys import key_of_file
from hostengine.core.registry import Found
from hostengine.engine import Engine
from hostengine.programs import check_runner
from hostengine.programs.check_runner import Outcome, Request
from hostengine.programs.starting import finish_start

DEFAULT_FOLDER = "etc/hostengine/checks"  # Below the host's root.
RUNNER = (sys.executable, "-P", "-m", check_runner.__name__)
GRACE_S = 10  # For the runner to start, and to clear up.
STARTS_PER_POLL = 4  # Many checks do not all start at once.

_NO_CHECK = re.compile(
    r"[._#].*|README.*|.*(~|,v|\.(bak|old|orig|rej|save|swp|tmp|disabled|md|txt|rpm(new|save|orig)|(dpkg|ucf)-\w+))",
    re.DOTALL,
)


@dataclass(frozen=True)
class CheckSettings:
    folder: Path | None = None  # The default one need not exist.
    interval_s: float = 60
    timeout_s: int = 30
    user: str | None = None
    sees_host: bool = True


class CheckCollector(ScheduledCollector[list[str]]):
    name = "checks"

    def __init__(self, engine: Engine, root: Path, settings: CheckSettings) -> None:
        super().__init__(engine, root)
        self._settings = settings
        self._folder = settings.folder or root / DEFAULT_FOLDER
        self._results: dict[str, Result] = {}
        self._started_at: dict[str, float] = {}
        self._running: set[str] = set()
        self._files: dict[str, str] = {}  # By the entity's key.

    def scan(self, intervals: Intervals) -> list[str]:
        if not self._settings.folder and not self._folder.exists():
            return []
        # A link is not followed here, as it may lead to a file system that hangs.
        names = [entry.name for entry in os.scandir(self._folder) if not entry.is_dir(follow_symlinks=False)]
        return sorted(name for name in names if not _NO_CHECK.fullmatch(name))

    def on_scan(self, scan: list[str]) -> None:
        self._files = {key_of_file(os.fsencode(name)): name for name in scan}
        values: dict[Entity, dict[int, Value]] = {}
        for key in self._files:
            result = self._results.get(key, NOT_RUN)
            values[Entity(CHECK, key)] = {STATUS: result.status, MESSAGE: result.message, DURATION: result.duration_s}
        self._engine.node.on_scan(self.name, [Found(entity) for entity in values], time.monotonic(), values)

    @property
    def due_at(self) -> float:
        idle = self._files.keys() - self._running
        return min([super().due_at, *(self._started_at.get(key, -inf) + self._settings.interval_s for key in idle)])

    def poll(self, is_forced: bool) -> None:
        files = self._files
        for key in self._started_at.keys() - files.keys() - self._running:
            del self._started_at[key]
            self._results.pop(key, None)
        now = time.monotonic()
        idle = sorted(files.keys() - self._running, key=lambda key: self._started_at.get(key, -inf))
        for key in idle[:STARTS_PER_POLL]:
            if now - self._started_at.get(key, -inf) >= self._settings.interval_s:
                self._started_at[key] = now
                self._running.add(key)
                self._engine.spawn(self._run(key, files[key]), self.part)
        super().poll(is_forced)

    async def _run(self, key: str, name: str) -> None:
        settings = self._settings
        host_root = str(self.root) if settings.sees_host else None
        request = Request(os.getpid(), str(self._folder), name, settings.timeout_s, settings.user, host_root)
        start = asyncio.create_subprocess_exec(
            *RUNNER,
            json.dumps(request),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        try:
            await self._follow(key, await finish_start(start))
        except OSError as error:
            self._record(key, Result(Missing.FAILED, f"it was not run: {error.strerror}", Missing.FAILED))
        finally:
            self._running.remove(key)

    async def _follow(self, key: str, process: asyncio.subprocess.Process) -> None:
        """The runner lives for as long as any process of the check does."""
        assert process.stdout
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._settings.timeout_s + GRACE_S):
                line = await process.stdout.readline()
                if line:
                    result = results.of_outcome(Outcome(*json.loads(line)), round(time.monotonic() - started, 3))
                else:
                    result = Result(Missing.FAILED, "it was cut off", Missing.FAILED)
                self._record(key, result)
                await process.wait()
        except TimeoutError:
            message = f"it is stuck and cannot be killed, so it is not run again until process {process.pid} has ended"
            self._record(key, Result(Missing.TIMED_OUT, message, Missing.TIMED_OUT))
            await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                process.terminate()
            raise

    def _record(self, key: str, result: Result) -> None:
        self._results[key] = result
        self._start_scan()
