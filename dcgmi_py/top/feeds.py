"""The engine's latest answers. Each request has its own thread, so that a slow one delays nothing else."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from dcgmi_py import Client, ClientError
from dcgmi_py.types import Driver, EntityEntry, Event, Gpu, GpuProcesses, Incident, Node, Reading, Reservation

T = TypeVar("T")

LOAD = 203
USED = 252
TOTAL = 250
POWER = 155
POWER_LIMIT = 164
TEMPERATURE = 150
FIELDS = (LOAD, USED, TOTAL, POWER, POWER_LIMIT, TEMPERATURE)

INTERVAL_S = 1
FRESH_S = 3.5
ROUNDS = 60
EVENTS = 10

Values = dict[str, dict[int, Reading]]  # By UUID, since a restart can give a GPU's id to another.


class Status(NamedTuple):
    node: Node
    driver: Driver
    gpus: list[Gpu]
    incidents: list[Incident]
    events: list[Event]
    entities: list[EntityEntry]


class Feed(Generic[T]):
    """Keeps the newest item of `source`, which it starts again whenever that fails."""

    def __init__(self, source: Callable[[], Iterator[T]]) -> None:
        self.error: ClientError | None = None
        self.tried = threading.Event()
        self._newest: tuple[float, T | None] = time.monotonic(), None
        threading.Thread(target=self._follow, args=[source], daemon=True).start()

    @property
    def last(self) -> T | None:
        return self._newest[1]

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._newest[0]

    @property
    def fresh(self) -> T | None:
        return None if self.error or self.age_s > FRESH_S else self.last

    def _follow(self, source: Callable[[], Iterator[T]]) -> None:
        while True:
            try:
                for item in source():
                    self._newest = (time.monotonic(), item)
                    self.error = None
                    self.tried.set()
            except ClientError as error:
                self.error = error
                self.tried.set()
            time.sleep(INTERVAL_S)


class Feeds:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._events: list[Event] = []
        self._rounds: list[Values] = []
        self._round_time = 0.0
        self.status: Feed[Status] = Feed(lambda: _polled(self._status))
        self.rounds: Feed[list[Values]] = Feed(self._histories)
        self.processes: Feed[list[GpuProcesses]] = Feed(lambda: _polled(client.processes))
        self.reservations: Feed[list[Reservation]] = Feed(lambda: _polled(client.reservations))

    def wait(self) -> None:
        """Waits for the first answers. An absent engine is an error here: at the start it is seldom just restarting."""
        self.status.tried.wait()
        if self.status.error:
            raise self.status.error
        self.rounds.tried.wait()
        self.processes.tried.wait()
        self.reservations.tried.wait()

    def _status(self) -> Status:
        client = self._client
        events = self._recent_events()  # First, as it alone can be slow, and would age the rest.
        return Status(client.node(), client.driver(), client.gpus(), client.incidents(), events, client.entities())

    def _recent_events(self) -> list[Event]:
        """Reads on from the newest known event. If that one is gone, the journal was replaced, and is read whole."""
        known = self._events
        found = self._client.events(since=known[-1]["seq"] - 1) if known else []
        is_same_journal = found and found[0] == known[-1]
        events = known + found[1:] if is_same_journal else self._client.events()
        self._events = events[-EVENTS:]
        return self._events

    def _histories(self) -> Iterator[list[Values]]:
        """The recent rounds, oldest first, with an empty one for each that was missed."""
        for found in self._client.stream_samples(FIELDS, interval_s=INTERVAL_S):
            missed = min(round((found["time"] - self._round_time) / INTERVAL_S) - 1, ROUNDS)
            values: Values = {}
            for row in found["rows"]:
                if row["uuid"]:
                    values[row["uuid"]] = {reading["field"]: reading for reading in row["readings"]}
            gaps: list[Values] = [{} for _ in range(missed)]
            self._rounds = [*self._rounds, *gaps, values][-ROUNDS:]
            self._round_time = found["time"]
            yield self._rounds


def _polled(ask: Callable[[], T]) -> Iterator[T]:
    while True:
        yield ask()
        time.sleep(INTERVAL_S)
