"""Who is on a GPU, who was at a fault, and who may know."""

import asyncio
import json
import os
import pwd
import shutil
import threading
import time
from dataclasses import replace

from hostengine.core.fields import Missing
from hostengine.core.tenant import Allocation, Tenant
from hostengine.hotplug import processes
from hostengine.modules.health.affected import Affected
from hostengine.modules.tenants import TenantSettings, lookups
from hostengine.rules import FAILURE, WARNING
from hostengine.services.jobs import NewJob
from tests.services.site import REMOTE, USER, rest

POD_UID = "aaaaaaaa-0000-0000-0000-000000000000"
IN_POD = f"0::/kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice/cri-containerd-{'c' * 64}.scope\n"


def gpu(site, number=1):
    return site.node.inventory.attached[number].entity


def write_process(site, uid=USER, program="train", started=1, cgroup="0::/user.slice\n"):
    pid = os.getppid()  # The simulator lists only processes that run.
    folder = site.root / f"proc/{pid}"
    (folder / "fd").mkdir(parents=True, exist_ok=True)
    (folder / "status").write_text(f"PPid:\t1\nUid:\t{uid}\t{uid}\n")
    (folder / "comm").write_text(f"{program}\n")
    (folder / "cgroup").write_text(cgroup)
    (folder / "maps").write_text("7f00-7f01 rw-s 0 00:05 9 /dev/nvidia1\n")
    (folder / "stat").write_text(f"{pid} ({program}) S {'0 ' * 18}{started} 0\n")
    return pid


def list_pids(site, *pids):
    with site.machine._changing() as world:
        world.cards[1].pids = list(pids)


async def listed(site, caller=None):
    """Asking makes the engine read the list anew."""
    return (await site.services.jobs.list_processes(caller or site.admin))[1]


async def run(site, **about):
    site.modules.health.watch_all("test", True)
    site.engine.refresh()
    pid = write_process(site, **about)
    list_pids(site, pid)
    return (await listed(site))["processes"][0]


async def end(site):
    list_pids(site)
    shutil.rmtree(site.root / f"proc/{os.getppid()}")
    assert (await listed(site))["count"] == 0


def programs(document):
    return [tenant["program"] for tenant in document.get("tenants", ())]


async def incident(site, rule, caller=None):
    await site.until(lambda: any(each.rule.startswith(rule) for each in site.modules.health.incidents.values()))
    found = await site.services.health.list_incidents(caller or site.admin)
    return next(each for each in found if each["rule"].startswith(rule))


async def events(site, kind, caller=None):
    page = await site.services.events.list_events(caller or site.admin)
    return [each for each in page.events if each["kind"] == kind]


async def all_answers(site, caller):
    services = site.services
    await site.engine.stored()
    stream = await services.events.stream_events(caller, 0)
    answers = [
        await anext(stream),
        await services.events.list_events(caller),
        await services.health.list_incidents(caller),
        await services.health.get_node_health(caller),
        await services.health.get_health(caller, 0),
        await services.jobs.list_processes(caller),
        await services.devices.get_holders(caller),
    ]
    await stream.aclose()
    return ["train" in json.dumps(answer) for answer in answers]


async def test_a_fault_names_the_tenant_that_it_has_killed_and_not_the_next_also_after_a_restart(site):
    await run(site)
    await end(site)
    site.machine.raise_xid(1, 48)
    assert programs(await incident(site, "xid")) == ["train"]
    await run(site, program="next", started=2)
    await site.restart_as_if_killed()
    found = await incident(site, "xid")
    assert programs(found) == ["train"]
    # The driver's wish for a reset is another incident. It may be found later, and then rightly names both.
    raised = [each for each in await events(site, "health_incident") if each["data"]["incident"] == found["id"]]
    for journalled in (raised, await events(site, "xid")):
        assert {tuple(programs(each)) for each in journalled} == {("train",)}


async def test_an_incident_that_strikes_again_names_the_new_tenant_too(site):
    await run(site)
    site.machine.raise_xid(1, 48)
    await incident(site, "xid")
    await end(site)
    await run(site, program="next", started=2)
    site.machine.raise_xid(1, 48)
    health = site.modules.health
    await site.until(lambda: any(each.xid and len(health.affected.of(each)) == 2 for each in health.incidents.values()))
    assert programs(await incident(site, "xid")) == ["train", "next"]


async def test_a_lost_gpu_names_its_tenant_and_another_gpus_fault_does_not(site):
    await run(site)
    site.machine.raise_xid(0, 48)
    site.machine.set_fault(1, "lost")
    await site.until(lambda: site.modules.health.of([gpu(site)]) and site.modules.health.of([gpu(site, 0)]))
    assert [programs(each) for each in await events(site, "gpu_lost")] == [["train"]]

    async def named():
        return {(each["gpu"], *programs(each)) for each in await site.services.health.list_incidents(site.admin)}

    assert await named() == {(0,), (1, "train")}
    await site.restart_as_if_killed()
    await site.until(lambda: site.modules.health.of([gpu(site)]))
    assert await named() == {(0,), (1, "train")}


async def test_a_card_that_has_left_the_bus_names_its_tenant(site):
    await run(site)
    await asyncio.to_thread(site.machine.remove, 1, 30)
    await site.until(lambda: site.modules.health.incidents)
    assert [programs(each) for each in await events(site, "gpu_detached")] == [["train"]]
    assert [programs(each) for each in await site.services.health.list_incidents(site.admin)] == [["train"]]
    site.least_gpus = 2
    await site.restart_as_if_killed()
    assert [programs(each) for each in await site.services.health.list_incidents(site.admin)] == [["train"]]


async def test_names_are_for_their_user_and_admins_until_the_site_opens_them_to_local_users(site):
    await run(site)
    site.machine.raise_xid(1, 48)
    await incident(site, "xid")
    other = rest(uid=USER + 1)
    assert all(await all_answers(site, site.admin))
    assert all(await all_answers(site, rest(uid=USER)))
    assert not any(await all_answers(site, other))
    assert (await incident(site, "xid", other))["hidden_tenants"] == 1
    site.modules.tenants.settings = TenantSettings(names_for_local_users=True)
    assert all(await all_answers(site, other))
    site.modules.tenants.settings = TenantSettings(names_for_local_users=True, names_on_metrics=True)
    for address in ("127.0.0.1", REMOTE):
        assert not any(await all_answers(site, rest(address=address)))


async def test_a_process_is_read_once_off_the_loop_and_a_reused_pid_is_another_tenant(site, monkeypatch):
    threads = []
    read = processes.read_process
    monkeypatch.setattr(lookups, "RECHECK_S", 0)
    monkeypatch.setattr(processes, "read_process", lambda *given: threads.append(threading.get_ident()) or read(*given))
    await run(site)
    assert (await listed(site))["processes"][0]["program"] == "train"
    assert len(threads) == 1
    assert threading.get_ident() not in threads
    write_process(site, uid=USER + 1, program="next", started=2)
    await site.until(
        lambda: [each.tenant.uid for each in site.modules.tenants.on(gpu(site), time.monotonic())] == [USER + 1]
    )


async def test_a_name_server_that_hangs_costs_only_the_name(site, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(lookups, "RECHECK_S", 0)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: answers.wait() and pwd.struct_passwd(("ada", *[""] * 6)))

    def users():
        return [each.tenant.user for each in site.modules.tenants.on(gpu(site), time.monotonic())]

    try:
        await run(site, uid=987_654)
        await site.until(lambda: users() == ["987654"])
    finally:
        answers.set()
    await site.until(lambda: users() == ["ada"])


async def test_an_engine_in_another_pid_namespace_says_so_and_names_only_the_allocation(site):
    (site.root / "proc/1/ns").mkdir(parents=True, exist_ok=True)
    (site.root / "proc/1/ns/pid").symlink_to("pid:[4026532001]")
    assert (await run(site))["uid"] is None
    assert "own container" in (await listed(site))["blind_spot"]
    site.modules.tenants.allocators.append(lambda entity: [Allocation(Tenant(pod="a", namespace="team"))])
    assert [(each["pod"], each["program"]) for each in (await listed(site))["processes"]] == [("a", None)]


async def test_a_process_gets_its_pod_only_where_that_is_certain(site):
    a, b = (Tenant(container="main", pod=name, namespace="team") for name in "ab")
    given = []
    site.modules.tenants.allocators.append(lambda entity: given)
    assert (await run(site, cgroup=IN_POD))["container"] == "c" * 12
    for allocations, pod, others in (
        ([Allocation(a)], "a", []),
        ([Allocation(a), Allocation(b)], None, ["a", "b"]),
        ([Allocation(a, "other"), Allocation(b, POD_UID)], "b", ["a"]),
        ([Allocation(a, "other")], None, ["a"]),
    ):
        given[:] = allocations
        entry = await listed(site)
        assert (entry["processes"][0]["pod"], [each["pod"] for each in entry["allocations"]]) == (pod, others)


async def test_only_a_prologs_record_makes_a_job_a_tenant(site):
    await site.services.jobs.start_job(rest(uid=USER), NewJob(id="made up", gpus=[1], user=USER + 1))
    await site.services.jobs.start_job(site.admin, NewJob(id="7", gpus=[1], user=USER))
    assert [(each["job"], each["uid"]) for each in (await listed(site))["allocations"]] == [("7", USER)]
    assert (await run(site))["job"] == "7"
    assert (await listed(site))["allocations"] == []


async def test_a_gpu_is_idle_only_while_it_is_held_and_its_load_is_read_as_zero(site):
    tenants = site.modules.tenants
    tenants.settings = TenantSettings(idle_after_s=0)

    def load():
        return site.node.latest(gpu(site), 203, time.monotonic())

    await run(site)
    await site.until(lambda: not isinstance(load(), Missing))
    assert tenants.idle(time.monotonic()) == []
    site.machine.set_value(0, "idle", 1)
    site.machine.set_value(1, "idle", 1)
    await site.until(lambda: tenants.idle(time.monotonic()))
    (idle,) = (await site.services.devices.get_holders(site.admin))["idle"]
    assert (idle["gpu"], programs(idle)) == (1, ["train"])
    assert (await listed(site, rest(address=REMOTE)))["idle"]["tenants"] == []
    assert (await site.services.health.get_node_health(site.admin))["incidents"] == []
    tenants.settings = TenantSettings(idle_after_s=3600)
    assert tenants.idle(time.monotonic()) == []
    tenants.settings = TenantSettings(idle_after_s=0)
    assert tenants.idle(time.monotonic() + 60) == []  # Its values are stale by then.


async def test_a_prologs_job_holds_its_gpu_across_a_restart_and_not_across_a_reboot(site):
    await site.services.jobs.start_job(site.admin, NewJob(id="7", gpus=[1], user=USER))
    await site.restart_as_if_killed()
    assert [each["job"] for each in (await listed(site))["allocations"]] == ["7"]
    site.machine.set_boot_id()
    await site.restart_as_if_killed()
    assert (await listed(site))["allocations"] == []


async def test_a_failure_of_the_node_names_everyone_and_its_warning_nobody(site):
    await run(site)
    site.machine.raise_xid(0, 48)
    await incident(site, "xid")
    health = site.modules.health
    fault = replace(next(iter(health.incidents.values())), entity=None, xid=None, since=None, subject="a part")
    faults = [replace(fault, name="failed", severity=FAILURE), replace(fault, name="warned", severity=WARNING)]
    affected = Affected(site.node, site.modules.tenants.at)
    affected.update({each.key: each for each in faults}, health.incidents, time.monotonic())
    assert [[tenant.program for tenant in affected.of(each)] for each in faults] == [["train"], []]


async def test_a_round_that_is_left_out_would_have_noted_nothing_new(site):
    tenants = site.modules.tenants
    given = []
    tenants.allocators.append(lambda entity: given)

    def require_same_as_a_full_round():
        now = time.monotonic()
        tenants.evaluate(now)
        noted = tenants.state_of(gpu(site))
        tenants._updated_from = None
        tenants.evaluate(now)
        assert tenants.state_of(gpu(site)) == noted
        return noted

    states = [require_same_as_a_full_round()]
    await run(site)
    states.append(require_same_as_a_full_round())
    given.append(Allocation(Tenant(job="7")))
    states.append(require_same_as_a_full_round())
    assert states[0] != states[1] != states[2]
