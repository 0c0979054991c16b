"""The bench, with a kernel that waits for holders, and with what the engine and its latch do around the core."""

from itertools import count

from hostengine.core.fields import Missing
from hostengine.core.messages import Identified, Readings, Xid
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.records import CC_READY, LICENSED, REPAIRS_PENDING, THERMAL_LIMITS
from hostengine.core.xids import Sighting
from hostengine.modules.health import Health
from hostengine.modules.policy import Policies
from hostengine.rules import gpu as rules
from tests.core.bench import POWER_LIMIT, TEMP, TICK_S, Bench, bus
from tests.model.model import Slot
from tests.stored.round_trip import as_next_engine_reads

UTILIZATION = 204  # The memory's, which no health rule reads.
COOL, HOT = 40, 95
SOUND = {
    "others": 0,
    TEMP: COOL,
    rules.MAX_TEMP: 99,
    rules.SLOWDOWN_TEMP: 90,
    rules.MAX_MEMORY_TEMP: 99,
    rules.RECOVERY: Missing.NOT_SUPPORTED,  # So a fatal XID never drops to a warning.
    rules.MARGIN: Missing.NOT_SUPPORTED,
    **{record.id: Missing.NOT_SUPPORTED for record in (THERMAL_LIMITS, CC_READY, LICENSED, REPAIRS_PENDING)},
}


class Rig(Bench):
    """It tells the model all that it tells the core, and calls `stepped` whenever the core has had its say."""

    def __init__(self, model, gpus, version, stepped):
        self.model, self._stepped = model, stepped
        self.hotplugs = self.departures = 0
        super().__init__(gpus, version)
        self.jobs = set()  # The slots whose unbind another process blocks.
        self.killed_at = self.now  # When a driver process was last ended from outside, or with its engine.
        self.crashed_at = self.now  # When the main one last ended without being told to.
        self._next_driver = {}
        self._boots = count()
        self._boot_id = "first"

    # The kernel.

    def plug(self, slot, number):
        self.departures += slot in self.cards
        super().plug(slot, number)
        self.cards[slot].values = dict(SOUND)
        if not self.module:
            self.unbind(slot)

    def pull(self, slot):
        self.unbind(slot)
        del self.cards[slot]

    def bind(self, slot):
        self.hotplugs += 1
        self.departures += self.cards[slot].inode is not None
        super().bind(slot)

    def unbind(self, slot, blocked=False, to=None):
        self.hotplugs += 1
        self.departures += 1
        super().unbind(slot, blocked, to)

    def begin_unbind(self, slot, to):
        self._next_driver[slot] = to
        self.unbind(slot, blocked=True)
        self._look_for_holders()

    def _look_for_holders(self):
        for slot, card in self.cards.items():
            if card.leaving and slot not in self.jobs and not self.holders(slot):
                self.unbind(slot, to=self._next_driver[slot])

    def holders(self, slot):
        """A driver process holds what was bound at its start. Up to 570, it also holds what was leaving."""
        return [
            session
            for session in self.supervisor.sessions
            if any(binding.bus_id == bus(slot) for binding in session.host.bound)
            or (bus(slot) in session.host.leaving and session.host.module_version < "575")
        ]

    @property
    def has_windows(self):
        return self.version < "575" and any(card.leaving for card in self.cards.values())

    def unload(self):
        self.module = None
        for slot, card in self.cards.items():
            if card.driver != "vfio-pci":
                self.unbind(slot)
        self.jobs.clear()

    def load(self, version):
        self.module, self.version = "coming", version
        for slot, card in self.cards.items():
            if not card.driver:
                self.bind(slot)

    def reboot(self):
        self._boot_id = str(next(self._boots))
        self.model.is_driver_detached = False
        self.model.taken = set()
        self.unload()
        self.load(self.version)
        self.model.boot()
        self.start()

    def raise_xid(self, slot, code, is_announced):
        """The kernel log has every XID, and NVML may announce it as well."""
        self.poll()
        self.model.xids[self.cards[slot].inode, code] = self.now
        self.node.xids.add(Sighting(bus(slot), self.now, code, "kernel_log"), self.now)
        main = self.supervisor.main
        if is_announced and main and main not in self.silent and main.version and bus(slot) in main.cards:
            self.say(main, Xid(bus(slot), self.now, code))
        self.step()

    # The driver processes.

    def send_readings(self, session, bus_id, card, fields):
        """Each field only when it is due. Values tell their time, so that none can pass for another."""
        card.values |= {POWER_LIMIT: self.now, UTILIZATION: int(self.now) % 100}
        read_at = self._read_at.setdefault((session, bus_id), {})
        if due := [f for f, interval_s in fields.items() if self.now // interval_s != read_at.get(f, -1) // interval_s]:
            read_at |= dict.fromkeys(due, self.now)
            super().send_readings(session, bus_id, card, due)

    def say(self, session, message):
        if isinstance(message, Identified) and not session.stopped_at:  # Once killed, it is no longer believed.
            self.model.open(message.bus_id, message.identity.uuid)
        elif isinstance(message, Readings) and session is self.supervisor.main:
            self.model.read(message.bus_id, message.values, self.now)
        super().say(session, message)

    def kill(self, session, signal):
        self.killed_at = self.now
        self.exit(session, -signal)

    def exit(self, session, code):
        if session is self.supervisor.main and session.stopped_at is None:
            self.crashed_at = self.now
        self.silent.discard(session)
        self.immortal.discard(session)
        self.poll()
        super().exit(session, code)

    # The engine.

    def start(self):
        """As after `kill -9`. The kernel log is read again from the first XID that was not counted."""
        stored = as_next_engine_reads(self.node.definitions)
        uncounted = [heard.sighting for heard in self.node.xids.waiting]
        self.node = node = Node(stored, self.model.expected_gpus, self._boot_id)
        if stored.detached_in_boot not in (None, self._boot_id):
            node.amend(lambda stored: stored.with_latch(None))
        self.health = Health(node, self.now)
        node.modules = [self.health, Policies(node, lambda policy, notice: None, self.health)]
        node.live.append(LiveWatch((TEMP,), 1))
        self.silent, self.immortal, self._read_at, self.killed_at = set(), set(), {}, self.now
        self.model.start()
        self.poll()
        for sighting in uncounted:
            if self.model.xids.get((self.model.bound.get(sighting.bus_id), sighting.code), 0) >= sighting.time:
                node.xids.add(sighting, self.now)
        self.step()

    def detach(self):
        self.node.is_attaching = self.model.is_attaching = False
        self.model.is_driver_detached = True
        self.change(lambda node: node.definitions.with_latch(self._boot_id))

    def attach(self):
        self.node.is_attaching = self.model.is_attaching = True
        self._failed_attaches = self.supervisor.failed_attaches
        self.supervisor.retry_now()
        self.poll()
        self.step()
        self._conclude_attach()

    def _conclude_attach(self):
        supervisor = self.supervisor
        if supervisor.is_settled:
            self.model.is_driver_detached = False
            self.change(lambda node: node.definitions.with_latch(None))
        elif supervisor.failed_attaches == self._failed_attaches and not supervisor.is_stuck and self.module == "live":
            return
        self.node.is_attaching = self.model.is_attaching = False
        self.step()

    def tick(self, seconds=TICK_S):
        if self.now % 0.5 == 0:
            self._look_for_holders()
        super().tick(seconds)
        if self.node.is_attaching:
            self._conclude_attach()
        if self.module == "coming":
            self.module = "live"

    def poll(self):
        cards = super().poll()
        self.model.poll(
            {bus_id: Slot(card.driver, card.inode, card.leaving) for bus_id, card in cards.items()}, self.module
        )
        return cards

    def step(self):
        super().step()
        self._stepped(self.node.take_notices(self.now))
