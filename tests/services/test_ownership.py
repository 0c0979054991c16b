"""What callers without the token may change and see, and how much they may have."""

import os
import time
from dataclasses import replace
from functools import partial

import pytest

from hostengine.core import limits
from hostengine.core.documents import Row, UnreadableRow
from hostengine.core.errors import Code
from hostengine.modules import health, jobs
from hostengine.modules.expiry import Expiry
from hostengine.services.groups import Members
from hostengine.services.health import NewHealthWatch
from hostengine.services.jobs import NewJob, NewProcessWatch
from hostengine.services.policies import NewPolicy
from hostengine.services.samples import NewStream
from tests.harness import POWER, POWER_LIMIT, TEMP
from tests.services.site import REMOTE, USER, dcgm, loopback, refused, rest

DAY_S = 86_400


async def watch_health(site, caller, group, *systems):
    watch = await site.services.health.set_health_watch(caller, group, NewHealthWatch(systems=list(systems)))
    return watch["systems"]


async def test_only_its_maker_and_an_admin_can_change_a_thing(site):
    groups = site.services.groups
    watches = site.services.watches
    makers = [dcgm(uid=USER), dcgm(uid=USER + 1), loopback(), loopback(persists=False), dcgm(address=REMOTE)]
    for maker in [site.admin, *makers]:
        group = await site.group(maker, 0)
        changes = [
            partial(groups.add_to_group, group=group, members=Members(entities=[1])),
            partial(groups.remove_from_group, group=group, members=Members(entities=[0])),
            partial(watches.delete_watch, watch=await site.watch(maker)),
            partial(watches.delete_field_group, field_group=await site.field_group(maker)),
            partial(groups.delete_group, group=group),
        ]
        strangers = [dcgm(uid=USER + 2), dcgm(address=REMOTE, persists=True)]
        if maker is not makers[2]:  # What loopback has kept belongs to all of loopback.
            strangers.append(loopback())
        for change in changes:
            for stranger in strangers:
                with refused(Code.UNAUTHORIZED, "not yours"):
                    await change(stranger)
            await change(maker)
    await groups.delete_group(site.admin, await site.group(makers[0]))
    assert await site.ids() == [[], [], []]


async def test_a_job_is_its_users_or_loopbacks(site):
    service = site.services.jobs
    makers = {"admin": site.admin, "user": rest(uid=USER), "other": dcgm(uid=USER + 1), "loopback": loopback()}
    for name, maker in makers.items():
        await service.start_job(maker, NewJob(id=name))
        for change in (service.stop_job, service.delete_job):
            for stranger in makers.values():
                if stranger not in (maker, site.admin):
                    with refused(Code.UNAUTHORIZED, "not yours"):
                        await change(stranger, name)
            await change(maker, name)


async def test_loopback_keeps_things_with_no_owner_for_a_stated_time(site):
    def rows():
        return [len(site.node.definitions.rows(table)) for table in (health.WATCHES, jobs.PROCESS_WATCHES, jobs.JOBS)]

    def pass_days(days):
        Expiry(site.node).evaluate(time.monotonic() + days * DAY_S)

    group = await site.group(loopback(), 0)
    await site.field_group(loopback())
    await site.watch(loopback())
    await watch_health(site, loopback(), 0, "all")
    await site.services.jobs.watch_processes(loopback(), 0, NewProcessWatch())
    await site.services.jobs.start_job(loopback(), NewJob(id="job"))
    await site.restart_as_if_killed()

    view = await site.services.groups.add_to_group(loopback(), group, Members(entities=[1]))
    assert view.keys() & {"owner", "temporary"} == set()
    assert round((view["expires"] - time.time()) / DAY_S) == 14
    pass_days(13)
    assert (await site.ids(), rows()) == ([[2], [4], [1]], [1, 1, 1])
    pass_days(15)
    assert (await site.ids(), rows()) == ([[], [], []], [0, 0, 1])
    pass_days(63)
    assert rows() == [0, 0, 0]


async def test_loopback_cannot_weaken_an_admins_health_watch(site):
    assert await watch_health(site, loopback(), 0, "pcie") == ["pcie"]
    assert await watch_health(site, loopback(), 0) == []
    await watch_health(site, loopback(), 0, "pcie")
    site.modules.health.watch_all("a flag", True)
    assert "memory" in await watch_health(site, loopback(), 0, "pcie")
    with refused(Code.UNAUTHORIZED, "not yours"):
        await watch_health(site, loopback(), 0)

    await watch_health(site, site.admin, 0, "pcie", "memory")
    assert await watch_health(site, loopback(), 0, "memory") == ["pcie", "memory"]
    for systems in ([], ["thermal"], ["all"]):
        with refused(Code.UNAUTHORIZED, "not yours"):
            await watch_health(site, loopback(), 0, *systems)
    assert site.node.definitions.rows(health.WATCHES)[0].expires is None


async def test_any_dcgm_client_may_watch_the_health_of_a_group_that_ends_with_its_connection(site):
    remote = dcgm(address=REMOTE)
    group = await site.group(remote, 0)
    assert await watch_health(site, remote, group, "pcie") == ["pcie"]
    with refused(Code.UNAUTHORIZED, "not yours"):
        await watch_health(site, loopback(), group)
    with refused(Code.UNAUTHORIZED, "keep_health_watch"):
        await watch_health(site, remote, 0, "pcie")
    remote.connection.close()
    assert site.node.definitions.rows(health.WATCHES) == {}


async def test_loopback_cannot_weaken_an_admins_process_watch(site):
    service = site.services.jobs
    await service.watch_processes(loopback(), 0, NewProcessWatch())
    await service.unwatch_processes(loopback(), 0)
    assert site.node.definitions.rows(jobs.PROCESS_WATCHES) == {}
    await service.watch_processes(site.admin, 0, NewProcessWatch(interval_s=2))
    await service.watch_processes(loopback(), 0, NewProcessWatch(interval_s=3600))
    with refused(Code.UNAUTHORIZED, "not yours"):
        await service.unwatch_processes(loopback(), 0)
    kept = site.node.definitions.rows(jobs.PROCESS_WATCHES)[0]
    assert (kept.interval_s, kept.expires) == (2, None)


async def test_loopback_cannot_take_its_group_from_under_an_admin(site):
    def declarations(caller, group):
        yield lambda: site.watch(caller, group)
        yield lambda: watch_health(site, caller, group, "pcie")
        yield lambda: site.services.jobs.watch_processes(caller, group, NewProcessWatch())
        if caller.is_admin:
            yield lambda: site.services.policies.set_policy(caller, group, NewPolicy(conditions={"xid": True}))

    for number in range(4):
        group = await site.group(loopback(), 0)
        await list(declarations(site.admin, group))[number]()
        with refused(Code.UNAUTHORIZED, "declared on group"):
            await site.services.groups.delete_group(loopback(), group)
        with refused(Code.UNAUTHORIZED, "declared on group"):
            await site.services.groups.remove_from_group(loopback(), group, Members(entities=[0]))
        with refused(Code.UNAUTHORIZED, "declared on group"):
            await site.services.groups.add_to_group(loopback(), group, Members(entities=[1]))
    group = await site.group(loopback(), 0)
    for declare in declarations(loopback(), group):
        await declare()
    await site.services.groups.delete_group(loopback(), group)


async def test_loopbacks_group_does_not_expire_from_under_an_admin(site):
    def pass_a_month(number):
        Expiry(site.node).evaluate(time.monotonic() + 30 * number * DAY_S)

    with_policy, with_watch, with_health, unused = [await site.group(loopback(), 0) for _ in range(4)]
    await site.services.policies.set_policy(site.admin, with_policy, NewPolicy(conditions={"xid": True}))
    await site.watch(site.admin, with_watch)
    await watch_health(site, site.admin, with_health, "pcie")
    await site.watch(dcgm(address=REMOTE), unused)
    await watch_health(site, loopback(), unused, "pcie")
    pass_a_month(1)
    assert list(site.node.definitions.groups) == [with_policy, with_watch, with_health]
    await site.services.policies.delete_policy(site.admin, with_policy)
    pass_a_month(2)
    assert list(site.node.definitions.groups) == [with_watch, with_health]


async def test_nobody_can_take_a_name_that_an_admin_needs(site):
    await site.field_group(loopback(), "heat")
    await site.field_group(site.admin, "heat")
    for caller in (site.admin, loopback()):
        with refused(Code.DUPLICATE):
            await site.field_group(caller, "heat")
    await site.services.jobs.start_job(loopback(), NewJob(id="7"))
    await site.services.jobs.start_job(site.admin, NewJob(id="7"))


@pytest.mark.parametrize("kind", ["group", "field_group", "watch"])
async def test_a_quota_holds_across_a_callers_connections_and_leaves_others_theirs(site, monkeypatch, kind):
    monkeypatch.setattr(limits, "USER_GROUPS", 2)
    names = iter("abcdefgh")

    async def make(caller):
        arguments = [next(names)] if kind == "field_group" else []
        await getattr(site, kind)(caller, *arguments)

    temporary = loopback(persists=False)
    await make(temporary)
    await make(loopback())
    with refused(Code.LIMIT, "may have 2"):
        await make(dcgm(address="127.0.0.2"))
    await make(dcgm(address=REMOTE))
    await make(site.admin)
    temporary.connection.close()
    await make(loopback())


async def test_watches_and_streams_share_the_readers_budget(site, monkeypatch):
    monkeypatch.setattr(limits, "STREAMED_VALUES_PER_S", 20)  # One caller gets half.
    client = dcgm(address=REMOTE)
    three = [TEMP, POWER, POWER_LIMIT]
    group = await site.group(client, 0)
    await site.watch(client, group, three)
    await site.watch(client, 0, [TEMP])
    with refused(Code.LIMIT, "9 values a second, and 192.0.2.7 has 4 left"):
        await site.services.samples.stream_samples(rest(address=REMOTE), NewStream(fields=three))
    await site.services.samples.stream_samples(rest(address=REMOTE), NewStream(fields=[TEMP]))
    with refused(Code.LIMIT, "3 values a second, and 192.0.2.7 has 1 left"):
        await site.services.groups.add_to_group(client, group, Members(entities=[1]))
    with refused(Code.LIMIT, "3 values a second"):  # An admin may fill this group later.
        await site.watch(client, await site.group(site.admin), [TEMP])
    await site.watch(site.admin, 0, three, interval_s=0.1)


async def test_health_and_process_watches_count_against_the_readers_budget(site, monkeypatch):
    monkeypatch.setattr(limits, "STREAMED_VALUES_PER_S", 4)
    remote = dcgm(address=REMOTE)
    for caller in (remote, loopback()):
        group = await site.group(caller, 0)
        with refused(Code.LIMIT, "values a second"):
            await watch_health(site, caller, group, "all")
        seldom = NewHealthWatch(systems=["all"], interval_s=3600)
        await site.services.health.set_health_watch(caller, group, seldom)
    with refused(Code.LIMIT, "values a second"):
        await site.services.jobs.watch_processes(loopback(), 0, NewProcessWatch())
    await watch_health(site, site.admin, 0, "all")
    await site.services.jobs.watch_processes(site.admin, 0, NewProcessWatch())


async def test_those_without_the_token_leave_most_of_the_history_to_the_admins(site):
    days = 3 * limits.SAMPLE_BYTES * DAY_S  # One field on three GPUs, each second.
    assert 8 * days < limits.USER_HISTORY_BYTES / 2 < 9 * days
    await site.watch(loopback(), max_age_s=8 * DAY_S)
    with refused(Code.LIMIT, r"would take 4\.0 MiB, and loopback has 0\.4 MiB left"):
        await site.watch(loopback(), fields=[TEMP], max_age_s=DAY_S)
    await site.watch(dcgm(address=REMOTE), fields=[TEMP], max_age_s=DAY_S)
    await site.watch(site.admin, fields=[POWER], max_age_s=31 * DAY_S)


async def test_secrets_and_others_processes_are_hidden_on_either_protocol(site):
    url = "http://127.0.0.1:1/secret"  # Its policy never fires.
    new = NewPolicy(conditions={"max_temperature_c": 120}, actions=[{"type": "webhook", "url": url}])
    services = site.services
    await services.policies.set_policy(site.admin, 0, new)
    await services.jobs.start_job(site.admin, NewJob(id="job"))

    async def seen_by(caller):
        events = (await services.events.list_events(caller)).events
        (xid,) = [event["data"] for event in events if event["kind"] == "xid"]
        return {
            "url": url in str(await services.policies.get_policy(caller, 0)),
            "pids": (await services.jobs.list_processes(caller))[0]["processes"] is not None,
            "job": (await services.jobs.get_job(caller, "job"))["gpus"][0]["processes"] is not None,
            "xid": "trainer" in str(xid),
        }

    site.machine.raise_xid(0, 13, pid=os.getpid(), program="trainer")
    await site.until(lambda: "trainer" in str(site.engine.journal.since(0)))
    for caller in (site.admin, dcgm(uid=0)):
        assert set((await seen_by(caller)).values()) == {True}
    for caller in (loopback(), dcgm(uid=USER), dcgm(address=REMOTE), rest(uid=USER), rest(address="127.0.0.1")):
        assert set((await seen_by(caller)).values()) == {False}


async def test_the_report_of_a_users_job_is_for_that_user_alone(site):
    service = site.services.jobs
    started = await service.start_job(site.admin, NewJob(id="7", gpus=[1], user=USER))
    assert len(started["uuids"]) == 1
    for caller in (site.admin, rest(uid=USER)):
        assert (await service.get_job(caller, "7"))["gpus"][0]["processes"] is not None
    for caller in (rest(uid=USER + 1), loopback(), rest(address="127.0.0.1")):
        with refused(Code.NO_PERMISSION):
            await service.get_job(caller, "7")
    with refused(Code.UNAUTHORIZED):
        await service.delete_job(rest(uid=USER), "7")

    await service.start_job(rest(uid=USER), NewJob(id="mine", user=USER))
    assert (await service.get_job(rest(uid=USER), "mine"))["gpus"][0]["processes"] is None
    with refused(Code.INVALID):
        await service.start_job(site.admin, NewJob(id="8", group=await site.group(site.admin, 0), gpus=[1]))


async def test_loopback_cannot_replace_a_stored_row_that_this_release_cannot_read(site):
    row = UnreadableRow(Row(health.WATCHES.kind, "0", 99, "{}"), site.node.boot_id, "it is of a later release")
    site.node.amend(lambda old: replace(old, unreadable=(row,)))
    with refused(Code.UNAUTHORIZED, "stored row"):
        await watch_health(site, loopback(), 0, "pcie")
    await watch_health(site, site.admin, 0, "pcie")
    assert site.node.definitions.unreadable == ()
