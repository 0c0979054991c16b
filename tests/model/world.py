"""The bench, with a kernel that waits for holders, with jobs, and with ports and switches."""

from itertools import count

from hostengine.collectors.fabric import switches
from hostengine.collectors.ports import fields, tracking
from hostengine.collectors.ports.history import Place
from hostengine.core import occupancy, records
from hostengine.core.entity import NVSWITCH, Entity
from hostengine.core.fields import FIELDS, Kind, Missing, named
from hostengine.core.messages import Heartbeat, Identified, Readings, Reply, Xid
from hostengine.core.registry import Found
from hostengine.core.xids import Sighting
from hostengine.rules import gpu as rules
from tests.core.bench import TEMP, Bench, bus
from tests.model.model.entities import ADAPTERS, BOOT_GRACE_S, SWITCHES
from tests.model.model.gpus import Slot

ENERGY, UTILIZATION = 156, 204  # No module has these read, so only clients' watches do.
COOL, HOT = 40, 95
UPTIME_S = BOOT_GRACE_S - 10  # As the first engine of a boot starts.
SCAN_S = 2
SOUND = {
    "others": 0,
    TEMP: COOL,
    rules.MAX_TEMP: 99,
    rules.SLOWDOWN_TEMP: 90,
    rules.MAX_MEMORY_TEMP: 99,
    named("FB_FREE"): 80_000,
    occupancy.TOTAL: 80_000,
    records.PROCESSES.id: (),
    **dict.fromkeys(
        (
            rules.RECOVERY,  # So a fatal XID never drops to a warning.
            rules.MARGIN,
            *(field.id for field in FIELDS.values() if field.type == "record" and field.id != records.PROCESSES.id),
        ),
        Missing.NOT_SUPPORTED,
    ),
}


class World(Bench):
    """It tells the model all that it tells the core."""

    def __init__(self, model, gpus, version):
        self.model = model
        self.hotplugs = self.departures = 0
        self.jobs = set()  # The slots whose card another process holds.
        super().__init__(gpus, version)
        self.others = {}  # Whether each port and switch on the bus is up, by its address.
        self.killed_at = self.now  # When a driver process was last ended from outside, or with its engine.
        self.crashed_at = self.now  # When the main one last ended without being told to.
        self.unanswered_at = 0  # When it last left a request without an answer.
        self._next_driver = {}
        self._boots = count()
        self._note_boot()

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
        self.jobs.discard(slot)
        super().bind(slot)

    def unbind(self, slot, blocked=False, to=None):
        self.hotplugs += 1
        self.departures += 1
        if not blocked:
            self.jobs.discard(slot)
        super().unbind(slot, blocked, to)

    def begin_unbind(self, slot, to):
        self._next_driver[slot] = to
        self.unbind(slot, blocked=True)
        self.look_for_holders()

    def look_for_holders(self):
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

    def load(self, version):
        self.module, self.version = "coming", version
        for slot, card in self.cards.items():
            if not card.driver:
                self.bind(slot)

    def boot(self):
        self.unload()
        self.load(self.version)
        self._note_boot()

    def _note_boot(self):
        self.boot_id, self.booted_at = str(next(self._boots)), self.now - UPTIME_S
        self._kernel_names = {}
        self.model.boot(self.booted_at)

    def poll(self):
        cards = super().poll()
        self.model.poll(
            {bus_id: Slot(card.driver, card.inode, card.leaving) for bus_id, card in cards.items()}, self.module
        )
        return cards

    def raise_xid(self, slot, code, is_announced):
        """The kernel log has every XID, and NVML may announce it as well."""
        self.poll()
        self.model.xids[self.cards[slot].inode, code] = self.now
        self.node.xids.add(Sighting(bus(slot), self.now, code, "kernel_log"), self.now)
        main = self.supervisor.main
        if is_announced and main and main not in self.silent and main.version and bus(slot) in main.cards:
            self.say(main, Xid(bus(slot), self.now, code))
        self.step()

    # The collectors of ports and switches.

    def scan_if_due(self):
        """Returns whether it was."""
        entities, node = self.model.entities, self.node
        is_idle = not self.others and not entities.remembered
        if self.others == entities.seen and (is_idle or self._scanned == (node.planner.plans, self.now // SCAN_S)):
            return False
        self._name_adapters()
        entities.scan(self.others, self._kernel_names, self.now)
        ports = [_port(name, adapter, self.others[adapter]) for adapter, name in self._kernel_names.items()]
        tracking.apply_scan(node, "ports", tracking.Scan(self.now, ports, {}, frozenset()))
        values = {Entity(NVSWITCH, each): _of_switch(self.others[each]) for each in SWITCHES if each in self.others}
        node.on_scan("fabric", [Found(each, must_stay=True, model="switch") for each in values], self.now, values)
        self._scanned = (node.planner.plans, self.now // SCAN_S)
        return True

    def _name_adapters(self):
        """The kernel gives each that it finds the lowest number that is free."""
        self._kernel_names = names = {each: name for each, name in self._kernel_names.items() if each in self.others}
        for adapter in ADAPTERS:
            if adapter in self.others and adapter not in names:
                names[adapter] = min({"mlx5_0", "mlx5_1"} - set(names.values()))

    # The driver processes.

    @property
    def is_sampling(self):
        main = self.supervisor.main
        return main and main.settled_at and not main.stopped_at

    def forget_processes(self):
        self.silent, self.immortal, self._read_at, self.killed_at = set(), set(), {}, self.now

    def send_readings(self, session, bus_id, card, fields):
        """Each field only when it is due. Values tell their time, so that none can pass for another."""
        now = self.now
        card.values |= {ENERGY: int(now * 4), UTILIZATION: int(now) % 100}
        read_at = self._read_at.setdefault((session, bus_id), {})
        if due := [f for f, interval_s in fields.items() if now // interval_s != read_at.get(f, -1) // interval_s]:
            read_at |= dict.fromkeys(due, now)
            self.say(session, Readings(bus_id, now, 0, _values(card, due)))

    def reply(self, session, request):
        """None from a process that is silent, or about a card that is sick or has gone."""
        card = next((card for slot, card in self.cards.items() if bus(slot) == request.bus_id), None)
        if not card or card.fault or card.inode != session.cards[request.bus_id].inode or session in self.silent:
            self.unanswered_at = self.now
            return None
        reply = Reply(request.number, request.bus_id, self.now, _values(card, request.fields))
        self.model.read(reply.bus_id, reply.values, self.now)
        return reply

    def say(self, session, message):
        if isinstance(message, Identified) and not session.stopped_at:  # Once killed, it is no longer believed.
            self.model.open(message.bus_id, message.identity.uuid)
        elif isinstance(message, Readings) and session is self.supervisor.main:
            self.model.read(message.bus_id, message.values, self.now)
        gpu = isinstance(message, Readings) and self.model.in_slot(message.bus_id)
        if gpu and gpu.state != "ok":  # The core may take a step before these, and its modules need the loop.
            self.call(lambda: self.node.on_message(session, message, self.now))
        else:
            self.node.on_message(session, message, self.now)
        if isinstance(message, (Heartbeat, Xid)):  # As in the engine, one step serves all that came together.
            self.step()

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


def _values(card, wanted):
    return {field: card.values.get(field, 0) for field in wanted if FIELDS[field].kind is not Kind.EVENT}


def _port(name, address, is_up):
    values = dict.fromkeys(fields.COUNTER_FILES, 0) | {
        fields.STATE: fields.ACTIVE if is_up else fields.DOWN,
        fields.PHYSICAL_STATE: 5 if is_up else 2,
        fields.RATE: 400.0 if is_up else Missing.NOT_SUPPORTED,
    }
    place = Place(name, 1, address, f"guid of {address}")
    return tracking.Reading(place, "adapter", values, tracking.READS_FOR_HIGHER_BEST * is_up)


def _of_switch(is_up):
    return {switches.BOUND: int(is_up), switches.FATAL: 0, switches.NON_FATAL: 0}
