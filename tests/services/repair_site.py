"""A simulated engine that repairs, beside a stand-in for a scheduler."""

from dataclasses import replace

from hostengine.modules.repair import views
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.schedulers.scheduler import Cluster, DrainedBy, NodeState, Scheduler, SchedulerError
from hostengine.services.repairs import Cancellation
from tests.harness import reboot
from tests.services.site import Site

QUICK = RepairSettings(diagnostic_level=1, settle_s=0)


class StandIn(Scheduler):
    name = "stand-in"
    node_name = "n1"

    def __init__(self):
        self.by = DrainedBy.NOBODY
        self.reason = ""
        self.work = []
        self.ahead = []  # The nodes that are out, and went before this one.
        self.failing = set()  # The methods that raise.
        self.changes = []
        self.reads = 0
        self.wants_reboot = False
        self.can_exclude = False
        self.excluded = []
        self.published = None
        self.announced = []
        self.on_drain = lambda: None

    def _answer(self, method):
        if method in self.failing:
            raise SchedulerError(f"{method} is broken")

    async def state(self):
        self._answer("state")
        self.reads += 1
        return NodeState(self.by, self.reason, list(self.work))

    async def cluster(self):
        self._answer("cluster")
        return Cluster(4, [*self.ahead, "n1"] if self.by is DrainedBy.ENGINE else self.ahead)

    async def drain(self, reason):
        self._answer("drain")
        if self.by is DrainedBy.NOBODY:
            self.changes.append("drain")
            self.by = DrainedBy.ENGINE
            self.on_drain()
        if self.by is DrainedBy.ENGINE:
            self.reason = reason

    async def resume(self):
        if self.by is DrainedBy.ENGINE:
            self.changes.append("resume")
            self.by = DrainedBy.NOBODY

    async def evict(self):
        self.changes.append("evict")
        self.work = []
        return []

    async def reboot(self, reason):
        assert not self.work
        if not self.wants_reboot:
            self.changes.append("reboot")
        self.wants_reboot = True

    async def cancel_reboot(self):
        self.wants_reboot = False

    async def publish(self, findings):
        self._answer("publish")
        self.published = [finding.rule for finding in findings if finding.is_failure]

    async def announce(self, kind, text, is_warning):
        self.announced.append(kind)

    async def exclude(self, cards, reason):
        if not self.can_exclude:
            return await super().exclude(cards, reason)
        self.excluded = [card.bus_id for card in cards]
        return None


class RepairSite(Site):
    def __init__(self, folder):
        super().__init__(folder)
        self.scheduler = StandIn()
        self.level = Level.REBOOT
        self.settings = QUICK

    def assemble(self):
        self.modules.health.watch_all("test", True)
        if self.modules.repairs:
            self.configure()

    def configure(self, level=None, **settings):
        self.level = level or self.level
        self.settings = replace(self.settings, **settings)
        self.modules.repairs.configure(self.level, self.settings)

    async def kill(self, reboots=False):
        await self.stop_as_if_killed()
        if reboots:
            self.scheduler.wants_reboot = False
            reboot(self.machine)
        await self.start()

    @property
    def repairs(self):
        return views(self.node.definitions, with_details=True)

    async def reaches(self, state, text="", number=1):
        def has_reached():
            found = self.repairs[number - 1 : number]
            return found and found[0]["state"] == state and text in found[0]["reason"]

        assert await self.engine.until(has_reached, 30), self.repairs
        return self.repairs[number - 1]

    async def looks_again(self):
        """Returns once the repair has been through a whole round that began after this call."""
        reads = self.scheduler.reads
        await self.until(lambda: self.scheduler.reads >= reads + 2)

    async def approve(self, number=1):
        return await self.services.repairs.approve_repair(self.admin, number)

    async def cancel(self, number=1, resume=False):
        return await self.services.repairs.cancel_repair(self.admin, number, Cancellation(resume=resume))

    def count(self, kind):
        return sum(event["kind"] == kind for event in self.engine.journal.since(0))
