"""A simulated engine in the test's own process, with its services and no front end."""

import asyncio
import os
import shutil
import time
from contextlib import asynccontextmanager, contextmanager

import pytest
import uvloop

from hostengine.collectors.start import add_collectors
from hostengine.core.errors import Refusal
from hostengine.engine import About, Engine
from hostengine.hotplug.sysfs import Sysfs
from hostengine.main import PYTHON
from hostengine.modules import TABLES, Commands, Modules
from hostengine.services import Caller, Connection, Services, TokenCheck, WireProtocol
from hostengine.services.groups import NewGroup
from hostengine.services.watches import NewFieldGroup, NewWatch
from hostengine.sim import machine
from hostengine.store.database import Database
from tests.harness import POWER_LIMIT

USER = os.geteuid() + 1000
REMOTE = "192.0.2.7"  # Only ever a name for a caller.


def rest(token=TokenCheck.ABSENT, uid=None, address=None):
    return Caller(WireProtocol.REST, Connection(persists=True), token, uid, address)


def dcgm(uid=None, address=None, persists=False):
    return Caller(WireProtocol.DCGM, Connection(persists), uid=uid, address=address)


def loopback(persists=True):
    return dcgm(address="127.0.0.1", persists=persists)


@contextmanager
def refused(code, match=None):
    with pytest.raises(Refusal, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


class Site:
    scheduler = None
    checks = None
    least_gpus = 3  # That a start waits for.

    def __init__(self, folder, preset="workstation"):
        self.admin = rest(TokenCheck.RIGHT, address="127.0.0.1")
        self.folder, self.root = machine.prepare(folder / "state", preset)
        self.machine = machine.Machine(self.root)
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._kills = 0

    def run(self, work):
        return self._runner.run(asyncio.wait_for(work, 120))

    async def start(self):
        sysfs = Sysfs(self.root)
        self.engine = Engine(About("node", time.time(), True), Database(self.folder, TABLES), sysfs, 0)
        self.node = self.engine.node
        driver = [*PYTHON, "hostengine.sim.driver", str(self.root), str(self.root)]
        add_collectors(self.engine, sysfs, driver, self.checks)
        commands = Commands((*PYTHON, "hostengine.sim.worker", str(self.root)), (*PYTHON, "hostengine.sim.write"))
        self.modules = Modules(self.engine, self.folder / "actions", self.root, commands, self.scheduler)
        self.services = Services(self.engine, self.modules)
        self.assemble()
        self._running = asyncio.create_task(self.engine.run())
        await self.until(lambda: self.node.supervisor.is_settled and self.least_gpus <= len(self.node.members(0)) <= 3)
        await self.engine.started()

    def assemble(self):
        """What else must be done before the engine runs."""

    async def restart_as_if_killed(self):
        await self.stop_as_if_killed()
        await self.start()

    async def stop_as_if_killed(self):
        """The next engine gets the files as they are now, and nothing that this one writes as it stops."""
        self._kills += 1
        copy = self.folder.with_name(f"copy{self._kills}")
        await self.engine.stored()
        async with self.between_writes():
            shutil.copytree(self.folder, copy, ignore=shutil.ignore_patterns("host"))
        await self._stop()
        self.folder = copy

    @asynccontextmanager
    async def between_writes(self):
        """A write under way has files that come and go. The state, the ledger and the recorder each have their own."""
        async with self.engine.state_writer._lock, self.modules.ledger._book._lock:
            with self.modules.recorder.archive._files._writing:
                yield

    def close(self):
        self.run(self._stop())
        self._runner.close()

    async def _stop(self):
        await self.engine.stop()
        assert not self._running.done(), self._running.result()
        self._running.cancel()
        assert not self.node.parts.failures

    async def until(self, condition):
        assert await self.engine.until(condition, 60)

    async def group(self, caller, *entities):
        return (await self.services.groups.create_group(caller, NewGroup(name="a", entities=list(entities))))["id"]

    async def field_group(self, caller, name="a"):
        new = NewFieldGroup(name=name, fields=[POWER_LIMIT])
        return (await self.services.watches.create_field_group(caller, new))["id"]

    async def watch(self, caller, group=0, fields=(POWER_LIMIT,), interval_s=1, max_age_s=10):
        new = NewWatch(group=group, fields=list(fields), interval_s=interval_s, max_age_s=max_age_s)
        return (await self.services.watches.create_watch(caller, new))["id"]

    async def ids(self):
        """Of the groups, the field groups and the watches, as anyone sees them."""
        anyone = rest(address=REMOTE)
        groups = await self.services.groups.list_groups(anyone)
        field_groups = await self.services.watches.list_field_groups(anyone)
        watches = await self.services.watches.list_watches(anyone)
        return [[each["id"] for each in listed] for listed in (groups[1:], field_groups, watches)]
