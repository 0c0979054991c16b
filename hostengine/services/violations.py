"""Follows what violates the policies on some GPUs, and tells of it again for as long as it goes on."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.engine import Engine
from hostengine.modules.policy.episodes import Episodes
from hostengine.services.streams import QUIET_S, Stream

REPEAT_S = 5


class Violation(NamedTuple):
    gpu: int
    condition: str
    xid: int | None
    is_drill: bool
    value: float | None
    fields: Mapping[int, float]  # The parts of a limit's sum, or the counters that rose.
    time: float

    @property
    def key(self) -> tuple[int, str, int | None, bool]:
        """It is the same in each policy that has the condition."""
        return self.gpu, self.condition, self.xid, self.is_drill


class Told(NamedTuple):
    violation: Violation
    at: float  # In monotonic seconds.


class ViolationStream:
    def __init__(
        self,
        engine: Engine,
        stream: Stream,
        episodes: Episodes,
        gpus: Collection[Entity] | None,  # None for all, also those that attach later.
        conditions: Collection[str],
    ) -> None:
        self._engine = engine
        self._stream = stream
        self._episodes = episodes
        self._gpus = gpus
        self._conditions = conditions
        self._started = time.monotonic()
        self._told: dict[object, Told] = {}

    async def next(self) -> list[Violation]:
        """Waits for some. There are none once the stream has ended."""
        while self._stream.is_open and not self._engine.is_stopping:
            seen = dict(self._seen())
            due = {violation.key: violation for violation in self._due()}
            self._told = {key: told for key, told in self._told.items() if key in seen}
            self._told |= {key: Told(violation, time.monotonic()) for key, violation in due.items()}
            if due:
                return list(due.values())
            await self._engine.until(self._has_news, QUIET_S)
        return []

    def close(self) -> None:
        self._stream.close()

    def _has_news(self) -> bool:
        return not self._stream.is_open or any(self._due())

    def _due(self) -> Iterator[Violation]:
        for key, (violation, seen_at) in dict(self._seen()).items():
            told = self._told.get(key)
            if not told:
                yield violation
            elif violation.is_drill:  # Its value stays for a while, and stands for one occurrence.
                if violation.value != told.violation.value:
                    yield violation
            elif seen_at > told.at and time.monotonic() >= told.at + REPEAT_S:
                yield violation

    def _seen(self) -> Iterator[tuple[object, tuple[Violation, float]]]:
        for episode, state in self._episodes.open.items():
            if not state.latest or not state.description or state.description.gpu is None:
                continue
            seen_at, found = state.latest
            is_covered = self._gpus is None or state.description.entity in self._gpus
            if is_covered and episode.condition.name in self._conditions and seen_at >= self._started:
                violation = Violation(
                    gpu=state.description.gpu,
                    condition=episode.condition.name,
                    xid=episode.xid,
                    is_drill=episode.is_drill,
                    value=found.value,
                    fields=found.fields,
                    time=seen_at + self._engine.node.clock_offset,
                )
                yield violation.key, (violation, seen_at)
