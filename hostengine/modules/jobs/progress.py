"""Reads each GPU's load once for all of its jobs, has them judged, and warns of stalls and stragglers.

The warnings are events and series. They are no health incidents, so nothing is repaired, refused or failed for them.
"""

from collections.abc import Collection, Iterator, Mapping

from hostengine.core.entity import State
from hostengine.core.fields import Missing, find_field, named
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import LINKS
from hostengine.modules.jobs.figures import GAUGES
from hostengine.modules.jobs.judge import STALL, STRAGGLER, Key
from hostengine.modules.jobs.recorder import Recorder
from hostengine.modules.jobs.rules import DELIBERATE, Activity, Load, Reading, load_of
from hostengine.modules.jobs.stored import Finding

WINDOW_S = 10
UNSEEN = Load(None, Activity.UNKNOWN, None)

BUSY = GAUGES["sm_percent"]
LIMIT = named("POWER_MGMT_LIMIT")
CLOCK_EVENTS = named("CLOCKS_EVENT_REASONS")
PCIE_BYTES = (GAUGES["pcie_tx_bytes_s"], GAUGES["pcie_rx_bytes_s"])
NVLINK_BYTES = tuple(find_field(f"DCGM_FI_PROF_NVLINK_{way}_BYTES").id for way in ("TX", "RX"))
# For cards without profiling fields. They are slow to read, so only a GPU that seems to wait is asked.
PCIE_KB = (named("PCIE_TX_THROUGHPUT"), named("PCIE_RX_THROUGHPUT"))
NVLINK_MB = (named("NVLINK_THROUGHPUT_TOTAL"),)


class Progress:
    def __init__(self, node: Node) -> None:
        self.warnings: dict[Key, Finding] = {}
        self._node = node
        self._readings: dict[str, dict[float, Reading]] = {}  # By UUID and the time of the sample.
        self._window_start: float | None = None
        self._suspects: set[str] = set()

    def required_watches(self, gpus: Collection[Gpu], interval_s: float) -> Iterator[LiveWatch]:
        yield LiveWatch((LIMIT, CLOCK_EVENTS, *NVLINK_BYTES), interval_s, entities=tuple(gpu.entity for gpu in gpus))
        suspects = tuple(gpu.entity for gpu in gpus if gpu.uuid in self._suspects)
        yield LiveWatch((*PCIE_KB, *NVLINK_MB), interval_s, entities=suspects)
        yield LiveWatch((LINKS.id,), WINDOW_S, entities=suspects)

    def evaluate(self, gpus: Mapping[str, Gpu], jobs: Collection[Recorder], now: float) -> None:
        """`gpus` are the attached ones that have a job, by UUID."""
        for uuid, gpu in gpus.items():
            readings = self._readings.setdefault(uuid, {})
            at = self._node.sampled_at(gpu.entity, BUSY)
            if gpu.state is State.OK and at not in readings:
                readings[at] = self._read(gpu, now)
        # A much longer window means that the engine was paused, and its readings do not stand for that time.
        if self._window_start is None or not jobs or now - self._window_start > 3 * WINDOW_S:
            self._start_window(now if jobs else None)
        elif now - self._window_start >= WINDOW_S:
            self._judge(gpus, jobs, self._window_start, now)
            self._start_window(now)
            self.update_warnings(jobs)

    def update_warnings(self, jobs: Collection[Recorder]) -> None:
        """One for each GPU and kind, however many jobs have it. It names no job, since anyone may read it."""
        current = {
            key: finding
            for job in jobs
            for key, finding in job.judge.open.items()
            if finding.kind in (STALL, STRAGGLER) and finding.cause not in DELIBERATE
        }
        for key, old in self.warnings.items():
            if key not in current:
                self._tell(key, f"job_{old.kind}_cleared", f"no longer shows a {old.kind}", old.cause)
        for key, new in current.items():
            if key not in self.warnings:
                self._tell(key, f"job_{new.kind}", f"shows a {new.kind}: it {new.message}", new.cause)
        self.warnings = current

    def _tell(self, key: Key, kind: str, text: str, cause: str) -> None:
        _, uuid = key
        gpu = self._node.inventory.with_uuid(uuid)
        data = {"cause": cause}
        self._node.notices.append(
            gpu.notice(kind, text, **data) if gpu else Notice(kind, f"{uuid} {text}", uuid=uuid, data=data)
        )

    def _start_window(self, now: float | None) -> None:
        self._window_start = now
        self._readings = {}
        if now is None:
            self._suspects = set()

    def _judge(self, gpus: Mapping[str, Gpu], jobs: Collection[Recorder], start: float, end: float) -> None:
        loads = {
            uuid: load_of(gpu.identity.name if gpu.identity else None, list(self._readings[uuid].values()))
            for uuid, gpu in gpus.items()
        }
        for job in jobs:
            if job.since <= start:
                own = {uuid: loads.get(uuid, UNSEEN) for uuid in job.gpus}
                job.judge.take(own, start + job.clock_offset, end + job.clock_offset)
        suspects = {
            uuid
            for uuid, load in loads.items()
            if load.activity is Activity.MAYBE_WAITING or (load.activity is Activity.WAITING and uuid in self._suspects)
        }
        if suspects != self._suspects:
            self._suspects = suspects
            self._node.refresh()

    def _read(self, gpu: Gpu, now: float) -> Reading:
        def total(*fields: int, scale: float = 1) -> float | None:
            values = [self._node.latest(gpu.entity, field, now) for field in fields]
            numbers = [value for value in values if isinstance(value, int | float)]
            return scale * sum(numbers) if len(numbers) == len(fields) else None

        pcie = total(*PCIE_BYTES)
        if pcie is None:
            pcie = total(*PCIE_KB, scale=1e3)
        nvlink = total(*NVLINK_BYTES)
        if nvlink is None:
            nvlink = total(*NVLINK_MB, scale=1e6)
        if nvlink is None and self._has_no_nvlink(gpu, now):
            nvlink = 0
        events = total(CLOCK_EVENTS)
        return Reading(
            busy_percent=total(BUSY),
            memory_percent=total(GAUGES["memory_percent"]),
            power_w=total(GAUGES["power_w"]),
            limit_w=total(LIMIT),
            clock_mhz=total(GAUGES["sm_clock_mhz"]),
            clock_events=None if events is None else int(events),
            traffic_bytes_s=None if pcie is None or nvlink is None else pcie + nvlink,
        )

    def _has_no_nvlink(self, gpu: Gpu, now: float) -> bool:
        links = self._node.record(gpu.entity, LINKS, now)
        if isinstance(links, Missing):
            return links is Missing.NOT_SUPPORTED
        return not any(link.is_up for link in links)
