"""The bench with the health module, and GPUs on which every rule passes."""

from hostengine.collectors import pci
from hostengine.core.fields import Missing
from hostengine.core.records import CC_READY, LICENSED, LINKS, REPAIRS_PENDING, THERMAL_LIMITS, Link
from hostengine.modules import health
from hostengine.rules import gpu as rules
from hostengine.rules import nvlink
from tests.core.bench import TEMP, Bench
from tests.stored.round_trip import as_next_engine_reads

UP = tuple(Link(number, True, is_switched=True) for number in range(4))
SOUND = {
    "others": 0,
    TEMP: 40,
    rules.MAX_TEMP: 87,
    rules.SLOWDOWN_TEMP: 89,
    rules.MAX_MEMORY_TEMP: 95,
    rules.INFOROM: 1,
    rules.GENERATION: 5,
    rules.CURRENT_GENERATION: 5,
    rules.WIDTH: 16,
    rules.POWER: 300.0,
    nvlink.FABRIC_STATE: 3,
    LINKS.id: UP,
    rules.MARGIN: Missing.NOT_SUPPORTED,
    THERMAL_LIMITS.id: Missing.NOT_SUPPORTED,
    REPAIRS_PENDING.id: (0, 0),
    CC_READY.id: True,
    LICENSED.id: True,
}
SOUND_LINK = {  # For a scan of the PCI collector: an adapter's.
    **dict.fromkeys(pci.COUNTERS, 0),
    pci.WIDTH: 16,
    pci.GENERATION: 5,
    pci.ROLE.id: pci.Role(is_gpus_own=False, carries_data=True, gpus=(), below=()),
    pci.REDIRECTING.id: (),
}


class HealthBench(Bench):
    def __init__(self, systems=("all",), gpus=2, values=(), **options):
        self._values = SOUND | dict(values)
        super().__init__(gpus=gpus, **options)
        self.start(systems)

    def start(self, systems):
        self.health = health.Health(self.node, self.now)
        self.node.modules = [self.health]
        if systems:
            self.change(health.set_watch, 0, systems, 1)

    def plug(self, slot, number):
        super().plug(slot, number)
        self.cards[slot].values = dict(self._values)

    def restart(self, boot_id=""):
        self.node = type(self.node)(as_next_engine_reads(self.node.definitions), self.node.expected_gpus, boot_id)
        self.start(())
        return self.run(3)

    def set(self, values, slot=1):
        self.cards[slot].values |= values
        return self.run(2)

    def set_all(self, values):
        for card in self.cards.values():
            card.values |= values
        return self.run(2)

    def rebind(self, slot=1):
        self.unbind(slot)
        self.run(2).bind(slot)
        return self.run(3)

    def acknowledge(self, incident):
        self.change(lambda node: self.health.acknowledge(self.health.find(incident), "known", self.now))

    def objections(self, slot=1):
        """The rules that count against choosing the GPU."""
        fresh = {field: self.cards[slot].read(field) for field in self.health.examiner.fields}
        return {
            incident.rule for incident in self.health.examinations.objections(self.gpus[slot].entity, fresh, self.now)
        }

    def report(self, group=0):
        return health.report(self.node, self.health, group)

    @property
    def found(self):
        return {incident["id"]: incident["severity"] for incident in self.report()["incidents"]}
