"""What an XID means, and the count of those that were raised."""

import csv
import pkgutil
from collections import Counter, deque
from collections.abc import Container, Iterable
from typing import NamedTuple

from hostengine.core.cache import Cache
from hostengine.core.fields import XID
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu, Inventory
from hostengine.core.states import Detail, Notice

TWIN_S = 10  # The longest that NVML and the kernel log are taken to be apart.
ID_WAIT_S = 120  # For a card to get its id.
BACKLOG = 10_000
BURST, BURST_S = 10, 60  # One job can raise thousands, which must not push all else out of the journal.


class Meaning(NamedTuple):
    name: str
    severity: str  # application, warning or failure.
    system: str
    advice: str


class Sighting(NamedTuple):
    bus_id: str
    time: float
    code: int
    source: str  # nvml, kernel_log or injected.
    instance: int | None = None  # NVML's id of the GPU instance.
    is_fatal: bool = False  # The log's line says so.


_TABLE = (pkgutil.get_data(__package__, "xids.csv") or b"").decode().splitlines()
MEANINGS = {int(code): Meaning(*rest) for codes, *rest in csv.reader(_TABLE[1:]) for code in codes.split()}
_UNKNOWN = Meaning(
    "Unlisted fault", "warning", "driver", "Read the kernel log, and look it up in NVIDIA's XID catalogue"
)


def meaning(code: int, is_fatal: bool = False) -> Meaning:
    found = MEANINGS.get(code, _UNKNOWN)
    return found._replace(severity="failure" if is_fatal else "warning") if found.severity == "as_logged" else found


def xid_notice(gpu: Gpu | None, sighting: Sighting, now: float) -> Notice:
    name, severity, _, advice = meaning(sighting.code, sighting.is_fatal)
    is_injected = sighting.source == "injected"
    text = f"raised XID {sighting.code}{' (injected)' * is_injected}: {name}"
    data: dict[str, Detail] = {"xid": sighting.code, "name": name, "severity": severity, "advice": advice}
    data |= {"source": sighting.source, "injected": is_injected, "age_s": round(max(0, now - sighting.time), 3)}
    return _notice(gpu, sighting.bus_id, "xid", text, data | {"gpu_instance": sighting.instance})


class Raised(NamedTuple):
    """One XID, or several that are alike and were counted together."""

    gpu: Gpu | None
    sighting: Sighting
    times: int = 1
    is_outdated: bool = False  # Its card was unbound while it waited, so it says nothing of the one there now.


class Xids:
    def __init__(self, inventory: Inventory, cache: Cache, notices: list[Notice]) -> None:
        self.counts: Counter[tuple[Gpu, int]] = Counter()
        # With when each was heard, and the binding whose attach it waits for.
        self.waiting: deque[tuple[Sighting, float, Binding | None]] = deque(maxlen=BACKLOG)
        self._bound: dict[str, Binding] = {}
        self._inventory, self._cache, self._notices = inventory, cache, notices
        self._unmatched: dict[tuple[str, int, str], deque[float]] = {}
        self._bursts: dict[tuple[str, int], tuple[float, int]] = {}  # When each began, and how many it has had.

    def hear(self, sighting: Sighting, now: float) -> None:
        """Neither source has every XID, and they share no number. So a sighting cancels one from the other source."""
        bus_id, time, code, source, *_ = sighting
        others = self._unmatched.get((bus_id, code, "kernel_log" if source == "nvml" else "nvml"))
        while others and others[0] < time - TWIN_S:
            others.popleft()
        if others and others[0] <= time + TWIN_S:
            others.popleft()
        else:
            self._unmatched.setdefault((bus_id, code, source), deque(maxlen=BACKLOG)).append(time)
            self.waiting.append((sighting, now, None))

    def follow(self, bound: Iterable[Binding]) -> None:
        self._bound = {binding.bus_id: binding for binding in bound}

    def count(self, attaching: Container[str], now: float) -> list[Raised]:
        """An XID from a card that is about to attach waits for that."""
        self._end_bursts(now)
        alike: dict[tuple[Sighting, bool], Raised] = {}
        for _ in range(len(self.waiting)):
            sighting, heard_at, awaited = self.waiting.popleft()
            gpu, binding = self._inventory.in_slot(sighting.bus_id), self._bound.get(sighting.bus_id)
            is_outdated = awaited not in (None, binding)
            may_wait = sighting.bus_id in attaching and not is_outdated and now - heard_at < ID_WAIT_S
            if may_wait and not (gpu and gpu.is_attached):
                self.waiting.append((sighting, heard_at, binding))
                continue
            if gpu:
                self.counts[gpu, sighting.code] += 1
                self._cache.record(gpu.binding, now, {XID.id: XID.convert(sighting.code)})
            began, count = self._bursts.get(burst := (sighting.bus_id, sighting.code), (now, 0))
            self._bursts[burst] = (began, count + 1)
            self._notices += [xid_notice(gpu, sighting, now)] if count < BURST else []
            key = (sighting._replace(time=sighting.time // 1), is_outdated)
            alike[key] = Raised(gpu, sighting, alike[key].times + 1 if key in alike else 1, is_outdated)
        return list(alike.values())

    def _end_bursts(self, now: float) -> None:
        for bus_id, code in [burst for burst, (began, _) in self._bursts.items() if now - began >= BURST_S]:
            more, gpu = self._bursts.pop((bus_id, code))[1] - BURST, self._inventory.in_slot(bus_id)
            text = f"raised XID {code} another {more} times in {BURST_S} s"
            self._notices += [_notice(gpu, bus_id, "xid_repeated", text, {"xid": code, "count": more})] * (more > 0)


def _notice(gpu: Gpu | None, bus_id: str, kind: str, text: str, data: dict[str, Detail]) -> Notice:
    data |= {"pci_bus_id": bus_id}
    return gpu.notice(kind, text, **data) if gpu else Notice(kind, f"the card at {bus_id} {text}", data=data)
