"""A recording while it runs, and as it is stored."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import NamedTuple, TypedDict

from dcgmi_py import types
from hostengine.core.description import Description
from hostengine.core.fields import FIELDS
from hostengine.engine.journal import tenant_view
from hostengine.hotplug.kernel_log import RecentLine
from hostengine.modules.recorder.tracks import Track

BEFORE_S = 300
AFTER_S = 120
LINES = 300  # Of the kernel's, before the first incident, and as many after it and after the first failure.
MAX_KINDS = 100  # Of known lines, such as one XID's. The first of each is kept beyond that limit.
MAX_PROCESSES = 512


class Line(types.KernelLine):
    is_known: bool  # A matcher has read it, so the journal shows it too. Any other may name anyone.
    uid: int | None  # Of the process that it names.


class Contents(TypedDict):
    fields: dict[str, list[types.RecordedSample]]
    kernel_lines: list[Line]
    processes: list[types.RecordedProcess]


class Heading(TypedDict):
    entry: types.RecordingEntry
    keys: list[str]  # Of its incidents. They stay the same across a restart.


class StoredRecording(NamedTuple):
    """With every name. The services hide what a caller may not see."""

    entry: types.RecordingEntry
    contents: Contents


class Snapshot(NamedTuple):
    heading: Heading
    contents: Callable[[], Contents]  # Slow, and safe to call off the loop.


def importance(entry: types.RecordingEntry) -> tuple[bool, bool, int]:
    return not entry["injected"], entry["severity"] == "failure", entry["id"]


class OpenRecording:
    def __init__(
        self,
        number: int,
        first: types.RecordedIncident,
        is_drill: bool,
        description: Description | None,
        track: Track | None,
        now: float,
    ) -> None:
        self.track = track
        self.start = now - BEFORE_S
        self.end = now + AFTER_S
        self._clock_offset = first["time"] - now
        self._lines: list[RecentLine] = []
        self._first_of_kind: dict[str, RecentLine] = {}
        self._line_limit = 2 * LINES
        self._last_line = -1
        self.entry = types.RecordingEntry(
            id=number,
            time=first["time"],
            entity=track.gpu.label if track else description and description.name,
            gpu=track.gpu.id if track else None,
            uuid=track.uuid if track else None,
            serial=track.serial if track else None,
            pci_bus_id=track.bus_id if track else None,
            incident=first["id"],
            severity=first["severity"],
            message=first["message"],
            injected=is_drill,
            incidents=[],
            start=first["time"] - BEFORE_S,
            end=first["time"],
            state="recording",
            error=None,
        )
        self.heading = Heading(entry=self.entry, keys=[])

    def add(self, incident: types.RecordedIncident, key: str, now: float) -> bool:
        """Returns whether it is new here."""
        entry = self.entry
        if key not in self.heading["keys"]:
            self.heading["keys"].append(key)
        if any((each["id"], each["severity"]) == (incident["id"], incident["severity"]) for each in entry["incidents"]):
            return False
        entry["incidents"].append(incident)
        if (entry["severity"], incident["severity"]) == ("warning", "failure"):
            entry["time"], entry["incident"] = incident["time"], incident["id"]
            entry["severity"], entry["message"] = "failure", incident["message"]
            self.end = now + AFTER_S
            self._line_limit += LINES
        return True

    def take_lines(self, recent: Sequence[RecentLine]) -> None:
        if not recent or recent[-1].number == self._last_line:
            return
        new = [each for each in recent if each.number > self._last_line and each.time >= self.start]
        if self.track:
            new = [each for each in new if each.bus_id in (None, self.track.bus_id)]
        for each in new:
            if each.is_known and len(self._first_of_kind) < MAX_KINDS:
                self._first_of_kind.setdefault(each.text.partition(",")[0], each)
        self._lines = [*self._lines, *new[-LINES:]][: self._line_limit]
        self._last_line = recent[-1].number

    def snapshot(self, everyone: Iterable[Track], now: float) -> Snapshot:
        """An incident that is no GPU's has no fields, and the processes of all GPUs."""
        offset = self._clock_offset
        self.entry["end"] = now + offset
        fields = {field: each.since(self.start) for field, each in self.track.fields.items()} if self.track else {}
        tracks = [self.track] if self.track else everyone
        stays = [stay for track in tracks for stay in track.stays if stay.last_seen >= self.start]
        processes = [
            types.RecordedProcess(
                pid=stay.pid,
                first_seen=stay.first_seen + offset,
                last_seen=stay.last_seen + offset,
                tenant=tenant_view(stay.tenant),
            )
            for stay in sorted(stays, key=lambda stay: stay.first_seen)[:MAX_PROCESSES]
        ]
        kept = sorted({*self._lines, *self._first_of_kind.values()}, key=lambda each: each.number)
        lines = [Line(time=each.time + offset, line=each.text, is_known=each.is_known, uid=each.uid) for each in kept]

        def contents() -> Contents:
            samples = {
                FIELDS[field].metric: list(each.view(field, offset)) for field, each in fields.items() if each.times
            }
            return Contents(fields=samples, kernel_lines=lines, processes=processes)

        return Snapshot(deepcopy(self.heading), contents)
