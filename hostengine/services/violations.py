"""Follows what violates the policies on some GPUs, and tells of it again for as long as it goes on."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.engine import Engine
from hostengine.modules.policy.episodes import Episodes
from hostengine.services.streams import QUIET_S, Stream

REPEAT_S = 5

Key = tuple[int, str, int | None, bool]


class Violation(NamedTuple):
    gpu: int
    condition: str
    xid: int | None
    is_drill: bool
    value: float | None
    fields: Mapping[int, float]  # The parts of a limit's sum, or the counters that rose.
    time: float
    seen_at: float  # The same, in monotonic seconds.

    @property
    def key(self) -> Key:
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
        self._told: dict[Key, Told] = {}

    async def next(self) -> list[Violation]:
        """Waits for some. There are none once the stream has ended."""
        while self._stream.is_open and not self._engine.is_stopping:
            latest = self._latest()
            due = list(filter(self._is_due, latest.values()))
            self._told = {key: told for key, told in self._told.items() if key in latest}
            self._told |= {violation.key: Told(violation, time.monotonic()) for violation in due}
            if due:
                return due
            await self._engine.until(self._has_news, QUIET_S)
        return []

    def close(self) -> None:
        self._stream.close()

    def _has_news(self) -> bool:
        latest = self._latest()
        return not self._stream.is_open or latest.keys() != self._told.keys() or any(map(self._is_due, latest.values()))

    def _is_due(self, violation: Violation) -> bool:
        told = self._told.get(violation.key)
        if not told:
            return True
        if violation.is_drill:  # Its value stays for a while, and stands for one occurrence.
            return violation.value != told.violation.value
        return violation.seen_at > told.at and time.monotonic() >= told.at + REPEAT_S

    def _latest(self) -> dict[Key, Violation]:
        return {violation.key: violation for violation in sorted(self._seen(), key=lambda each: each.seen_at)}

    def _seen(self) -> Iterator[Violation]:
        for episode, state in self._episodes.open.items():
            if not state.latest or not state.description or state.description.gpu is None:
                continue
            seen_at, found = state.latest
            is_covered = self._gpus is None or state.description.entity in self._gpus
            if is_covered and episode.condition.name in self._conditions and seen_at >= self._started:
                yield Violation(
                    gpu=state.description.gpu,
                    condition=episode.condition.name,
                    xid=episode.xid,
                    is_drill=episode.is_drill,
                    value=found.value,
                    fields=found.fields,
                    time=seen_at + self._engine.node.clock_offset,
                    seen_at=seen_at,
                )
