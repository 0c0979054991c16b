"""Each limit on a request or on what clients can have: what just fits is taken, and one more is not."""

import time

import pytest

from hostengine.core import limits
from hostengine.core.errors import Code
from hostengine.core.fields import FIELDS, named
from hostengine.modules import drills
from hostengine.modules.diagnostics import DiagnosticRequest
from hostengine.modules.policy import destinations
from hostengine.modules.policy.failure import ActionFailed
from hostengine.services.config import NewSettings
from hostengine.services.devices import HandoverOperation, Operation
from hostengine.services.diagnostics import NewDiagnostic, NewLease, Start
from hostengine.services.groups import NewGroup
from hostengine.services.jobs import NewJob
from hostengine.services.policies import parse_policy
from hostengine.services.reservations import NewReservation
from hostengine.services.watches import NewWatch
from tests.harness import TEMP
from tests.services.site import USER, refused, rest

HOOK = {"type": "webhook", "url": "http://127.0.0.1/"}
XID = {"xid": True}

INVALID = {
    "entities": (limits.LIST_LENGTH, lambda count: NewGroup.of(name="a", entities=[0] * count)),
    "parameters": (
        limits.LIST_LENGTH,
        lambda count: NewDiagnostic.of(parameters=dict.fromkeys(map(str, range(count)), "1")),
    ),
    "interval": (limits.MAX_INTERVAL_S, lambda count: NewWatch.of(group=0, interval_s=count, max_age_s=1)),
    "age": (limits.MAX_AGE_S, lambda count: NewWatch.of(group=0, interval_s=1, max_age_s=count)),
    "thresholds": (
        limits.THRESHOLDS,
        lambda count: parse_policy({"thresholds": [{"field": TEMP, "above": 1}] * count}, [], 5),
    ),
    "incidents": (limits.THRESHOLDS, lambda count: parse_policy({"incidents": [{"rule": "xid_48"}] * count}, [], 5)),
    "actions": (
        limits.ACTIONS,
        lambda count: parse_policy(XID, [HOOK | {"url": f"http://127.0.0.1/{each}"} for each in range(count)], 5),
    ),
    "clock": (limits.CLOCK_MHZ, lambda count: NewSettings.of(locked_clocks_mhz=[0, count])),
    "tests": (limits.PARAMETERS, lambda count: NewDiagnostic.of(tests=["pcie"] * count)),
    "lease": (limits.LEASE_S, lambda count: NewLease.of(coordinator="a", ttl_s=count)),
    "GPUs of a node": (limits.GPUS_PER_NODE, lambda count: Start.of(node=0, gpus_per_node=[count])),
    "rendezvous": (
        limits.RENDEZVOUS_LENGTH,
        lambda count: Start.of(node=0, gpus_per_node=[1], rendezvous="00" * ((count + 1) // 2)),
    ),
    "operation": (limits.OPERATION_S, lambda count: Operation.of(timeout_s=count)),
    "handover": (limits.WAIT_S, lambda count: HandoverOperation.of(wait_s=count)),
    "hold": (limits.HOLD_S, lambda count: NewReservation.of(count=1, hold_s=count)),
    "queue": (limits.QUEUED_S, lambda count: NewReservation.of(count=1, wait_s=count)),
}


@pytest.mark.parametrize(("limit", "parse"), INVALID.values(), ids=INVALID)
def test_one_more_is_invalid(limit, parse):
    parse(limit)
    with refused(Code.INVALID, str(limit)):
        parse(limit + 1)


def test_a_notifications_url():
    url = "ntfy://127.0.0.1/".ljust(destinations.URL_LENGTH, "a")
    destinations.require_well_formed(url)
    with pytest.raises(ActionFailed, match="at most 2048 characters"):
        destinations.require_well_formed(f"{url}a")


async def test_names_and_injections(site):
    async def group(length):
        await site.services.groups.create_group(site.admin, NewGroup.of(name="a" * length))

    async def job(length):
        await site.services.jobs.start_job(site.admin, NewJob(id="a" * length))

    async def text(length):
        drills.inject(site.node, gpu, FIELDS[named("NAME")], "a" * length, 1, time.monotonic())

    async def life(seconds):
        drills.inject(site.node, gpu, FIELDS[TEMP], 40, seconds, time.monotonic())

    gpu = next(iter(site.node.inventory.attached))
    longest = {group: limits.NAME_LENGTH, job: limits.JOB_NAME_LENGTH, text: limits.NAME_LENGTH}
    for make, limit in (longest | {life: limits.INJECTION_S}).items():
        await make(limit)
        with refused(Code.INVALID, str(limit)):
            await make(limit + 1)


async def test_running_jobs(site, monkeypatch):
    monkeypatch.setattr(limits, "RUNNING_JOBS", 2)
    jobs = site.services.jobs
    for name in "ab":
        await jobs.start_job(site.admin, NewJob(id=name))
    with refused(Code.LIMIT, "limit of 2 running jobs"):
        await jobs.start_job(site.admin, NewJob(id="c"))
    await jobs.stop_job(site.admin, "a")
    await jobs.start_job(site.admin, NewJob(id="c"))


async def test_reservations_of_one_user_and_of_all(site, monkeypatch):
    async def reserve(caller):
        await site.services.reservations.reserve(caller, NewReservation(count=1, shared=True, hold_s=600))

    monkeypatch.setattr(limits, "USER_RESERVATIONS", 2)
    monkeypatch.setattr(limits, "RESERVATIONS", 8)
    for caller, count, named_limit in ((rest(uid=USER), 2, "may have 2 reservations"), (site.admin, 6, "can be 8")):
        for _ in range(count):
            await reserve(caller)
        with refused(Code.LIMIT, named_limit):
            await reserve(caller)


async def test_running_diagnostics_and_their_reports(site, monkeypatch):
    diagnostics = site.modules.diagnostics
    monkeypatch.setattr(limits, "RUNNING_DIAGNOSTICS", 1)
    monkeypatch.setattr(limits, "DIAGNOSTICS", 2)
    started = []
    for _ in range(3):
        started.append((await diagnostics.start(DiagnosticRequest(level=1), None, None))["id"])
        await site.until(lambda: not diagnostics.running)
    assert sorted(report["id"] for report in diagnostics.all) == started[1:]

    await site.services.diagnostics.take_lease(site.admin, NewLease(coordinator="a"))
    with refused(Code.LIMIT, "limit of 1 running diagnostics"):
        await diagnostics.start(DiagnosticRequest(level=1), None, None)
