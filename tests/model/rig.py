"""The real engine, with its modules, services and front ends, in the scripted world and on a virtual clock."""

from collections import Counter
from ipaddress import ip_network
from math import inf
from types import SimpleNamespace

from hostengine.api.app import create_app
from hostengine.core.plan import LiveWatch
from hostengine.dcgm.server import DcgmServer
from hostengine.engine import About, Engine
from hostengine.modules import Commands, Modules
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.modules.repair.stored import DISMISSED, REPAIRS
from hostengine.modules.reservations.queue import Quota
from hostengine.rules import FAILURE
from hostengine.services import Services
from hostengine.workflows.drains import DRAINS
from tests.core.bench import TEMP, TICK_S
from tests.model.clients import TOKEN, Dcgm, Rest
from tests.model.model.callers import REST, TRUSTED
from tests.model.model.entities import FAILURE_AFTER_S
from tests.model.model.refusals import Refused
from tests.model.model.repairs import MAX_REPAIRS, SETTLE_S
from tests.model.model.reservations import QUOTA_GPUS, QUOTA_S
from tests.model.scheduler import ScriptedScheduler
from tests.model.stand_ins import Disk
from tests.model.world import World
from tests.virtual_time import VirtualLoop

EVICT_AFTER_S = 5
MOST_STEPS = 300  # Of the engine, within one tick.
# The others have no part in what the model says, and would double the cost of a step.
MODULES = {"Health", "Policies", "Config", "Diagnostics", "Operations", "Reservations", "Repairs"}


class SteppedEngine(Engine):
    """It calls `stepped` whenever the core has had its say."""

    def step(self):
        super().step()
        self.stepped()

    def stepped(self):
        """Nothing, until the engine is put together."""


class Rig(World):
    def __init__(self, host, model, repairs, reservations, gpus, version, evicts):
        self._host, self._loop = host, None
        self.stepped = None  # The check after each step of the core.
        self.repairs, self.reservations = repairs, reservations
        super().__init__(model, gpus, version)
        self.scheduler = ScriptedScheduler(self, repairs, evicts) if model.is_all_watched else None
        self.field_groups = {}  # The id of one for each field.
        self.clients = {}  # By caller.
        self.events = Counter()  # By kind, of all its engines.
        self.acts_to_live = None  # The engine is killed as it comes to the act after these.
        self.is_doomed = False
        self._settings = RepairSettings(
            EVICT_AFTER_S if evicts else None,
            diagnostic_level=1,
            max_repairs=MAX_REPAIRS,
            settle_s=SETTLE_S,
            recovery_timeout_s=15,
            reboot_timeout_s=30,
        )
        self._disk = Disk(host.root)
        self._requests = []  # One whose client has left is never answered, and must not be collected before `stop`.
        self._failure = None
        self._steps = 0
        host.rig = self

    # Time.

    @property
    def now(self):
        return self._host.clock.now

    @now.setter
    def now(self, now):
        if self._loop:
            self._run(now - self.now)
        self._host.clock.now = now

    def tick(self, seconds=TICK_S):
        if self.now % 0.5 == 0:
            self.look_for_holders()
        self.now += seconds
        before, cards = self.node.host, self.poll()
        if self.scan_if_due() or self.node.host != before:  # As the collectors do. Else the engine's timer must serve.
            self.step()
        for session in self.supervisor.sessions:
            self._play(session, cards)
        if self.module == "coming":
            self.module = "live"

    def step(self):
        self.call(self.engine.step)

    def call(self, function):
        self._loop.call_soon(function)
        self._run(0)

    def _run(self, seconds):
        self._steps = 0
        self._loop.pass_time(seconds)
        if self._running.done():
            self._running.result()
        if self._failure:
            raise self._failure

    def check(self, function, *arguments):
        """For checks within the engine, which would swallow their failure."""
        try:
            if not self._failure and self._loop:
                function(*arguments)
        except Exception as error:
            self._failure = error

    def _fail(self, error):
        self._failure = self._failure or error

    # The engine.

    def start(self):
        """As after `kill -9`. The kernel log is read again from the first XID that was not counted."""
        uncounted = [heard.sighting for heard in self.node.xids.waiting]
        self.stop()
        self.forget_processes()
        self.model.start()
        self.poll()
        loop = VirtualLoop(self._host.clock)
        loop.set_exception_handler(lambda loop, context: self._fail(context.get("exception") or OSError(context)))
        self._loop = loop
        loop.call(self._assemble, uncounted)
        self._run(0)

    def stop(self):
        loop, self._loop = self._loop, None
        if loop:
            stored = self._disk.definitions
            for table, rows in self._rows_at_kill.items() if self.is_doomed else ():
                stored = stored.with_rows(table, rows)
            self.is_doomed = True
            loop.kill()
            self._disk.definitions, self.is_doomed, self._failure, self.clients = stored, False, None, {}

    def survives(self):
        """Called before and after each request to the scheduler, and each write to sysfs.

        A doomed engine reaches neither any more, and nothing that it now stores of its repairs counts.
        """
        if self.acts_to_live == 0:
            self.acts_to_live, self.is_doomed = None, True
            self._rows_at_kill = {table: self._disk.definitions.rows(table) for table in (REPAIRS, DRAINS, DISMISSED)}
        elif self.acts_to_live:
            self.acts_to_live -= 1
        return not self.is_doomed

    def _assemble(self, uncounted):
        root, host = self._host.root, self.node.host
        sysfs = SimpleNamespace(
            root=root, poll=lambda: host, boot_id=lambda: self.boot_id, booted_at=lambda: self.booted_at
        )
        self.engine = engine = SteppedEngine(About("n1", self.now, True), self._disk, sysfs, self.model.expected_gpus)
        engine.kernel_log = SimpleNamespace(poll=list, last=-1, error=None, checked_at=inf)
        engine.requests.children = Children(self)
        self.node = node = engine.node
        node.parts.log_exception = lambda part, error: self._fail(error)
        node.thresholds = {"port_down": {"failure_after_s": FAILURE_AFTER_S}}
        node.live.append(LiveWatch((TEMP,), 1))
        modules = Modules(engine, root, root, Commands((), ()), self.scheduler)
        node.modules = [each for each in node.modules if type(each).__name__ in MODULES]
        self.health = modules.health
        if self.reservations.has_quotas:
            modules.reservations.quota = Quota(QUOTA_GPUS, QUOTA_S)
        if self.scheduler:
            self.health.watch_all("--scheduler", True)
            modules.repairs.configure(Level(self.repairs.level), self._settings)
        services = Services(engine, modules)
        self._app = create_app(services, TOKEN)
        self._dcgm = DcgmServer(services, [ip_network(TRUSTED)], engine.dcgm_refusals)
        for sighting in uncounted:
            if self.model.xids.get((self.model.bound.get(sighting.bus_id), sighting.code), 0) >= sighting.time:
                node.xids.add(sighting, self.now)
        self._seq = engine.journal.last_seq
        engine.stepped = self._on_step
        self._running = self._loop.create_task(engine.run())

    def _on_step(self):
        self._steps += 1
        self.check(self.stepped)
        if self._steps > MOST_STEPS and self._loop:
            self._fail(AssertionError("the engine spins"))
            self._loop.stop()

    def take_events(self):
        """The kinds of those since the last call."""
        journal = self.engine.journal
        events = journal.since(self._seq) if journal.last_seq > self._seq else ()
        self._seq = journal.last_seq
        kinds = [event["kind"] for event in events]
        self.events.update(kinds)
        return kinds

    @property
    def failures(self):
        """By health, which the model checks."""
        return {(each.key, each.remedy) for each in self.health.incidents.values() if each.severity is FAILURE}

    def on_reset(self, slot):
        assert slot not in self.jobs, "a GPU is unbound for a reset under a job"
        self.repairs.on_reset(slot, self.now)

    # Clients.

    def client(self, caller):
        if caller not in self.clients:
            self.clients[caller] = (
                Rest(self._app, caller)
                if caller.protocol == REST
                else Dcgm(self._dcgm, caller, self.model, self.field_groups)
            )
        return self.clients[caller]

    def begin(self, request):
        """Returns its task, once it has been answered or has to wait. A restart cancels that."""
        task = self._loop.create_task(request)
        task.add_done_callback(self._on_answer)
        self._requests.append(task)
        self._run(0)
        return task

    def _on_answer(self, task):
        """Not every answer is waited for, and none may be an exception."""
        if not task.cancelled() and task.exception() and not isinstance(task.exception(), Refused):
            self._fail(task.exception())

    def serve(self, session, request):
        """The driver process's part in a request for fresh values."""

        def answer():
            if session is self.supervisor.main and (reply := self.reply(session, request)):
                self.engine.requests.on_reply(reply)
                self.node.on_message(session, reply, self.now)
                self.engine.wake_waiters()

        if self._loop:
            self._loop.call_soon(answer)


class Children:
    """In place of the engine's ends of the driver processes."""

    def __init__(self, rig):
        self._rig = rig

    def __contains__(self, session):
        return True

    def __getitem__(self, session):
        return SimpleNamespace(send=lambda request: self._rig.serve(session, request))
