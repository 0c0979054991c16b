"""What happens on a simulated card: its faults, its settings and its jobs."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hostengine.core.xids import meaning
from hostengine.sim import SimulationError
from hostengine.sim.kernel import Kernel
from hostengine.sim.presets import MODELS
from hostengine.sim.world import CONTROL_NODE

MAX_XIDS = 1000
UNKNOWN_PID = "'<unknown>'"


class Cards(Kernel):
    def set_fault(self, slot: int, fault: str | None) -> None:
        with self._changing() as world:
            world.bound_card(slot).fault = fault

    def heal(self, slot: int) -> None:
        with self._changing() as world:
            card = world.bound_card(slot)
            card.fault = None
            card.faults = {}
            self._place_node(card)

    def set_value(self, slot: int, fault: str, value: int) -> None:
        with self._changing() as world:
            card = world.card(slot)
            if fault == "ecc_storm":
                card.faults["sbe"] = card.corrected_errors
                card.storm_at = time.monotonic()
            if fault == "stalled":
                card.stalled_at = time.monotonic()
            card.faults[fault] = value
            if fault == "out_of_reach" and card.minor is not None:
                self._place_node(card)

    def raise_xid(
        self,
        slot: int,
        code: int,
        only: str | None = None,
        pid: int | None = None,
        program: str | None = None,
        detail: str = "simulated",
    ) -> None:
        """In the kernel's log and through NVML, or in only one of them."""
        with self._changing() as world:
            card = world.bound_card(slot)
            if meaning(code).severity == "failure":
                card.faults["recovery_action"] = 1
            if only != "nvml":
                process = f"pid={pid or UNKNOWN_PID}, name={program or '<unknown>'}"
                self._log(world, f"NVRM: Xid (PCI:{card.address[:-2]}): {code}, {process}, {detail}")
            if only != "kernel-log":
                world.xids_raised += 1
                world.xids = [*world.xids, (world.xids_raised, card.uuid, code)][-MAX_XIDS:]

    def reset(self, slot: int) -> None:
        with self._changing() as world:
            card = world.bound_card(slot)
            if self.is_held(card.node):
                raise SimulationError("the GPU is in use: end any job, and run `dcgmi_py set --detach-driver`")
            card.reset()

    def configure(self, slot: int, settings: dict[str, int]) -> None:
        with self._changing() as world:
            world.bound_card(slot).settings |= settings

    def forget_idle_settings(self) -> None:
        """Without persistence mode, a GPU shuts down whenever it has no client."""
        with self._changing() as world:
            for card in world.cards:
                if card.minor is not None and not world.is_persistent_on(card) and not self.is_held(card.node):
                    card.forget_settings()

    def set_layout(self, slot: int, layout: list[tuple[str, int]] | None) -> None:
        with self._changing() as world:
            card = world.bound_card(slot)
            if recorded := self.recorded(card):
                has_mig = recorded.text("mig_mode/current_mig") in ("Enabled", "Disabled")
            else:
                has_mig = "mig" in MODELS[card.model].features
            if not has_mig:
                raise SimulationError(f"the card in slot {slot} has no MIG")
            card.mig = layout
            card.note_change("mig")

    def set_persistent(self, is_persistent: bool) -> None:
        with self._changing() as world:
            world.is_persistent = is_persistent
            for card in world.cards:
                card.persistence = None
                card.note_change("persistence")

    def set_card_persistent(self, slot: int, is_persistent: bool) -> None:
        with self._changing() as world:
            card = world.bound_card(slot)
            card.persistence = is_persistent
            card.note_change("persistence")

    @contextmanager
    def job(self, slot: int, is_heavy: bool = False) -> Iterator[None]:
        """Hold a GPU open, as a CUDA program does."""
        with open(self.root / CONTROL_NODE) as control, open(self.root / self.world.bound_card(slot).node) as node:
            fcntl.flock(control, fcntl.LOCK_SH)
            fcntl.flock(node, fcntl.LOCK_SH)
            self._list_process(slot, is_running=True, is_heavy=is_heavy)
            try:
                yield
            finally:
                self._list_process(slot, is_running=False)

    def _list_process(self, slot: int, is_running: bool, is_heavy: bool = False) -> None:
        with self._changing() as world:
            self._tree.show_own_process()
            for card in world.cards:
                if card.slot != slot:
                    continue
                card.pids = [pid for pid in card.pids if pid != os.getpid() and os.path.exists(f"/proc/{pid}")]
                if is_running:
                    card.pids.append(os.getpid())
                if is_heavy:
                    card.heavy_pid = os.getpid()
