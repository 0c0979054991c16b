"""The engine's side of a maintenance. A real process stands in for the client, and a fake for the scheduler."""

import subprocess
from dataclasses import replace
from itertools import count

import pytest

from hostengine.core.errors import Code
from hostengine.modules.maintenance import MAINTENANCES
from hostengine.schedulers.scheduler import DrainedBy, NodeState, SchedulerError
from hostengine.services.maintenances import MaintenanceResult, NewMaintenance
from tests.services.site import Site, refused

MARKS = count(2**40 + id(Site) % 2**30 * 1000)  # Test processes run side by side.


class Scheduler:
    name = "fake"
    node_name = "node"

    def __init__(self):
        self.now = NodeState(DrainedBy.NOBODY, "", [])
        self.is_down = False

    async def state(self):
        if self.is_down:
            raise SchedulerError("it is down")
        return self.now

    async def drain(self, reason):
        if (await self.state()).drained_by is not DrainedBy.OTHER:
            self.now = self.now._replace(drained_by=DrainedBy.ENGINE, reason=reason)

    async def resume(self):
        if (await self.state()).drained_by is DrainedBy.ENGINE:
            self.now = self.now._replace(drained_by=DrainedBy.NOBODY, reason="")

    async def publish(self, findings):
        pass

    async def close(self):
        pass


class Operator:
    def __init__(self, site):
        self.site = site
        self.clients = []

    async def begin(self, is_seen=True, **options):
        mark = next(MARKS)
        if is_seen:
            words = ["prlimit", f"--locks={mark}:", "sh", "-c", "echo; exec cat"]
            self.clients.append(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            self.clients[-1].stdout.readline()
        new = NewMaintenance(mark=mark, **options)
        self.id = (await self.site.services.maintenances.begin_maintenance(self.site.admin, new))["id"]

    def kill(self):
        for client in self.clients:
            with client:
                client.kill()
        self.clients.clear()

    @property
    def view(self):
        return self.site.modules.maintenances.view(self.id)

    @property
    def is_detached(self):
        return self.site.node.definitions.is_driver_detached

    async def until(self, key, value):
        self.site.modules.maintenances.wake()
        await self.site.until(lambda: value in self.view[key])

    async def release(self):
        await self.site.services.maintenances.release_maintenance(self.site.admin, self.id)

    async def complete(self, exit_code):
        await self.until("phase", "ready")
        await self.release()
        await self.until("step", "check")
        result = MaintenanceResult(exit_code=exit_code)
        await self.site.services.maintenances.finish_maintenance(self.site.admin, self.id, result)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.scheduler = Scheduler()
    site.run(site.start())
    yield site
    site.close()


@pytest.fixture
def operator(site):
    operator = Operator(site)
    yield operator
    operator.kill()


async def test_a_drain_waits_for_the_scheduler_and_the_work_and_ends_only_after_a_success(site, operator):
    scheduler = site.scheduler
    scheduler.now = scheduler.now._replace(work=["job 7"])
    scheduler.is_down = True
    await operator.begin(drain=True)
    await operator.until("note", "it is down")
    scheduler.is_down = False
    await operator.until("note", "job 7")
    assert (scheduler.now.reason, operator.is_detached) == ("maintenance", False)
    scheduler.now = scheduler.now._replace(work=[])
    await operator.complete(3)
    await operator.until("note", "stays drained")
    assert (scheduler.now.reason, operator.is_detached) == ("maintenance failed: it exited with 3", False)

    scheduler.now = scheduler.now._replace(work=["job 8"])
    await operator.begin(drain=True)
    await operator.until("note", "job 8")
    operator.kill()
    await operator.until("state", "cancelled")
    assert scheduler.now.reason == "maintenance failed: it exited with 3"

    scheduler.now = scheduler.now._replace(work=[])
    await operator.begin(drain=True)
    await operator.complete(0)
    await operator.until("state", "done")
    assert (scheduler.now.drained_by, site.modules.drains.reasons) == (DrainedBy.NOBODY, {})


async def test_a_failure_of_health_keeps_the_node_out_until_an_operator_resumes_it(site, operator):
    site.modules.health.watch_all("the test", True)
    site.machine.raise_xid(1, 48)
    await operator.begin(drain=True)
    await operator.complete(0)
    await operator.until("note", "the failure 1:")
    await site.scheduler.resume()
    await operator.until("state", "failed")
    assert (site.scheduler.now.drained_by, site.modules.drains.reasons) == (DrainedBy.NOBODY, {})


async def test_a_killed_client_gets_the_driver_back_and_not_the_work(site, operator):
    await operator.begin(drain=True)
    await operator.until("phase", "ready")
    operator.kill()
    await operator.until("note", "stays drained")
    assert not operator.is_detached
    assert "result is unknown" in site.scheduler.now.reason


async def test_a_reboot_ends_the_command_whatever_runs_after_it(site, operator):
    await operator.begin(drain=True)
    await operator.until("phase", "ready")
    (site.root / "proc/sys/kernel/random/boot_id").write_text("another")
    await site.restart_as_if_killed()
    await operator.until("note", "the node was rebooted")
    assert (operator.is_detached, site.scheduler.now.drained_by) == (False, DrainedBy.ENGINE)


@pytest.mark.parametrize("is_before", [True, False])
async def test_a_plain_detach_outlasts_a_killed_client(site, operator, is_before):
    if is_before:
        await site.services.node.detach_driver(site.admin, 0)
    await operator.begin()
    await operator.until("phase", "ready")
    if not is_before:
        await site.services.node.detach_driver(site.admin, 0)
    operator.kill()
    await operator.until("state", "failed")
    assert operator.is_detached


async def test_with_nobody_to_try_again_a_failed_attach_is_a_failure_of_the_node(site, operator):
    await operator.begin()
    await operator.until("phase", "ready")
    site.machine.install(None)
    operator.kill()
    await operator.until("state", "failed")
    assert not operator.is_detached
    await site.until(lambda: site.node.problems)


@pytest.mark.parametrize("is_seen_at_first", [False, True])
async def test_processes_that_the_engine_cannot_see_never_count_as_ended(site, operator, is_seen_at_first):
    await operator.begin(is_seen=is_seen_at_first)
    await operator.until("phase", "ready")
    assert operator.view["sees_processes"] == is_seen_at_first
    if is_seen_at_first:  # As if the engine had been restarted in another pid namespace.
        old = site.node.definitions.rows(MAINTENANCES)[operator.id]
        new = replace(old, data=replace(old.data, proc=replace(old.data.proc, init_started="another")))
        site.node.amend(lambda stored: stored.with_row(MAINTENANCES, operator.id, new))
    operator.kill()
    site.modules.maintenances.wake()
    assert not await site.engine.until(lambda: operator.view["phase"] != "ready", 1)
    with refused(Code.IN_USE, "set --attach-driver"):
        await operator.begin(is_seen=False)
    await site.services.node.attach_driver(site.admin, 0)
    await operator.until("state", "failed")


async def test_an_operators_resume_ends_every_failed_maintenance(site, operator):
    for _ in range(2):
        await operator.begin(drain=True)
        await operator.complete(1)
        await operator.until("note", "stays drained")
    await site.scheduler.resume()
    site.modules.maintenances.wake()
    await site.until(lambda: not site.modules.drains.reasons)
    assert site.scheduler.now.drained_by is DrainedBy.NOBODY


async def test_the_detach_waits_for_a_reset_that_is_under_way(site, operator):
    with site.modules.operations._cards.operation("the reset of all GPUs", 60):
        await operator.begin()
        await site.until(lambda: operator.view["state"] == "waiting")
        assert (operator.view["note"], operator.is_detached) == ("the reset of all GPUs is under way", False)
    await operator.until("phase", "ready")
