"""Follows each GPU, and starts a recording when an incident is raised."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from dcgmi_py import types
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.fields import Missing, named
from hostengine.core.inventory import Gpu
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.tenant import Occupant
from hostengine.engine import Engine
from hostengine.modules.recorder.archive import Archive
from hostengine.modules.recorder.cards import Kind, outcome_of
from hostengine.modules.recorder.files import Files
from hostengine.modules.recorder.recording import BEFORE_S, OpenRecording, StoredRecording
from hostengine.modules.recorder.tracks import Track
from hostengine.rules import Incident

SAVE_S = 30  # Between two writes of a running recording, and two tries of a disk that has failed.
STORED_S = 1
SERIAL = named("SERIAL")
NO_ANSWER = "no_answer"  # Health's rule for a lost or hung GPU.


class Peers(NamedTuple):
    on: Callable[[Entity, float], Sequence[Occupant] | Missing]
    state_of: Callable[[Entity], object]
    incident: Callable[[object], Incident | None]  # By its id.
    is_gap: Callable[[Incident], bool]  # It only says that something could not be judged.
    diagnostic: Callable[[int], types.Diagnostic | None]
    slots_in_repair: Callable[[int], Iterable[str]]


class Recorder(Module):
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._node = engine.node
        self._peers = peers
        self.archive = Archive(Files(engine.state_writer.database.path.with_name("recordings")), self._tell)
        self._tracks: dict[str, Track] = {}  # By bus id.
        self._open: dict[tuple[Track | Entity | None, bool], OpenRecording] = {}  # By subject, and whether a drill.
        self._save_at = 0.0
        self._is_saving = False

    async def stored(self) -> None:
        """Wait, briefly, so that what a client has seen outlasts a kill."""
        await self._engine.until(lambda: not self._is_saving, STORED_S)

    async def read(self, number: int) -> StoredRecording:
        running = next((each for each in self._open.values() if each.entry["id"] == number), None)
        fresher = running.snapshot(self._tracks.values(), time.monotonic()) if running else None
        return await self.archive.read(number, fresher)

    async def save(self) -> None:
        """For a stopping engine."""
        for recording in self._open.values():
            if recording.entry["id"] in self.archive.headings:
                self._put(recording, time.monotonic())
        await self.archive.save()

    def on_event(self, notice: Notice, now: float) -> None:
        kind, data = notice.kind, notice.data
        if kind == "health_incident":
            self._on_incident(notice, now)
        elif kind in ("gpu_lost", "gpu_hung"):
            self._on_lost(notice, now)
        elif kind in ("gpu_reset", "gpu_reset_failed"):
            uuid = notice.uuid or self._node.occupant(str(data["pci_bus_id"]))
            self._note(uuid, "reset", "done" if kind == "gpu_reset" else "failed", notice.message)
        elif kind in ("repair_done", "repair_failed", "repair_cancelled") and not data["dry_run"]:
            for bus_id in self._peers.slots_in_repair(int(data["repair"] or 0)):
                self._note(self._node.occupant(bus_id), "repair", kind.removeprefix("repair_"), notice.message)
        elif kind.startswith("diagnostic_") and data.get("state") in ("passed", "failed", "stopped"):
            self._on_diagnostic(int(data["diagnostic"] or 0))
        else:
            return
        self._save_soon()

    def evaluate(self, now: float) -> None:
        self._follow(now)
        is_due = now >= self._save_at
        for subject, recording in list(self._open.items()):
            recording.take_lines(self._engine.kernel_log.recent)
            if now >= recording.end:
                recording.entry["state"] = "complete"
                del self._open[subject]
            if (is_due or now >= recording.end) and recording.entry["id"] in self.archive.headings:
                self._put(recording, now)
        if is_due:
            self._save_at = now + SAVE_S
            for track in self._tracks.values():
                starts = (each.start for each in self._open.values() if each.track in (track, None))
                track.drop_before(min([now - BEFORE_S, *starts]))
        if is_due or not self.archive.error:
            self._save_soon()

    def _follow(self, now: float) -> None:
        for gpu in self._node.inventory.attached:
            track = self._tracks.get(gpu.binding.bus_id)
            if not track or (gpu.uuid and gpu.uuid != track.uuid):
                track = self._new_track(gpu, now)
            track.gpu = gpu
        for track in self._tracks.values():
            gpu = track.gpu
            if not gpu.is_attached or gpu.binding.bus_id != track.bus_id:
                track.copy_from({}, State.DETACHED, now)
                track.set_occupants((), now)
                track.occupants_from = None
                continue
            entity = gpu.entity
            cached = self._node.cache.of(entity)
            track.copy_from(cached, gpu.state, now)
            if not track.serial and SERIAL in cached and not isinstance(cached[SERIAL].value, Missing):
                track.serial = str(cached[SERIAL].value)
                self._note_card(track)
            facts = self._peers.state_of(entity)
            if facts is not track.occupants_from and not isinstance(on := self._peers.on(entity, now), Missing):
                track.occupants_from = facts
                track.set_occupants(on, now)

    def _new_track(self, gpu: Gpu, now: float) -> Track:
        if before := self._tracks.get(gpu.binding.bus_id):
            before.copy_from({}, State.DETACHED, now)
        track = self._tracks[gpu.binding.bus_id] = Track(gpu)
        track.uuid = gpu.uuid or self._node.occupant(track.bus_id)
        self._note_card(track)
        self.archive.cards.drop_oldest([each.uuid for each in self._tracks.values()])
        return track

    def _note_card(self, track: Track) -> None:
        if track.uuid:
            slot = types.CardSlot(host=self._engine.about.hostname, pci_bus_id=track.bus_id, since=time.time())
            name = track.gpu.identity.name if track.gpu.identity else None
            self.archive.cards.seen(track.uuid, track.serial, name, slot)

    def _on_incident(self, notice: Notice, now: float) -> None:
        data = notice.data
        found = self._peers.incident(data["incident"])
        # The same incident is raised again after a restart or an attach, and keeps the time at which it began.
        key = f"{data['incident']} {data['severity']} {data['since'] or now}"
        if not found or self._is_recorded(key):
            return
        self._follow(now)
        entity = found.entity
        bus_id = found.subject if entity is None else entity.root.key if entity.root.kind == GPU else None
        severity: Literal["warning", "failure"] = "failure" if data["severity"] == "failure" else "warning"
        incident = types.RecordedIncident(
            id=str(data["incident"]),
            time=self._unix(now),
            severity=severity,
            message=found.message,
            action=found.action,
        )
        track = self._tracks.get(bus_id or "")
        fault = None if found.is_injected or self._peers.is_gap(found) else found.rule
        self._record(track or entity, incident, fault, key, notice, now)

    def _on_lost(self, notice: Notice, now: float) -> None:
        """Also where nothing watches its health."""
        self._follow(now)
        track = self._tracks.get(notice.entity.key if notice.entity else "")
        if not track:
            return
        key = f"{notice.gpu}:{NO_ANSWER} {self._node.binding_id(track.gpu.binding)}"
        if track.fields or not self._is_recorded(key):  # Without samples, it was lost before this engine started.
            incident = types.RecordedIncident(
                id=f"{notice.gpu}:{NO_ANSWER}",
                time=self._unix(now),
                severity="failure",
                message=notice.message,
                action="Drain the node. If the GPU does not come back, reset it or reboot",
            )
            self._record(track, incident, NO_ANSWER, key, notice, now)

    def _record(
        self,
        subject: Track | Entity | None,
        incident: types.RecordedIncident,
        fault: str | None,
        key: str,
        notice: Notice,
        now: float,
    ) -> None:
        """`fault` is the name under which it counts against the card, if it does."""
        archive = self.archive
        is_drill = bool(notice.data.get("injected"))
        track = subject if isinstance(subject, Track) else None
        recording = self._open.get((subject, is_drill))
        if not recording:
            archive.last_id += 1
            description = self._node.describe(subject) if isinstance(subject, Entity) else None
            recording = OpenRecording(archive.last_id, incident, is_drill, description, track, now)
            self._open[subject, is_drill] = recording
        is_new = recording.add(incident, key, now)
        if track:
            track.add_passing(notice.tenants, now)
            if is_new and fault:
                self._note(track.uuid, "fault", fault, incident["message"], recording.entry["id"])
        self._put(recording, now)

    def _on_diagnostic(self, number: int) -> None:
        if diagnostic := self._peers.diagnostic(number):
            for device in diagnostic["devices"]:
                message = f"diagnostic {number}: {', '.join(diagnostic['tests'])}"
                self._note(device["uuid"], "diagnostic", outcome_of(diagnostic, device["id"]), message)

    def _note(self, uuid: str | None, kind: Kind, name: str, message: str, recording: int | None = None) -> None:
        event = types.CardEvent(time=time.time(), kind=kind, name=name, message=message, recording=recording)
        self.archive.cards.add(uuid, event)

    def _is_recorded(self, key: str) -> bool:
        return any(key in heading["keys"] for heading in self.archive.headings.values())

    def _put(self, recording: OpenRecording, now: float) -> None:
        recording.take_lines(self._engine.kernel_log.recent)
        self.archive.put(recording.heading, recording.snapshot(self._tracks.values(), now))

    def _save_soon(self) -> None:
        if self.archive.has_news and not self._is_saving and not self._engine.is_stopping:
            self._is_saving = True
            self._engine.spawn(self._save(), self.part)

    async def _save(self) -> None:
        try:
            await self.archive.save()
        finally:
            self._is_saving = False

    def _unix(self, now: float) -> float:
        return now + self._node.clock_offset

    def _tell(self, trouble: str) -> None:
        self._node.notices.append(Notice("recorder_failed", f"the flight recorder: {trouble}"))
