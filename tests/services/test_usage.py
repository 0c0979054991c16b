import os
import re
import time
from collections import defaultdict

import pytest

from hostengine.core.errors import Code
from hostengine.core.occupancy import USED
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.tenant import UNKNOWN, Allocation, Occupant, Tenant
from hostengine.export import usage_metrics
from hostengine.modules.ledger import module, readings
from hostengine.modules.ledger.accounts import Usage
from hostengine.modules.ledger.split import split
from hostengine.modules.tenants import matching
from hostengine.modules.tenants.lookups import Known
from tests.services.site import REMOTE, USER, refused, rest

NAMED_USER = re.compile(r'by="user",key="[^(]')
POD = Tenant(container="main", pod="train", namespace="ml")


@pytest.fixture(autouse=True)
def _charge_each_second(monkeypatch):
    monkeypatch.setattr(module, "INTERVAL_S", 0.2)
    monkeypatch.setattr(module, "SETTLE_S", 0)
    monkeypatch.setattr(module, "STEADY_S", 2.5)


async def usage(site, caller=None, by="user"):
    rows = await site.services.usage.get_usage(caller or site.admin, by, None, None)
    return {row["key"]: row for row in rows}


async def charged(site, by, key):
    await site.until(lambda: key in site.modules.ledger.totals()[by])


def held(rows):
    return sum(row["gpu_seconds"] for row in rows.values())


def page(site):
    return "".join(metric.render(site.modules.ledger) for metric in usage_metrics.METRICS)


async def test_an_allocation_is_charged_and_named_only_to_those_who_may_see_it(site):
    first, second, _ = (gpu.entity for gpu in site.node.members(0))
    allocations = {first: [Allocation(POD)], second: [Allocation(Tenant(uid=USER, job="7"))]}
    site.modules.tenants.allocators.append(lambda entity: allocations.get(entity, []))
    await charged(site, "pod", "ml/train")
    assert (await usage(site, by="container")).keys() >= {"ml/train/main", "(none)", "(idle)"}
    assert "7" in await usage(site, rest(uid=USER), "job")
    for stranger in (rest(uid=USER + 1), rest(address=REMOTE)):
        assert "7" not in await usage(site, stranger, "job")
        assert "ml" not in await usage(site, stranger, "namespace")
    assert 'by="namespace",key="ml"' in page(site)
    assert not NAMED_USER.search(page(site))

    tenants = site.modules.tenants
    tenants.settings = tenants.settings._replace(names_for_local_users=True, names_on_metrics=True)
    assert "7" in await usage(site, rest(uid=USER + 1), "job")
    assert "7" not in await usage(site, rest(address=REMOTE), "job")
    await site.until(lambda: NAMED_USER.search(page(site)))
    with refused(Code.INVALID, "since must be before until"):
        await site.services.usage.get_usage(site.admin, "user", 2, 1)
    with refused(Code.INVALID, "Unix seconds"):
        await site.services.usage.get_usage(site.admin, "user", float("nan"), None)


async def test_a_kill_leaves_a_gap_and_the_whole_is_the_cards_time(site):
    await site.until(lambda: len(site.modules.ledger._marks) == 3)
    began = site.modules.ledger._looked_at
    site.modules.tenants.allocators.append(lambda entity: [Allocation(Tenant(uid=USER, job="7"))])
    before = await usage(site)
    await charged(site, "job", "7")
    await site.modules.ledger.save()
    saved_at = site.modules.ledger._looked_at
    await site.until(lambda: site.modules.ledger._looked_at > saved_at)
    await site.restart_as_if_killed()
    await charged(site, "user", "(gap)")
    elapsed_s = site.modules.ledger._looked_at - began
    after = await usage(site, by="job")
    assert 0 < after["7"]["gpu_seconds"] <= 3 * (saved_at - began) + 0.01
    assert after["(gap: engine_down)"]["busy_seconds"] is None
    assert held(after) - held(before) == pytest.approx(3 * elapsed_s, abs=0.02)


async def test_daemons_hold_nothing_and_diagnostics_and_unseen_processes_have_rows_of_their_own(site):
    gpu = site.node.members(0)[0]
    daemon = Occupant(Tenant(0, "root"), gpu.entity, NvmlProcess(os.getpid(), 1, 90, 0), is_system=True)
    unseen = Occupant(UNKNOWN, gpu.entity, NvmlProcess(2, 1, None, None))

    def users(*occupants, is_tested=False):
        [whole] = readings.read(site.node, gpu, occupants, is_tested, time.monotonic()).partitions
        return {account.user: load for account, load in whole.loads.items()}

    assert users(daemon) == {}
    assert users(daemon, is_tested=True) == {"(system)": 90}
    assert users(daemon, unseen, Occupant(POD, gpu.entity)) == {"(unknown)": 1, "(none)": 0}


async def test_time_that_waits_to_be_split_goes_to_those_who_held_the_card_then(site, monkeypatch):
    monkeypatch.setattr(module, "STEADY_S", 14)
    ledger = site.modules.ledger
    holder = ["early"]
    await site.until(lambda: len(ledger._marks) == 3)
    began = ledger._looked_at
    site.modules.tenants.allocators.append(lambda entity: [Allocation(Tenant(job=holder[0]))])
    await site.until(lambda: ledger._looked_at > began + 2.5)
    changed = ledger._looked_at
    holder[0] = "late"
    await charged(site, "job", "late")
    rows = await usage(site, by="job")
    assert rows["early"]["gpu_seconds"] == pytest.approx(3 * (changed - began), abs=0.01)


@pytest.mark.parametrize(("used_mib", "users"), [(300, []), (9000, ["(unknown)"])])
async def test_memory_in_use_with_no_process_listed_is_not_idle_time(site, used_mib, users):
    gpu = site.node.members(0)[0]
    await site.engine.first_reading(readings.WATCH)
    now = time.monotonic()
    site.node.cache.record(gpu.entity, now, {USED: used_mib, readings.FREE: 24_000 - used_mib, PROCESSES.id: ()})
    [whole] = readings.read(site.node, gpu, [], False, now).partitions
    assert [account.user for account in whole.loads] == users


def billed(site, by, running, allocations=()):
    """The seconds held and busy, of 60 busy ones. Each process is a tenant, its pod's UID and its load."""
    gpu = site.node.members(0)[0]
    processes = [NvmlProcess(pid, 1, load, 0) for pid, (_, _, load) in enumerate(running)]
    known = {pid: Known(b"", tenant, pod_uid, False) for pid, (tenant, pod_uid, _) in enumerate(running) if tenant}
    occupants = matching.occupants(gpu.entity, processes, known, allocations)
    [whole] = readings.read(site.node, gpu, occupants, False, time.monotonic()).partitions
    totals = defaultdict(Usage)
    for account, each in split([whole._replace(busy=1)], 60, 0).items():
        totals[getattr(account, by)].add(each)
    return {key: (round(each.seconds), round(each.busy_seconds)) for key, each in totals.items()}


ANN = Tenant(1000, "ann", "train")
BOB = Tenant(1001, "bob", "train")
MPS = Tenant(0, "root", "nvidia-cuda-mps")


async def test_an_mps_servers_load_is_its_clients_and_a_user_cannot_pass_a_load_on_by_that_name(site):
    clients = [(ANN, None, 0), (BOB, None, 0)]
    assert billed(site, "user", [(MPS, None, 90), *clients]) == {"ann": (30, 30), "bob": (30, 30)}
    bobs = BOB._replace(program=MPS.program)
    assert billed(site, "user", [(bobs, None, 90), *clients]) == {"ann": (30, 0), "bob": (30, 60)}
    assert billed(site, "user", [(bobs, None, 90)]) == {"bob": (60, 60)}
    in_pods = [(MPS._replace(container="a"), "plugin", 90), (ANN._replace(container="b"), "own", 0)]
    assert billed(site, "namespace", in_pods, [Allocation(POD)]) == {"ml": (60, 60)}


async def test_pods_that_share_a_card_hold_all_its_time_also_if_their_processes_cannot_be_told_apart(site):
    pods = [Allocation(POD), Allocation(POD._replace(namespace="web"))]
    running = [(ANN._replace(container=name), name, 40) for name in "ab"]
    assert billed(site, "namespace", running, pods) == {"ml": (30, 0), "web": (30, 0), "(none)": (0, 60)}
    assert billed(site, "namespace", [(None, None, 80)], pods) == {"ml": (30, 0), "web": (30, 0), "(unknown)": (0, 60)}


async def test_a_job_of_a_job_file_and_its_process_are_one_tenant(site):
    job = [Allocation(Tenant(job="7"))]
    assert billed(site, "job", [(ANN, None, 80)], job) == {"7": (60, 60)}
    assert billed(site, "user", [(ANN, None, 80)], job) == {"ann": (60, 60)}
