"""The table of bounds in docs/hotplug.md. Each is something that may be so for a while, and no longer."""

from tests.core.bench import bus
from tests.model.model.gpus import TEMP

SETTLE_S = 15  # A retry within 10 s, and 4 s for a call to count as hung.
ADMIT_S = 20  # For a driver that fails: 8 s of silence, and 8 s for its process to count as stuck.
TRUE_STATES = {None: "ok", "lost": "lost", "crash": "lost", "hang": "hung"}


class Bounds:
    def __init__(self, rig, model):
        self._rig, self._model = rig, model
        self._since = {}
        self._troubled_at = rig.now
        self._faulty_at = {}
        self._departures_at = {}

    def check(self, other_lapses):
        """A lapse is its limit, its name and its circumstances. With other circumstances its time begins anew."""
        now = self._rig.now
        self._since = {lapse: self._since.get(lapse, now) for lapse in (*self._lapses(), *other_lapses)}
        for (limit_s, what, *circumstances), since in self._since.items():
            assert now - since <= limit_s, f"for more than {limit_s} s, {what}: {circumstances}"

    def _lapses(self):
        rig, model = self._rig, self._model
        for slot, card in rig.cards.items():
            if card.leaving and slot not in rig.jobs and not rig.immortal.intersection(rig.holders(slot)):
                yield 3, "the engine blocks an unbind", slot
            if card.fault:
                self._faulty_at[card.inode] = rig.now
        for session in rig.silent:
            if session.stopped_at is None:
                yield 15, "a silent process is kept", session.started_at
        if rig.supervisor.is_suspended and not rig.immortal:
            yield 5, "a reset keeps the driver closed", rig.hotplugs
        may_attach = rig.module == "live" and not model.is_detach_requested and not rig.supervisor.is_suspended
        if may_attach and not rig.supervisor.main:
            yield 10, "no attach is tried", rig.supervisor.starts, rig.departures, rig.killed_at

        for gpu in model.attached:
            if gpu.state == "ok":
                yield (
                    ADMIT_S,
                    "a GPU is ok without a reading",
                    gpu.id,
                    model.last(gpu, TEMP),
                    rig.hotplugs,
                    rig.killed_at,
                )
        if may_attach and model.driver == "attached" and not any(s.version for s in rig.supervisor.sessions):
            yield ADMIT_S, "the driver is attached without NVML", rig.hotplugs, rig.killed_at
        if may_attach and rig.supervisor.status.reason == "starting":
            yield ADMIT_S, "the engine is starting", rig.hotplugs, rig.killed_at

        # The rest is promised of a driver that works, and starts as quickly as it does in persistence mode.
        is_slow = rig.init_s > 1 or (rig.has_windows and self._only_hung_gpus_are_left())
        if may_attach and not (rig.init_error or is_slow or rig.silent or rig.immortal):
            yield from self._lapses_with_a_sound_driver()
        else:
            self._troubled_at = rig.now

    def _only_hung_gpus_are_left(self):
        """In a short window, that looks the same as a driver that is slow to open them."""
        faults = {card.fault for card in self._rig.cards.values() if card.inode is not None}
        return "hang" in faults and None not in faults

    def _lapses_with_a_sound_driver(self):
        rig, model = self._rig, self._model
        calm = (rig.hotplugs, rig.killed_at)
        if model.driver != "attached":
            yield SETTLE_S, "a sound driver is not attached", calm
        for slot, card in rig.cards.items():
            if card.inode is None:
                continue
            gpu = model.in_slot(bus(slot))
            # A window is too short to tell that a GPU which is already lost has begun to hang.
            is_excused = gpu and (gpu.state, card.fault) == ("lost", "hang") and rig.has_windows
            if not (gpu and gpu.state == TRUE_STATES[card.fault]) and not is_excused:
                yield SETTLE_S, "a GPU's state is untrue", slot, card.fault, calm
            if card.fault:
                yield 10, "a sick GPU is not tried", slot, card.opened, gpu and gpu.state, calm
            elif gpu and gpu.stay == card.inode and (last := model.last(gpu, TEMP)):
                yield from self._lapses_of_a_sibling(gpu, last.time)

    def _lapses_of_a_sibling(self, gpu, read_at):
        rig = self._rig
        if read_at > max(self._troubled_at, rig.crashed_at, self._faulty_at.get(gpu.stay, 0)):
            assert gpu.state == "ok", "a sound GPU is blamed"
            # Each unbind must end the driver process, so a run of them can outlast any bound.
            departures = rig.departures - self._departures_at.setdefault(read_at, rig.departures)
            yield 5, "a sibling is not read", gpu.id, read_at, max(1, departures)
