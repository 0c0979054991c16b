"""Counts each XID once, whichever of NVML and the kernel log tells of it, and journals it."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core.cache import Cache
from hostengine.core.entity import State
from hostengine.core.fields import XID, Missing, Value
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu, Inventory
from hostengine.core.kernel_lines import LogAccess
from hostengine.core.notices import Notice
from hostengine.core.xids import FOLLOW_ONS, Meaning, OpenFault, Raised, Sighting, card_notice, xid_notice

DUPLICATE_S = 10  # The longest that NVML and the kernel log are taken to be apart.
JOB_S = 2  # After that, the next job may have the GPU.
ID_WAIT_S = 120  # For a card to get its id.
BACKLOG = 10_000
MAX_WAITING = 1000  # Of one kind. Any more are only counted, so that a flood pushes out no other kind.
# One job can raise thousands, which must not push all else out of the journal.
BURST_EVENTS = 10
BURST_S = 60
LATE_LOG_S = 3600  # A log that could not be read for a while has lines about XIDs that NVML has long announced.

XidKind = tuple[str, int, str]  # The bus id, the code and the severity.


@dataclass
class TrackedXid:
    """One XID, from its first sighting until it is counted and the other source has had its time."""

    sighting: Sighting
    heard_at: float
    duplicate_until: float  # The other source may tell of it until then.
    times: int = 1
    awaited: Binding | None = None  # It waits for this one's attach.
    raised: Raised | None = None  # Once it is counted.
    notice: Notice | None = None  # If it is journalled.


class LatestXid(NamedTuple):
    code: int
    time: float


class XidCounter:
    def __init__(
        self,
        inventory: Inventory,
        cache: Cache,
        notices: list[Notice],
        job_on: Callable[[Gpu], str | None],
    ) -> None:
        self.counts: Counter[tuple[Gpu, int]] = Counter()
        self.latest: dict[Gpu, LatestXid] = {}  # Since its attach. A follow-on XID does not replace its cause.
        self.waiting: deque[TrackedXid] = deque()
        self.revisions: list[tuple[Notice, Notice]] = []  # For the engine to take: an event, and its fuller form.
        self.log_access = LogAccess()
        self._restored: list[OpenFault] = []  # Until their GPUs attach.
        self._inventory = inventory
        self._cache = cache
        self._notices = notices
        self._job_on = job_on
        self._bound: dict[str, Binding] = {}
        self._unmatched: dict[tuple[str, int, str], deque[TrackedXid]] = {}
        self._waiting_by_kind: dict[XidKind, list[TrackedXid]] = {}
        self._revised: list[Raised] = []
        self._bursts: dict[XidKind, tuple[float, int]] = {}  # When each began, and how many it has had.
        self._meanings: dict[tuple[str, int | None], Meaning] = {}  # Of each card's latest XID of a code.

    def add(self, sighting: Sighting, now: float) -> None:
        """Neither source has every XID, and they share no serial number. So duplicates are matched by their time."""
        is_logged = sighting.source == "kernel_log"
        time = sighting.time if is_logged else now  # An old line of the log must not match a new XID from NVML.
        others = self._unmatched.get((sighting.bus_id, sighting.code, "nvml" if is_logged else "kernel_log"))
        while others and others[0].duplicate_until < time:
            others.popleft()
        if others and others[0].sighting.time <= time + DUPLICATE_S:
            self._join(others.popleft(), sighting, now)
            return
        tracked = TrackedXid(sighting, now, duplicate_until=time + DUPLICATE_S)
        key = (sighting.bus_id, sighting.code, sighting.source)
        self._unmatched.setdefault(key, deque(maxlen=BACKLOG)).append(tracked)
        alike = self._waiting_by_kind.setdefault(_kind(sighting), [])
        if len(alike) < MAX_WAITING:
            alike.append(tracked)
            self.waiting.append(tracked)
        else:
            alike[-1].times += 1

    def set_bound(self, bound: Iterable[Binding]) -> None:
        self._bound = {binding.bus_id: binding for binding in bound}

    def restore(self, faults: Iterable[OpenFault]) -> None:
        """An XID whose incident has outlasted a restart is still counted, from when its GPU attaches."""
        self._restored = list(faults)

    def resume(self, gpus: Mapping[str, Gpu]) -> None:
        """Given the attached GPUs by the ids of their bindings."""
        for fault in self._restored:
            if fault.xid and fault.binding_id in gpus:
                self.counts[gpus[fault.binding_id], fault.xid] += fault.times
        self._restored = [fault for fault in self._restored if fault.binding_id not in gpus]

    def shown(self, gpu: Gpu, faults: Iterable[OpenFault], cached: Value) -> Value:
        """The gravest open XID, or else the latest, or else 0 if one would have been heard."""
        ranked = [(fault.is_fatal, fault.xid not in FOLLOW_ONS, fault.last, fault.xid) for fault in faults if fault.xid]
        if ranked:
            return max(ranked)[-1]
        if gpu in self.latest:
            return self.latest[gpu].code
        if gpu.state is not State.OK:
            return Missing(gpu.state) if gpu.is_attached else Missing.NO_SAMPLE
        is_announced = not isinstance(cached, Missing) or cached is Missing.NO_SAMPLE
        return 0 if is_announced or not self.log_access.error else cached

    def fatal_waiting(self, bus_id: str) -> list[Sighting]:
        """The first of each code."""
        firsts = (waiting[0].sighting for waiting in self._waiting_by_kind.values())
        return [sighting for sighting in firsts if sighting.bus_id == bus_id and sighting.meaning.is_fatal]

    def excuse_pause(self, seconds: float) -> None:
        for unmatched in self._unmatched.values():
            for tracked in unmatched:
                tracked.duplicate_until += seconds

    def count(self, attaching: Container[str], now: float) -> list[Raised]:
        """An XID from a card that is about to attach waits for that."""
        self._end_bursts(now)
        self._forget_unmatched(now)
        self._waiting_by_kind = {}
        alike: dict[object, Raised] = {}
        for _ in range(len(self.waiting)):
            tracked = self.waiting.popleft()
            bus_id = tracked.sighting.bus_id
            gpu = self._inventory.in_slot(bus_id)
            is_outdated = tracked.awaited not in (None, self._bound.get(bus_id))
            may_wait = bus_id in attaching and not is_outdated and now - tracked.heard_at < ID_WAIT_S
            if may_wait and not (gpu and gpu.is_attached):
                tracked.awaited = self._bound.get(bus_id)
                self.waiting.append(tracked)
                self._waiting_by_kind.setdefault(_kind(tracked.sighting), []).append(tracked)
                continue
            raised = Raised(gpu, self._with_job(tracked.sighting, gpu, now), tracked.times, is_outdated)
            tracked.raised = raised
            self._count(raised, now)
            tracked.notice = self._journal(raised, now)
            # The last of its kind decides the order, as XID 162 ends only an XID 163 that came before it.
            key = _merge_key(raised)
            earlier = alike.pop(key, None)
            alike[key] = raised._replace(times=earlier.times + raised.times) if earlier else raised
        revised = self._revised
        self._revised = []
        return [*revised, *alike.values()]

    def _join(self, tracked: TrackedXid, duplicate: Sighting, now: float) -> None:
        first = tracked.raised.sighting if tracked.raised else tracked.sighting
        if duplicate.source == "kernel_log":
            logged = duplicate
            announced = first
        else:
            logged = first
            announced = duplicate
        tracked.sighting = logged._replace(
            time=first.time,
            instance=announced.instance if logged.instance is None else logged.instance,
            culprit=logged.culprit._replace(job=logged.culprit.job or announced.culprit.job),
        )
        if not tracked.raised or tracked.sighting == first:
            return
        self._meanings[first.bus_id, first.code] = tracked.sighting.meaning
        self._revised.append(tracked.raised._replace(sighting=tracked.sighting, times=0))
        if tracked.notice:
            self.revisions.append(
                (tracked.notice, self._notice(tracked.raised.gpu, tracked.sighting, tracked.heard_at))
            )

    def _with_job(self, sighting: Sighting, gpu: Gpu | None, now: float) -> Sighting:
        """If the process gave no job's id, or only a SLUID, blame the job that has the GPU, unless the XID is old."""
        named = sighting.culprit.job
        if not gpu or (named and named.isdecimal()) or now - sighting.time > JOB_S:
            return sighting
        return sighting._replace(culprit=sighting.culprit._replace(job=self._job_on(gpu) or named))

    def _count(self, raised: Raised, now: float) -> None:
        gpu = raised.gpu
        sighting = raised.sighting
        if not gpu:
            return
        self.counts[gpu, sighting.code] += raised.times
        self._cache.record(gpu.entity, now, {XID.id: XID.convert(sighting.code)})
        before = self.latest.get(gpu)
        follows = before and sighting.code in FOLLOW_ONS and sighting.time - before.time < DUPLICATE_S
        if gpu.is_attached and not follows:
            self.latest[gpu] = LatestXid(sighting.code, sighting.time)

    def _journal(self, raised: Raised, now: float) -> Notice | None:
        sighting = raised.sighting
        self._meanings[sighting.bus_id, sighting.code] = sighting.meaning
        burst = _kind(sighting)
        began, count = self._bursts.get(burst, (now, 0))
        self._bursts[burst] = (began, count + raised.times)
        if count >= BURST_EVENTS:
            return None
        notice = self._notice(raised.gpu, sighting, now)
        self._notices.append(notice)
        return notice

    def _notice(self, gpu: Gpu | None, sighting: Sighting, now: float) -> Notice:
        return xid_notice(gpu, sighting, now, self._meanings.get((sighting.bus_id, sighting.cause)))

    def _forget_unmatched(self, now: float) -> None:
        for (bus_id, code, source), unmatched in list(self._unmatched.items()):
            extra_s = LATE_LOG_S if source == "nvml" else 0
            while unmatched and unmatched[0].duplicate_until + extra_s < now:
                unmatched.popleft()
            if not unmatched:
                del self._unmatched[bus_id, code, source]

    def _end_bursts(self, now: float) -> None:
        for burst in [burst for burst, (began, _) in self._bursts.items() if now - began >= BURST_S]:
            bus_id, code, _ = burst
            more = self._bursts.pop(burst)[1] - BURST_EVENTS
            if more > 0:
                gpu = self._inventory.in_slot(bus_id)
                text = f"raised XID {code} another {more} times in {BURST_S} s"
                self._notices.append(card_notice(gpu, bus_id, "xid_repeated", text, {"xid": code, "count": more}))


def _kind(sighting: Sighting) -> XidKind:
    return sighting.bus_id, sighting.code, sighting.meaning.severity


def _merge_key(raised: Raised) -> object:
    """XIDs with the same key reach the modules as one. Their lines cannot be the key, as each differs."""
    sighting = raised.sighting
    place = (sighting.bus_id, sighting.instance, raised.is_outdated)
    return place, sighting.time // 1, sighting.code, sighting.meaning, sighting.cause
