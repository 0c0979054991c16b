"""All that the engine knows, as one state machine: observations go in, and sessions, orders and notices come out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import inf
from operator import methodcaller

from hostengine.core import scans
from hostengine.core.cache import MIN_FRESH_S, Cache
from hostengine.core.definitions import Definitions
from hostengine.core.dispatcher import Dispatcher
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.fields import Value, named
from hostengine.core.host import Binding, Host
from hostengine.core.instances import Instances, gpu_instance
from hostengine.core.inventory import Gpu, Inventory
from hostengine.core.kernel_errors import KernelErrors
from hostengine.core.kernel_lines import ErrorLine, LogAccess, LogGap, LoggedFault, Trouble
from hostengine.core.logged_faults import LOGGED_FAULTS, LoggedFaults
from hostengine.core.messages import Entered, Message, Orders, Readings, Reply, Xid, next_heartbeat
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.parts import Parts
from hostengine.core.plan import LiveWatch
from hostengine.core.planner import Planner
from hostengine.core.problems import Problem
from hostengine.core.reconciler import Reconciler
from hostengine.core.records import LAYOUT
from hostengine.core.registry import Found, Registry
from hostengine.core.scans import Scanned
from hostengine.core.sessions import Session
from hostengine.core.site import ConfigStatus, Expected, Ignored
from hostengine.core.supervisor import Supervisor
from hostengine.core.tenant import Tenant
from hostengine.core.view import STALL_S, NodeView
from hostengine.core.xid_counter import XidCounter
from hostengine.core.xids import OpenFault, Raised, Sighting

# The temperature shows a lost or hung GPU soon, however slow the other watches are, and the layout new MIG instances.
# The rest is read once, so that it is still at hand when a GPU is lost.
_ALWAYS = ("GPU_TEMP", "NAME", "UUID", "PCI_BUSID", "SERIAL", "VBIOS_VERSION")
BASIC_WATCH = LiveWatch((*map(named, _ALWAYS), LAYOUT.id), interval_s=2)

Amendment = Callable[[Definitions], Definitions]


class Node(NodeView):
    def __init__(self, definitions: Definitions, expected_gpus: int = 0, boot_id: str = "") -> None:
        self.definitions = definitions
        self.expected_gpus = expected_gpus
        self.boot_id = boot_id
        self.booted_at = -inf
        self.clock_offset = 0.0  # From monotonic to Unix seconds.
        self.host = Host()
        self.live = [BASIC_WATCH]
        self.is_attaching = False  # A requested attach is being tried. The stored latch goes only if it succeeds.
        self.notices: list[Notice] = []  # For the engine to take.
        self.amendments: list[Amendment] = []  # Made since the engine last began to store the definitions.
        if definitions.boot.id != boot_id:
            self.amend(lambda stored: stored.with_new_boot(boot_id))
        self.supervisor = Supervisor(self.notices, self.definitions.boot.ids.gpus)
        self.inventory = Inventory(self.notices, self.definitions.boot.ids)
        self.instances = Instances(self.notices)
        self.registry = Registry(boot_id, self.inventory, self.instances)
        self.parts = Parts(self.notices)
        self.dispatcher = Dispatcher(self.parts)
        self.cache = Cache()
        self.xids = XidCounter(self.inventory, self.cache, self.notices, self._job_on)
        self.kernel_errors = KernelErrors(self.inventory, self.notices)
        self._logged_faults = LoggedFaults(self.definitions, self.notices)
        self.problems: list[Problem] = []
        self.thresholds: Mapping[str, Mapping[str, float]] = {}  # What the site has changed, by rule.
        self.expected: Mapping[str, Expected] = {}  # What the site has declared, by kind.
        self.ignored: tuple[Ignored, ...] = ()
        self.config_status: ConfigStatus | None = None  # None without a configuration file.
        self.open_faults: list[OpenFault] = []  # Health keeps this up to date.
        self.injections: dict[Entity, dict[int, tuple[Value, float]]] = {}  # Each field's value, and when it expires.
        self.injected_at: dict[tuple[Entity, int], float] = {}  # When each field was last injected.
        self.lags: dict[Binding, float] = {}
        self.scans: dict[Entity, Scanned] = {}  # The latest, of each entity that a collector scans.
        self.revision = 0  # Rises with every change that a reader could see.
        self.paused_fields: set[int] = set()
        self.planner = Planner(self, self.dispatcher)
        self._reconciler = Reconciler(self)
        self._sent = 0  # How many of the notices the modules have been given.
        self._evaluated_at = 0.0
        self._evaluate_at = 0.0
        self._round_ends = 0.0
        self._awaits_step = False
        self._awake_at = inf
        self._resumed_at = -inf

    # Inputs. After any of them but a routine message, call `step`. Messages that come together may share one.

    def on_message(self, session: Session, message: Message, now: float) -> bool:
        """Take in a message from a driver process. Returns whether it was routine."""
        self._advance(now)
        if self._awaits_step and isinstance(message, Readings) and self._has_no_series_yet(message):
            self.step(now)
        # XIDs wait for the next step, as they can come in floods.
        is_routine = isinstance(message, (Entered, Xid))
        if isinstance(message, (Readings, Reply)) and session is self.supervisor.main:
            binding = session.cards[message.bus_id]
            layouts = self._reconciler.layouts
            self._record(binding, message)
            card = self.supervisor.cards.get(binding)
            is_well = card is not None and card.status.state is State.OK
            is_routine = is_well and session.settled_at is not None and layouts is self._reconciler.layouts
        elif isinstance(message, Xid) and session is self.supervisor.main:
            self.xids.add(Sighting(message.bus_id, message.time, message.code, "nvml", message.instance), now)
        self.supervisor.on_message(session, message, now)
        self._awaits_step |= not is_routine
        return is_routine

    def on_log_entry(self, entry: Sighting | ErrorLine | LoggedFault | LogGap | LogAccess, now: float) -> None:
        self._advance(now)
        match entry:
            case Sighting():
                self.xids.add(entry, now)
                return
            case LoggedFault():
                self._logged_faults.add(entry, now)
                return
            case LogAccess():
                self.xids.log_access = entry
            case LogGap():
                gaps = self.definitions.boot.log_gaps + 1
                self.amend(lambda stored: stored.with_boot(log_gaps=gaps, log_gap_at=now))
                self.kernel_errors.add_gap(entry, now)
            case ErrorLine(line=line):
                self.kernel_errors.add(entry, now)
                if entry.is_new:
                    self.dispatcher.send(lambda module: module.on_kernel_error(entry))
                if entry.trouble is Trouble.DRIVER_FATAL and not self.definitions.boot.fatal_line:
                    self.amend(lambda stored: stored.with_boot(fatal_line=line))
        self.refresh()

    def on_scan(
        self, collector: str, found: list[Found], time: float, values: Mapping[Entity, Mapping[int, Value]]
    ) -> None:
        """All the entities that a collector has now, and what it has read on them."""
        news = scans.news_in(self.definitions, collector, found, values)
        if news:
            self.amend(lambda stored: replace(stored, remembered={**stored.remembered, **news}))
        found = scans.with_missing(self.definitions, collector, found)
        if found != self.registry.found.get(collector):
            self.registry.found = {**self.registry.found, collector: found}
            self.registry.update()
            self.planner.update(self.live)  # New entities need their series before their first values.
        for entity, read in values.items():
            self.cache.record(entity, time, read)
            self.scans[entity] = Scanned(time, read)
        self.revision += 1

    def on_reset(self, bus_ids: Iterable[str], with_switches: bool) -> None:
        """The engine has had nvidia-smi reset these GPUs, which neither sysfs nor NVML shows."""
        gpus = [Entity(GPU, bus_id) for bus_id in bus_ids]
        for gpu in gpus:
            self.dispatcher.send(methodcaller("on_reset", gpu))
        if with_switches:
            self._logged_faults.end_with_reset()
        self.refresh()

    def amend(self, amendment: Amendment) -> None:
        """Change the definitions in a way that cannot wait for the disk, or be refused."""
        self.definitions = amendment(self.definitions)
        self.amendments.append(amendment)

    def adopt(self, definitions: Definitions) -> None:
        """Take on definitions that have just been stored, and what was amended meanwhile."""
        for amendment in self.amendments:
            definitions = amendment(definitions)
        self.definitions = definitions
        found = self.registry.found
        self.registry.found = {collector: scans.without_forgotten(definitions, found[collector]) for collector in found}

    def refresh(self) -> None:
        """Have the next step ask the modules again what they need, and let them evaluate."""
        self._reconciler.outdate()

    def step(self, now: float) -> None:
        self._advance(now)
        self._awaits_step = False
        if now >= self._round_ends:
            self._start_round(now)
        self.supervisor.step(self.host, self.is_detach_requested, now)
        if self._logged_faults.update(self.host, self.is_detach_requested or self.is_in_reset, now):
            rows = dict(self._logged_faults.rows)
            self.amend(lambda definitions: definitions.with_rows(LOGGED_FAULTS, rows))
        if self._reconciler.update(now):
            self._evaluate_at = now
            self.revision += 1
        attaching = self._attaching() if self.xids.waiting else set()
        for raised in self.xids.count(attaching, now):
            self.raise_xid(raised, now)
        if now >= self._evaluate_at or len(self.notices) > self._sent:
            self.evaluate(now)

    def raise_xid(self, raised: Raised, now: float) -> None:
        self._send_events(now)
        if raised.times:
            self.dispatcher.send(lambda module: module.on_xid(raised, now))
        else:
            self.dispatcher.send(lambda module: module.on_xid_details(raised))
        self._evaluate_at = now
        self.revision += 1

    def evaluate(self, now: float) -> None:
        self._evaluated_at = now
        self._evaluate_at = next_heartbeat(now)  # That brings the samples of each second.
        has_news = len(self.notices) > self._sent
        self._send_events(now)
        self.dispatcher.evaluate(now)
        if has_news or len(self.notices) > self._sent or self.injections:
            self.revision += 1
        self._send_events(now)
        self.injections = {each: fields for each, fields in self.injections.items() if self.injected(each, now)}

    # Outputs.

    @property
    def modules(self) -> list[Module]:
        return self.dispatcher.modules

    @modules.setter
    def modules(self, modules: list[Module]) -> None:
        self.dispatcher.modules = modules

    @property
    def is_at_rest(self) -> bool:
        """No step before the next heartbeat would find anything to do."""
        is_evaluated = self._evaluate_at == next_heartbeat(self._evaluated_at) and not self._reconciler.is_outdated
        return is_evaluated and self.supervisor.is_at_rest and not (self.xids.waiting or self.parts.failures)

    def take_notices(self, now: float) -> list[Notice]:
        if len(self.notices) > self._sent:
            self._send_events(now)
            self._evaluate_at = now
            self.revision += 1
        taken = [notice._replace(tenants=self.affected_by(notice, now)) for notice in self.notices]
        self._sent = 0
        self.notices.clear()
        return taken

    def orders(self, session: Session) -> Orders:
        return self.planner.orders(session)

    def intervals(self, entity: Entity) -> Mapping[int, float]:
        """How often its collector must read each field."""
        return self.planner.intervals(entity)

    def affected_by(self, notice: Notice, now: float) -> tuple[Tenant, ...]:
        if notice.tenants:
            return notice.tenants
        answers = self.dispatcher.ask(lambda module: module.affected_by(notice, now), if_failed=tuple[Tenant, ...]())
        return tuple(tenant for answer in answers for tenant in answer)

    def _job_on(self, gpu: Gpu) -> str | None:
        """None if several share it."""
        known = self.dispatcher.ask(lambda module: set(module.jobs_on(gpu.entity)), if_failed=set[str]())
        return next((jobs.pop() for jobs in known if len(jobs) == 1), None)

    # Rounds, pauses and events.

    def _start_round(self, now: float) -> None:
        """Once a second, whatever has failed is tried again."""
        self._round_ends = next_heartbeat(now)
        self.parts.end_round()
        self.dispatcher.retry()
        if self.dispatcher.has_unanswered:
            self.dispatcher.has_unanswered = False
            self.refresh()

    def _advance(self, now: float) -> None:
        """Note the time. If the engine has stood still, as in a paused virtual machine, that counts against no GPU."""
        seconds = now - self._awake_at
        self._awake_at = now
        self.parts.now = now
        if seconds <= STALL_S:
            return
        self._resumed_at = now
        self.xids.excuse_pause(seconds)
        for session in self.supervisor.sessions:
            session.excuse_pause(seconds, now)
        if seconds >= MIN_FRESH_S:
            message = f"the engine stood still for {seconds:.0f} s, and has no samples of that time"
            self.notices.append(Notice("engine_paused", message, data={"seconds": round(seconds, 3)}))

    def _attaching(self) -> set[str]:
        """The bus ids of the cards that are attached, or will be."""
        out_of_reach = {b for b, status in self.supervisor.card_statuses.items() if status.state is State.DETACHED}
        return {binding.bus_id for binding in self.planner.bindings - out_of_reach}

    def _has_no_series_yet(self, message: Readings) -> bool:
        """Instances get theirs at a step. So does a sick card that turns out to be another than its slot held."""
        gpu = self.inventory.in_slot(message.bus_id)
        return bool(message.instances) or (gpu is not None and gpu.state in (State.LOST, State.HUNG))

    def _record(self, binding: Binding, message: Readings | Reply) -> None:
        if binding not in self.planner.bindings:  # Its slot may have a newer one by now.
            return
        self.cache.record(binding.entity, message.time, message.values)
        self.revision += 1
        lag = message.lag if isinstance(message, Readings) else 0  # A GPU's turn may come after the heartbeat.
        if message.time - lag < self._evaluated_at:  # It is too late for its round, and the next one would replace it.
            self._evaluate_at = self._evaluated_at
        if LAYOUT.id in message.values:
            self._reconciler.note_layout(binding, message.values[LAYOUT.id])
        if isinstance(message, Readings):
            self.lags[binding] = message.lag
            for key, values in message.instances.items():
                self.cache.record(gpu_instance(binding.entity, key), message.time, values)

    def _send_events(self, now: float) -> None:
        while self._sent < len(self.notices):
            self._send_event(self.notices[self._sent], now)
            self._sent += 1

    def _send_event(self, notice: Notice, now: float) -> None:
        self.dispatcher.send(lambda module: module.on_event(notice, now))
