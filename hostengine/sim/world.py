"""The simulated machine's state: one JSON file, which its commands replace and its NVML reads."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hostengine.sim import SimulationError
from hostengine.sim.faults import TRANSIENT
from hostengine.sim.presets import DEFAULT_DRIVER

WORLD = "world.json"
KERNEL_LOG = "dev/kmsg"
COMMAND_LOG = "commands.log"  # What its systemctl and nvidia-smi were asked.
LIBRARY = "lib/libnvidia-ml.so.1"
CONTROL_NODE = "dev/nvidiactl"
RECORDING = "recording.xml"
RECORDED = "recorded"  # The model of a card that is replayed from it.
MAX_SLOTS = 32


@dataclass
class SimulatedCard:
    slot: int
    uuid: str
    model: str
    minor: int | None = None  # Set while the nvidia driver has it, which includes a waiting unbind.
    leaving: bool = False
    fault: str | None = None  # lost, hang or crash.
    faults: dict[str, int] = field(default_factory=dict)
    settings: dict[str, int] = field(default_factory=dict)  # Those that have been changed.
    ecc: int = 1
    mig: list[tuple[str, int]] | None = None  # Each GPU instance's profile and compute instances. None if it is off.
    pids: list[int] = field(default_factory=list)
    heavy_pid: int | None = None  # It loads the card fully for as long as it lives.
    storm_at: float = 0  # Monotonic: since when `ecc_storm` has had its rate.
    stalled_at: float = 0  # Monotonic: when the fault `stalled` was last set.
    energy: tuple[float, float] = (0, 0)  # The uptime at the machine's last change, and the millijoules until then.
    persistence: bool | None = None  # Set for this card alone, until it is bound anew.
    fixed_address: str | None = None
    changed: list[str] = field(default_factory=list)  # Since a recording was made: ecc, mig, persistence and reset.

    @property
    def address(self) -> str:
        return self.fixed_address or f"0000:{0x18 + 7 * self.slot:02x}:00.0"

    @property
    def node(self) -> str:
        return f"dev/nvidia{self.minor}"

    @property
    def can_open(self) -> bool:
        return self.minor is not None and not self.faults.get("out_of_reach") and not self.faults.get("init_fails")

    @property
    def corrected_errors(self) -> int:
        storm_s = max(0, time.monotonic() - self.storm_at)
        return self.faults.get("sbe", 0) + int(self.faults.get("ecc_storm", 0) * storm_s)

    def note_change(self, what: str) -> None:
        self.changed = sorted({*self.changed, what})

    def reset(self) -> None:
        self.fault = None
        self.faults = {name: value for name, value in self.faults.items() if name not in TRANSIENT}
        if "ecc_pending" in self.settings:
            self.ecc = self.settings["ecc_pending"]
            self.note_change("ecc")
        self.settings = {}
        self.note_change("reset")

    def forget_settings(self) -> None:
        """All but the ECC mode, which is kept in the card's own memory."""
        self.settings = {name: value for name, value in self.settings.items() if name == "ecc_pending"}


@dataclass
class World:
    library: str | None = DEFAULT_DRIVER  # The installed version.
    module: str | None = None  # The loaded version.
    loaded_at: float = 0  # Monotonic: a GPU's counters do not follow the wall clock.
    init_s: float | None = 0  # How long nvmlInit takes. With None it hangs.
    is_persistent: bool = True
    is_root: bool = True  # As NVML sees its caller.
    lines_logged: int = 0
    links_made: int = 0
    xids_raised: int = 0
    xids: list[tuple[int, str, int]] = field(default_factory=list)  # The newest: number, UUID and code.
    cards: list[SimulatedCard] = field(default_factory=list)

    def card(self, slot: int) -> SimulatedCard:
        for card in self.cards:
            if card.slot == slot:
                return card
        raise SimulationError(f"there is no card in slot {slot}: `hostengine-sim status` lists them")

    def bound_card(self, slot: int) -> SimulatedCard:
        card = self.card(slot)
        if card.minor is None:
            raise SimulationError(f"the card in slot {slot} is not bound to nvidia")
        return card

    def is_persistent_on(self, card: SimulatedCard) -> bool:
        return self.is_persistent if card.persistence is None else card.persistence

    def restart_counters(self) -> None:
        self.loaded_at = time.monotonic()
        for card in self.cards:
            card.energy = (0, 0)

    @classmethod
    def load(cls, root: Path) -> "World":
        stored = json.loads((root / WORLD).read_text())
        stored["cards"] = [SimulatedCard(**card) for card in stored["cards"]]
        return cls(**stored)

    def save(self, root: Path) -> None:
        draft = root / f"{WORLD}.new"
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(root / WORLD)
