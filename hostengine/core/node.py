"""All that the engine knows, as one state machine: observations go in, and sessions, orders and notices come out."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import inf

from hostengine.core.cache import Cache
from hostengine.core.definitions import ALL_GPUS, Definitions
from hostengine.core.fields import FIELDS, XID, Kind, Missing, Value, field_ids
from hostengine.core.host import Binding, Host
from hostengine.core.inventory import Gpu, Inventory
from hostengine.core.messages import Entered, Heartbeat, Message, Orders, Readings, Xid
from hostengine.core.plan import Histories, LiveWatch, plan, plan_histories
from hostengine.core.problems import Problem, find_problems
from hostengine.core.sessions import Finding, Session
from hostengine.core.states import GpuState, Notice
from hostengine.core.supervisor import Supervisor

# The temperature shows a lost or hung GPU soon, however slow the other watches are. The rest is read once, so that
# it is still at hand then.
_ALWAYS = ("GPU_TEMP", "NAME", "UUID", "PCI_BUSID", "SERIAL", "VBIOS_VERSION")
PULSE = LiveWatch(field_ids(f"DCGM_FI_DEV_{name}" for name in _ALWAYS), interval_s=2)

Amendment = Callable[[Definitions], Definitions]


class Node:
    def __init__(self, definitions: Definitions, expected_gpus: int = 0) -> None:
        self.definitions = definitions
        self.expected_gpus = expected_gpus
        self.host = Host()
        self.live = [PULSE]
        self.is_attaching = False  # A requested attach is being tried. The stored latch goes only if it succeeds.
        self.notices: list[Notice] = []  # For the engine to take.
        self.amendments: list[Amendment] = []  # Made since the engine last began to store the definitions.
        self.supervisor = Supervisor(self.notices)
        self.inventory = Inventory(self.notices)
        self.cache = Cache()
        self.problems: list[Problem] = []
        self.xids: Counter[tuple[Gpu, int]] = Counter()
        self.lags: dict[Binding, float] = {}
        self.revision = 0  # Rises with every change that a reader could see.
        self._intervals: dict[Binding, dict[int, float]] = {}
        self._histories: Histories = {}
        self._uncounted_xids: list[tuple[Binding, Xid]] = []
        self._derived_from: object = None
        self._planned_from: object = None

    # Inputs. After any of them but a routine message, call `step`.

    def hear(self, session: Session, message: Message, now: float) -> bool:
        """Take in a message from a driver process. Returns whether it was routine."""
        routine = isinstance(message, Entered) or (isinstance(message, Heartbeat) and not message.stuck)
        if isinstance(message, Readings) and session is self.supervisor.main:
            binding = session.cards[message.bus_id]
            self.cache.record(binding, message.time, message.values)
            self.lags[binding] = message.lag
            self.revision += 1
            card = self.supervisor.cards.get(binding)
            routine = session.settled_at is not None and card is not None and card.finding.state is GpuState.OK
        elif isinstance(message, Xid) and session is self.supervisor.main:
            self._uncounted_xids.append((session.cards[message.bus_id], message))
        self.supervisor.hear(session, message, now)
        return routine

    def amend(self, amendment: Amendment) -> None:
        """Change the definitions in a way that cannot wait for the disk, or be refused."""
        self.definitions = amendment(self.definitions)
        self.amendments.append(amendment)

    def adopt(self, definitions: Definitions) -> None:
        """Take on definitions that have just been stored, and what was amended meanwhile."""
        for amendment in self.amendments:
            definitions = amendment(definitions)
        self.definitions = definitions

    def step(self, now: float) -> None:
        self.supervisor.step(self.host, self.keeps_off, now)
        findings = self.supervisor.findings
        driver = (self.keeps_off, self.supervisor.status, self.supervisor.starts)
        facts = (self.host, self.definitions, driver, findings, [*self.live])
        if facts != self._derived_from:
            self._derived_from = facts
            self.revision += 1
            self._update_gpus(findings)
            self._update_slots()
            self._update_plan()
            self._update_problems()
        if self._uncounted_xids:
            self._count_xids()

    # Outputs.

    @property
    def keeps_off(self) -> bool:
        """No NVML call may be made."""
        return self.definitions.is_latched and not self.is_attaching

    def orders(self, session: Session) -> Orders:
        cards = session.cards if session.version else {}
        return {bus_id: self._intervals.get(binding, {}) for bus_id, binding in cards.items()}

    @property
    def uuids(self) -> dict[Binding, str | None]:
        """Every bound card, with the UUID that its groups know it by."""
        return dict.fromkeys(self.host.bound) | {gpu.binding: gpu.uuid for gpu in self.inventory.attached}

    def members(self, group_id: int) -> list[Gpu]:
        """The attached GPUs of a group."""
        group = self.definitions.group(group_id)
        return [gpu for gpu in self.inventory.attached if group_id == ALL_GPUS or gpu.uuid in group.members]

    def pending(self, group_id: int) -> list[str]:
        """The UUIDs that a group keeps until an attach shows whether they are still there."""
        attached = {gpu.uuid for gpu in self.inventory.attached}
        return [uuid for uuid in self.definitions.group(group_id).members if uuid not in attached]

    def watched_by(self, watch: LiveWatch) -> list[Gpu]:
        if watch.gpus is not None:
            return [gpu for gpu in self.inventory.attached if gpu.id in watch.gpus]
        return self.members(watch.group) if self.definitions.has_group(watch.group) else []

    def latest(self, gpu: Gpu, field_id: int, now: float) -> Value:
        """The newest value of a field on an attached GPU, or why there is none."""
        series = self.cache.of(gpu.binding).get(field_id)
        value = series.latest(now) if series else Missing.NO_SAMPLE
        is_lasting = FIELDS[field_id].kind in (Kind.STATIC, Kind.EVENT) and value is not Missing.NO_SAMPLE
        return value if gpu.state is GpuState.OK or is_lasting else Missing(gpu.state)

    def samples(self, gpu: Gpu, field_id: int, now: float, after: float = -inf) -> list[tuple[float, Value]]:
        """One page of a field's history."""
        series = self.cache.of(gpu.binding).get(field_id)
        return series.after(after, now, limit=2000) if series and gpu.is_attached else []

    def has_read(self, gpus: Iterable[Gpu], fields: Iterable[int], now: float) -> bool:
        """Every one of these fields has been tried, on each GPU that answers."""
        readable = [field for field in fields if FIELDS[field].kind is not Kind.EVENT]
        healthy = (gpu for gpu in gpus if gpu.state is GpuState.OK)
        return all(self.latest(gpu, field, now) is not Missing.NO_SAMPLE for gpu in healthy for field in readable)

    def is_ready(self, now: float) -> bool:
        """Fresh samples arrive from at least one GPU."""
        healthy = (self.cache.of(gpu.binding) for gpu in self.inventory.attached if gpu.state is GpuState.OK)
        return any(now < series.expires < inf for fields in healthy for series in fields.values())

    # What follows from the inputs.

    def _update_gpus(self, findings: dict[Binding, Finding]) -> None:
        latched = self.definitions.is_latched
        departed = self.inventory.update(findings, self.host, latched)
        for gpu in departed:
            self.cache.forget(gpu.binding)
            self.lags.pop(gpu.binding, None)
        if latched:
            return
        gone = {gpu.uuid for gpu in departed}
        if self.supervisor.is_settled:
            # A card that cannot be opened yet may well be the one that its slot held before.
            named = {gpu.binding.bus_id: gpu.uuid for gpu in self.inventory.attached if gpu.uuid}
            bound = (bus_id for bus_id, driver in self.host.cards.items() if driver == "nvidia")
            gone |= self.definitions.members - {named.get(bus) or self.definitions.slots.get(bus) for bus in bound}
        if gone:
            self.amend(lambda definitions: definitions.without_members(gone))

    def _update_slots(self) -> None:
        remembered = self.definitions.slots
        slots = {bus_id: remembered.get(bus_id) for bus_id in self.host.cards}
        slots |= {gpu.binding.bus_id: gpu.uuid for gpu in self.inventory.attached if gpu.uuid}
        if not slots.items() <= remembered.items():
            self.amend(lambda definitions: definitions.with_slots(slots))

    def _update_plan(self) -> None:
        uuids = {} if self.keeps_off else self.uuids
        if (self.definitions, uuids) != self._planned_from:  # Streams come and go far more often than these.
            self._planned_from = (self.definitions, uuids)
            self._histories = plan_histories(self.definitions, uuids)
        needs = plan(self._histories, [(watch, self._reach(watch)) for watch in self.live])
        self.cache.follow(needs)
        self._intervals = {b: {field: need.interval_s for field, need in fields.items()} for b, fields in needs.items()}

    def _reach(self, watch: LiveWatch) -> set[Binding]:
        if watch.gpus is None and watch.group == ALL_GPUS:
            return set(self.host.bound)  # Also cards with no id yet: their first reading is what earns them one.
        return {gpu.binding for gpu in self.watched_by(watch)}

    def _update_problems(self) -> None:
        problems = find_problems(self.host, self.definitions, self.supervisor.status, self.expected_gpus)
        for kind, prefix, these, others in (
            ("node_problem_cleared", "no longer so: ", self.problems, problems),
            ("node_problem", "", problems, self.problems),
        ):
            self.notices += [
                Notice(kind, prefix + problem.message, data={"problem": problem.kind, "pci_bus_id": problem.bus_id})
                for problem in these
                if problem not in others
            ]
        self.problems = problems

    def _count_xids(self) -> None:
        """An XID from a card that is still waiting for its id waits with it."""
        gpus = {gpu.binding: gpu for gpu in self.inventory.attached}
        xids, self._uncounted_xids = self._uncounted_xids, []
        for binding, xid in xids:
            if gpu := gpus.get(binding):
                self.xids[gpu, xid.code] += 1
                self.cache.record(binding, xid.time, {XID.id: XID.convert(xid.code)})
                self.notices.append(gpu.notice("xid", f"raised XID {xid.code}", xid=xid.code))
                self.revision += 1
            elif binding in self._intervals:
                self._uncounted_xids.append((binding, xid))
