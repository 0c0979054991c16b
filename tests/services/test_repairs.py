"""Repairs on a simulated engine, beside a stand-in for a scheduler."""

import asyncio
import sys
from subprocess import PIPE

import pytest

from hostengine.collectors.checks import CheckSettings
from hostengine.core.errors import Code
from hostengine.modules.devices.cards import Cards
from hostengine.modules.policy import notify
from hostengine.modules.repair import context, publisher, repairs, waiting
from hostengine.modules.repair.settings import Level
from hostengine.schedulers.scheduler import DrainedBy
from hostengine.services.devices import HandoverOperation
from hostengine.services.health import NewAcknowledgement
from hostengine.services.policies import NewPolicy
from hostengine.services.reservations import NewReservation
from hostengine.store import StoreError
from hostengine.workflows import drains, runner
from hostengine.workflows.runner import End
from tests.harness import POWER_LIMIT, TEMP
from tests.parts.test_checks import folder, install  # noqa: F401
from tests.services.repair_site import RepairSite
from tests.services.site import REMOTE, USER, refused, rest

NEEDS_RESET = 48
NEEDS_REBOOT = 79
NEEDS_SERVICE = 54
REGISTERING = 2
AS_GRANDCHILD = ("sh", "-c", '"$@"; true', "sh")  # The engine takes its children for its own.
JOB = """
import pathlib, sys
from hostengine.sim.machine import Machine
with Machine(pathlib.Path(sys.argv[1])).job(1):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    for module, name in [
        (context, "FIRST_POLL_S"),
        (context, "LAST_POLL_S"),
        (drains, "RECOVERY_S"),
        (publisher, "PAUSE_S"),
        (publisher, "RETRY_S"),
        (runner, "RETRY_S"),
        (waiting, "RECOUNT_S"),
    ]:
        monkeypatch.setattr(module, name, 0.1)
    site = RepairSite(tmp_path)
    site.run(site.start())
    yield site
    site.close()


def steps(repair):
    return [step["name"] for step in repair["steps"]]


async def waits_for_a_job(site, xid=NEEDS_RESET):
    site.scheduler.work = ["job 7"]
    site.machine.raise_xid(1, xid)
    return await site.reaches("waiting", "job 7")


async def power_limit(site):
    reply = await site.engine.requests.send(site.node.inventory.gpus[1], [POWER_LIMIT])
    return reply.values[POWER_LIMIT]


async def test_a_node_is_drained_left_to_its_job_reset_tested_and_returned(site):
    site.configure(diagnostic_level=2)
    await site.modules.config.set(await site.group(site.admin, "gpu:1"), {"power_limit_w": 200})
    assert (await waits_for_a_job(site))["holds_node"]
    assert site.scheduler.reason.startswith("repair 1: GPU 1 (")
    await site.until(lambda: "XID 48" in site.scheduler.reason)
    await site.until(lambda: "xid_48" in site.scheduler.published)
    assert site.count("gpu_reset") == 0
    site.scheduler.work = []
    repair = await site.reaches("done", "of level 2, has passed")
    assert steps(repair) == ["drain", "wait", "reset", "wait", "diagnose", "resume"]
    assert site.scheduler.changes == ["drain", "resume"]
    assert await power_limit(site) == 200
    await site.until(lambda: site.scheduler.published == [] and "repair_done" in site.scheduler.announced)
    card = await site.services.recordings.get_card(site.admin, "1")
    assert (card["counts"]["repair"], card["counts"]["diagnostic"]) == ({"done": 1}, {"passed": 1})


@pytest.mark.parametrize(("xid", "remedy"), [(NEEDS_RESET, "reset"), (NEEDS_REBOOT, "reboot")])
async def test_a_kill_before_and_after_each_step_changes_nothing(site, monkeypatch, xid, remedy):
    passed = []
    is_stuck = asyncio.Event()

    async def stick(*point):
        if point not in passed:
            passed.append(point)
            is_stuck.set()
            await asyncio.Event().wait()

    def stopping(act):
        async def stopped(context, run):
            point = (run.workflow.step.name, any(attempt.is_over for attempt in run.data.attempts))
            await stick("before", *point)
            answer = await act(context, run)
            await stick("after", *point)
            return answer

        return stopped

    for stage, (act, needs_disk) in repairs.STEPS.items():
        monkeypatch.setitem(repairs.STEPS, stage, (stopping(act), needs_disk))
    await site.modules.config.set(await site.group(site.admin, "gpu:1"), {"power_limit_w": 200})
    await site.kill()
    site.machine.raise_xid(1, xid)
    while not site.repairs or site.repairs[0]["ended"] is None:
        await site.until(lambda: is_stuck.is_set() or site.scheduler.wants_reboot or site.count("repair_done"))
        if not site.count("repair_done"):
            is_stuck.clear()
            await site.kill(reboots=site.scheduler.wants_reboot)
    assert [each["state"] for each in site.repairs] == ["done"]
    assert {point[:2] for point in passed} == {
        (when, name) for when in ("before", "after") for name in ("drain", "wait", remedy, "diagnose", "resume")
    }
    assert site.scheduler.changes == (["drain", "resume"] if remedy == "reset" else ["drain", "reboot", "resume"])
    assert site.count("gpu_reset") == (1 if remedy == "reset" else 0)
    assert await power_limit(site) == 200


async def test_a_reset_that_a_kill_cuts_in_half_is_repeated(site, monkeypatch):
    unbind = Cards.unbind

    async def unbind_and_stick(*arguments):
        await unbind(*arguments)
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(Cards, "unbind", unbind_and_stick)
        site.machine.raise_xid(1, NEEDS_RESET)
        await site.until(lambda: site.count("gpu_detached"))
    with refused(Code.IN_USE, "in the middle"):
        await site.cancel()
    site.configure(settle_s=1000)
    await site.kill()
    await site.reaches("waiting", "settle")
    await site.until(lambda: not site.modules.operations.slots_in_reset())
    site.configure(settle_s=0)
    await site.reaches("done")
    assert (site.count("gpu_reset"), site.scheduler.changes) == (1, ["drain", "resume"])


async def test_a_full_disk_holds_up_the_reset_and_not_the_drain(site, monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(site.engine.state_writer.database, "save", refuse)
        site.machine.raise_xid(1, NEEDS_RESET)
        await site.reaches("waiting", "the disk is full")
        assert site.scheduler.changes == ["drain"]
        assert site.count("gpu_reset") == 0
    await site.reaches("done")


async def test_a_worse_fault_joins_and_a_lower_level_takes_its_reboot_back(site):
    await waits_for_a_job(site)
    site.machine.raise_xid(2, NEEDS_REBOOT)
    await site.until(lambda: "XID 79" in site.scheduler.reason)
    site.configure(evict_after_s=0)
    await site.reaches("waiting", "asked to reboot")
    assert site.scheduler.changes == ["drain", "evict", "reboot"]
    site.level = Level.RESET
    await site.kill()
    assert (await site.reaches("cancelled", "taken back"))["holds_node"]
    assert not site.scheduler.wants_reboot
    assert site.count("gpu_reset") == 0


async def test_a_reboot_that_never_comes_fails_and_an_approval_tries_again(site):
    site.configure(reboot_timeout_s=0.3)
    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.reaches("failed", "has not rebooted")
    assert not site.scheduler.wants_reboot
    assert site.scheduler.reason.startswith("repair 1 has failed: GPU 1")
    assert "the node has not rebooted" in site.scheduler.reason
    await site.kill(reboots=True)
    await site.looks_again()
    assert (len(site.repairs), site.scheduler.by) == (1, DrainedBy.ENGINE)
    assert (await site.approve())["id"] == 2
    assert steps(await site.reaches("done", number=2)) == ["drain", "wait", "diagnose", "resume"]
    assert site.scheduler.by is DrainedBy.NOBODY


async def test_after_its_reboot_the_node_is_tested_only_once_the_fabric_is_up(site):
    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.reaches("waiting", "asked to reboot")
    (site.root / "proc/uptime").write_text("30.0 0")
    site.machine.set_value(0, "fabric_state", REGISTERING)
    await site.kill(reboots=True)
    await site.reaches("waiting", "registration with the NVLink fabric is still under way")
    assert site.count("diagnostic_started") == 0
    site.machine.set_value(0, "fabric_state", 0)
    await site.reaches("done")


async def test_another_gpus_pending_remap_gets_a_reset_and_does_not_fail_the_test(site):
    site.machine.set_value(0, "remap_pending", 1)
    await site.until(lambda: site.modules.health.incidents)
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("done")
    assert site.count("gpu_reset") == 2


async def test_an_operator_who_resumes_the_node_is_obeyed_until_there_is_a_new_fault(site):
    await waits_for_a_job(site)
    site.scheduler.by = DrainedBy.NOBODY
    site.scheduler.work = []
    assert not (await site.reaches("cancelled", "someone else has resumed"))["holds_node"]
    await site.kill()
    await site.until(lambda: site.modules.health.has_checked(site.node.inventory.gpus[1].entity, "xid_48", 0))
    assert (len(site.repairs), site.count("gpu_reset"), site.scheduler.changes) == (1, 0, ["drain"])
    site.machine.raise_xid(2, NEEDS_RESET)
    await site.reaches("done", number=2)


async def test_a_job_that_comes_just_before_the_reset_stops_it(site, monkeypatch):
    stored = runner.Runner.stored

    async def with_a_job(self):
        site.scheduler.work = ["job 8"]
        await stored(self)

    monkeypatch.setattr(runner.Runner, "stored", with_a_job)
    site.machine.raise_xid(1, NEEDS_RESET)
    assert steps(await site.reaches("waiting", "job 8"))[-1] == "reset"
    assert site.count("gpu_reset") == 0


@pytest.mark.parametrize("was_first", [True, False])
async def test_anothers_drain_is_waited_for_and_never_undone(site, was_first):
    if was_first:
        site.machine.raise_xid(1, NEEDS_RESET)
    else:
        await waits_for_a_job(site)
    site.scheduler.by = DrainedBy.OTHER
    site.scheduler.reason = "fans"
    site.scheduler.work = []
    assert (await site.reaches("waiting", "fans"))["needs_person"] == "operator"
    assert site.count("gpu_reset") == 0
    if was_first:
        site.scheduler.by = DrainedBy.NOBODY
        await site.reaches("done")
        assert site.scheduler.changes == ["drain", "resume"]
    else:
        await site.approve()
        await site.reaches("done")
        assert (site.scheduler.by, site.scheduler.reason) == (DrainedBy.OTHER, "fans")
    assert site.count("gpu_reset") == 1


async def test_a_hidden_incident_returns_no_node_and_an_acknowledged_one_does(site):
    async def stays(*_):
        return False

    site.machine.raise_xid(1, NEEDS_SERVICE)
    assert (await site.reaches("waiting", "a person"))["needs_person"] == "service"
    with refused(Code.CONFLICT, "nothing that an approval gives"):
        await site.approve()
    await site.modules.latch.detach(0, stays)
    await site.reaches("waiting", "detached on request")
    await site.modules.latch.attach(0, stays)
    await site.reaches("waiting", "a person")
    await site.kill()
    await site.looks_again()
    assert steps(site.repairs[0]) == ["drain", "wait"]
    for incident in await site.services.health.list_incidents(site.admin):
        await site.services.health.acknowledge(site.admin, incident["id"], NewAcknowledgement())
    await site.reaches("done")


async def test_people_are_told_once_of_a_repair_that_needs_them_and_of_its_end(site, monkeypatch):
    sent = []

    async def send(url, message):
        sent.append(message)
        return "sent"

    monkeypatch.setattr(notify, "send", send)
    monkeypatch.setattr(notify, "check", lambda url: None)
    actions = [{"type": "notify", "url": "ntfy://127.0.0.1/gpus"}, {"type": "reset"}]
    new = NewPolicy(conditions={"repair_needs_person": True}, actions=actions, clear_after_s=0)
    assert (await site.services.policies.set_policy(site.admin, 0, new))["conditions"] == new.conditions
    site.machine.raise_xid(1, NEEDS_SERVICE)
    await site.until(lambda: site.count("policy_action") == 2)
    assert sent[0].title.endswith("the node needs attention")
    assert "repair 1 needs a person (service)" in sent[0].lines[0]
    assert "Have the node serviced" in sent[0].lines[1]
    await site.kill()
    await site.looks_again()
    assert len(sent) == 1
    await site.cancel()
    await site.until(lambda: any("`dcgmi_py repair cancel 1 --resume`" in message.lines[1] for message in sent))
    await site.cancel(resume=True)
    await site.until(lambda: len(sent) == 4)
    assert [message.tone for message in sent] == ["failure", "failure", "success", "success"]
    assert site.count("gpu_reset") == 0


async def test_a_repair_that_needs_nobody_tells_nobody(site):
    new = NewPolicy(conditions={"repair_needs_person": True})
    await site.services.policies.set_policy(site.admin, 0, new)
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("done")
    assert site.count("policy_violation") == 0


async def test_an_unbound_gpu_is_no_healthy_one(site):
    site.configure(Level.DRAIN)
    site.machine.raise_xid(1, NEEDS_RESET)
    assert (await site.reaches("waiting", "--repair is drain"))["needs_person"] == "level"
    await asyncio.to_thread(site.machine.unbind, 1, 30)
    await site.reaches("waiting", "is detached (unbound)")
    site.machine.bind(1)
    await site.until(lambda: site.node.inventory.gpus[1].is_attached and site.node.supervisor.is_settled)
    await site.modules.resets.reset([site.node.inventory.gpus[1].binding.bus_id], 60)
    await site.reaches("done")


async def test_the_breaker_is_counted_again_and_a_held_node_goes_on_when_it_closes(site):
    site.scheduler.on_drain = lambda: site.scheduler.ahead.append("n0")
    site.machine.raise_xid(1, NEEDS_RESET)
    repair = await site.reaches("waiting", "the breaker is open")
    assert (repair["needs_person"], repair["holds_node"]) == ("breaker", False)
    assert site.scheduler.changes == ["drain", "resume"]
    site.scheduler.on_drain = lambda: None
    site.scheduler.ahead = []
    await site.reaches("done")
    assert site.count("gpu_reset") == 1


async def test_a_silent_scheduler_is_retried_and_an_unread_breaker_allows_only_a_drain(site):
    site.configure(evict_after_s=0)
    site.scheduler.work = ["job 7"]
    site.scheduler.failing = {"drain", "cluster"}
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("waiting", "drain is broken")
    site.scheduler.failing = {"cluster"}
    await site.reaches("waiting", "cluster is broken")
    await site.looks_again()
    assert site.scheduler.changes == ["drain"]
    assert site.count("scheduler_failed") >= 1
    site.scheduler.failing = set()
    await site.reaches("done")
    await site.until(lambda: site.modules.drains.error is None)


async def test_a_repair_over_the_limit_drains_and_waits_for_an_approval(site):
    site.configure(max_repairs=1)
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("done")
    site.machine.raise_xid(1, NEEDS_RESET)
    repair = await site.reaches("waiting", "needs an approval", number=2)
    assert (repair["needs_person"], repair["holds_node"], site.count("gpu_reset")) == ("limit", True, 1)
    await site.approve(2)
    await site.reaches("done", number=2)
    assert site.count("repair_needs_person") == 1


async def test_a_failed_diagnostic_keeps_the_node_out_until_a_person_returns_it(site):
    site.configure(diagnostic_level=2)
    site.machine.set_value(0, "bit_flip", 1)
    site.machine.raise_xid(1, NEEDS_RESET)
    assert (await site.reaches("failed", "has failed: GPU 0"))["holds_node"]
    assert "diagnostic 1 has failed" in site.scheduler.reason
    assert not (await site.cancel(resume=True))["holds_node"]
    assert site.scheduler.by is DrainedBy.NOBODY
    with refused(Code.CONFLICT, "keeps nothing out"):
        await site.approve()


async def test_a_cancelled_repair_keeps_the_node_out_until_it_is_resumed(site):
    await waits_for_a_job(site)
    cancelled = await site.cancel()
    assert (cancelled["state"], cancelled["holds_node"]) == ("cancelled", True)
    site.scheduler.by = DrainedBy.NOBODY
    await site.until(lambda: not site.repairs[0]["holds_node"])
    site.engine.refresh()
    assert len(site.repairs) == 1
    with refused(Code.UNKNOWN_REPAIR):
        await site.cancel(2)


@pytest.mark.parametrize("has_scheduler", [True, False])
async def test_an_engine_that_may_not_repair_ends_the_open_one_and_leaves_the_node_out(site, has_scheduler):
    scheduler = site.scheduler
    await waits_for_a_job(site)
    scheduler.work = []
    site.level = Level.OFF
    if not has_scheduler:
        site.scheduler = None
    scheduler.failing = {"state"}
    await site.kill()
    await site.reaches("cancelled")
    assert (scheduler.changes, site.count("gpu_reset")) == (["drain"], 0)


async def test_one_gpu_goes_out_alone_where_the_scheduler_has_a_way(site, spawn):
    site.configure(isolate_gpus=True)
    site.scheduler.can_exclude = True
    site.scheduler.work = ["a pod on another GPU"]
    job = spawn([*AS_GRANDCHILD, sys.executable, "-c", JOB, site.root], stdin=PIPE, stdout=PIPE)
    await asyncio.to_thread(job.stdout.readline)
    site.machine.raise_xid(1, NEEDS_RESET)
    repair = await site.reaches("waiting", "held by")
    assert repair["isolated_gpus"] == site.scheduler.excluded == [site.node.inventory.gpus[1].binding.bus_id]
    await asyncio.to_thread(job.communicate)
    repair = await site.reaches("done")
    assert site.modules.diagnostics.find(repair["diagnostic"])["gpus"] == [1]
    assert site.scheduler.excluded == site.scheduler.changes == []

    site.scheduler.can_exclude = False
    site.machine.raise_xid(2, NEEDS_RESET)
    repair = await site.reaches("waiting", "a pod on another GPU", number=2)
    assert "has no way" in repair["steps"][0]["note"]
    assert (repair["isolated_gpus"], site.scheduler.changes) == ([], ["drain"])


async def test_a_second_bad_gpu_takes_the_whole_node_out(site):
    site.configure(isolate_gpus=True)
    site.scheduler.can_exclude = True
    site.machine.raise_xid(1, NEEDS_SERVICE)
    await site.reaches("waiting", "a person")
    site.machine.raise_xid(2, NEEDS_SERVICE)
    await site.until(lambda: site.scheduler.changes == ["drain"])
    await site.cancel(resume=True)
    assert (site.scheduler.excluded, site.scheduler.by) == ([], DrainedBy.NOBODY)


async def test_a_dry_run_changes_nothing_and_a_real_one_follows_once_it_is_allowed(site):
    site.configure(Level.OFF)
    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.until(lambda: "xid_79" in (site.scheduler.published or ()))
    assert site.repairs == []
    site.level = Level.DRY_RUN
    site.scheduler.published = None
    await site.kill()
    repair = await site.reaches("done")
    assert steps(repair) == ["drain", "wait", "reboot", "diagnose", "resume"]
    assert all(step["note"].startswith("would") for step in repair["steps"])
    await site.kill()
    assert (len(site.repairs), site.scheduler.published) == (1, None)
    assert site.scheduler.changes == site.scheduler.announced == []
    site.configure(Level.DRAIN)
    assert not (await site.reaches("waiting", "needs a reboot", number=2))["dry_run"]


async def test_a_dry_run_says_at_its_start_that_the_scheduler_does_not_know_the_node(site):
    site.level = Level.DRY_RUN
    site.scheduler.failing = {"state"}
    await site.kill()
    await site.until(lambda: site.count("scheduler_failed"))
    site.machine.raise_xid(1, NEEDS_REBOOT)
    assert "state is broken" in (await site.reaches("done"))["steps"][0]["note"]


async def test_a_dry_run_takes_up_no_drain_that_an_earlier_engine_has_left(site):
    site.level = Level.DRY_RUN
    await site.kill()
    await site.scheduler.drain("repair 7: GPU 1")
    site.scheduler.reads = 0
    await site.kill()
    await site.until(lambda: site.scheduler.reads)
    assert site.repairs == []


async def test_the_node_is_resumed_only_when_no_workflow_wants_it_out(site):
    await site.modules.drains.hold("maintenance", "an upgrade")
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("waiting", "maintenance is under way")
    await site.modules.drains.release("maintenance")
    assert site.scheduler.by is DrainedBy.ENGINE
    await site.reaches("done")
    assert site.scheduler.changes == ["drain", "resume"]


async def test_the_history_is_bounded_and_no_id_is_given_twice(site):
    async def end(run):
        return End(runner.Progress.DONE)

    site.machine.raise_xid(1, NEEDS_SERVICE)
    await site.reaches("waiting")
    data = site.modules.repairs.current.data
    await site.cancel(resume=True)
    bounded = runner.Runner(site.engine, repairs.REPAIRS, {"end": runner.Action(end)}, kept=2)
    for _ in range(4):
        bounded.start(data, "end")
        await site.until(lambda: not bounded.open)
    assert list(bounded.all) == [3, 4, 5]


async def test_a_reset_that_a_process_holds_up_is_not_tried_again_before_its_time(site, spawn, monkeypatch):
    job = spawn([*AS_GRANDCHILD, sys.executable, "-c", JOB, site.root], stdin=PIPE, stdout=PIPE)
    await asyncio.to_thread(job.stdout.readline)
    site.configure(settle_s=10)
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.reaches("waiting", "held by")
    monkeypatch.setattr(context, "poll_s", lambda run: 3600)
    reads = site.scheduler.reads
    for _ in range(2):
        read_at = site.node.sampled_at(site.node.present[0], TEMP)
        await site.until(lambda: site.node.sampled_at(site.node.present[0], TEMP) > read_at)  # noqa: B023
    assert site.scheduler.reads - reads < 10  # News of the fault may still wake it, once for each incident.
    await asyncio.to_thread(job.communicate)


async def test_only_an_admin_is_told_whose_work_is_in_the_way(site, spawn):
    async def told(caller):
        one = await site.services.repairs.get_repair(caller, 1)
        return str([one, await site.services.repairs.list_repairs(caller)])

    job = spawn([*AS_GRANDCHILD, sys.executable, "-c", JOB, site.root], stdin=PIPE, stdout=PIPE)
    await asyncio.to_thread(job.stdout.readline)
    site.scheduler.work = ["payroll/trainer-0"]
    site.machine.raise_xid(1, NEEDS_RESET)
    for name in ("payroll", "held by"):
        await site.reaches("waiting", name)
        assert name in await told(site.admin)
        assert name not in await told(rest(address=REMOTE)) + await told(rest(uid=USER))
        assert name not in str(site.engine.journal.since(0))
        site.scheduler.work = []
    await asyncio.to_thread(job.communicate)


async def test_a_drain_that_a_boot_has_lost_is_made_again_though_the_breaker_is_open(site):
    site.configure(diagnostic_level=2)
    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.reaches("waiting", "asked to reboot")
    site.scheduler.failing = {"state"}
    site.scheduler.by = DrainedBy.NOBODY
    site.scheduler.ahead = ["n0"]
    site.scheduler.work = ["job 9"]
    await site.kill(reboots=True)
    site.scheduler.failing = set()
    await site.until(lambda: site.scheduler.by is DrainedBy.ENGINE or site.repairs[0]["needs_person"])
    assert site.scheduler.changes == ["drain", "reboot", "drain"]


@pytest.mark.parametrize("is_drained", [True, False])
async def test_a_maintenance_puts_off_a_reboot_that_was_asked_for(site, is_drained):
    async def stays(*_):
        return False

    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.reaches("waiting", "asked to reboot")
    await (site.modules.drains.hold("maintenance", "an upgrade") if is_drained else site.modules.latch.detach(0, stays))
    await site.looks_again()
    assert not site.scheduler.wants_reboot
    await (site.modules.drains.release("maintenance") if is_drained else site.modules.latch.attach(0, stays))
    await site.until(lambda: site.scheduler.wants_reboot)


async def test_a_reservation_puts_off_the_load(site):
    site.configure(diagnostic_level=2)
    held = await site.services.reservations.reserve(site.admin, NewReservation(entities=["0"], hold_s=600))
    site.machine.raise_xid(1, NEEDS_RESET)
    await site.until(lambda: site.count("diagnostic_started") or "GPU 0 is reserved" in str(site.repairs))
    assert not site.count("diagnostic_started")
    await site.services.reservations.end_reservation(site.admin, held["id"])
    await site.reaches("done", "of level 2, has passed")


async def test_a_gpu_that_is_handed_over_puts_off_a_reboot(site):
    await site.services.devices.hand_over(site.admin, "0", HandoverOperation())
    site.machine.raise_xid(1, NEEDS_REBOOT)
    await site.reaches("waiting", "virtual machines")
    assert not site.scheduler.wants_reboot
    await site.services.devices.take_back(site.admin, "0", HandoverOperation())
    await site.until(lambda: site.scheduler.wants_reboot)


@pytest.mark.parametrize("reason", ["repair 1: GPU 1: XID 48", "maintenance"])
async def test_a_drain_that_was_never_stored_ends_with_a_test(site, reason):
    site.scheduler.by = DrainedBy.ENGINE
    site.scheduler.reason = reason
    site.scheduler.failing = {"state"}
    await site.kill()
    site.scheduler.failing = set()
    repair = await site.reaches("done", "has passed")
    assert reason in repair["summary"]
    assert site.scheduler.changes == ["resume"]


@pytest.mark.parametrize(
    ("by", "reason"),
    [
        (DrainedBy.OTHER, "repair 1: fans"),
        (DrainedBy.ENGINE, "health check: health is unknown"),
        (DrainedBy.ENGINE, "repair 1 has failed: GPU 1"),
        (DrainedBy.ENGINE, "maintenance failed: it exited with 1"),
    ],
)
async def test_a_drain_of_the_hooks_or_for_a_person_is_not_taken_over(site, by, reason):
    site.scheduler.by = by
    site.scheduler.reason = reason
    site.scheduler.failing = {"state"}
    await site.kill()
    await site.until(lambda: site.modules.drains.error)
    site.scheduler.failing = set()
    await site.until(lambda: site.modules.drains.error is None)
    assert site.repairs == []


async def test_a_sites_check_drains_and_does_no_more(site, folder):  # noqa: F811
    (folder / ".full").touch()
    install(folder, f"[ ! -e {folder}/.full ] || {{ echo scratch is full; exit 2; }}", "scratch")
    site.checks = CheckSettings(folder, interval_s=1)
    site.configure(evict_after_s=0)
    site.scheduler.work = ["job 7"]
    await site.kill()
    await site.reaches("waiting", "scratch is full")
    (folder / ".full").unlink()
    assert steps(await site.reaches("done")) == ["drain", "wait", "resume"]
    assert site.scheduler.changes == ["drain", "resume"]


async def test_a_warning_that_names_a_reset_is_repaired_only_where_the_site_says_so(site):
    site.machine.set_value(0, "remap_pending", 1)
    await site.until(lambda: site.modules.health.incidents)
    site.engine.refresh()
    assert site.repairs == []
    site.configure(repair_warnings=True)
    assert steps(await site.reaches("done")) == ["drain", "wait", "reset", "wait", "diagnose", "resume"]
