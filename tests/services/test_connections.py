"""What ends with a connection."""

import asyncio
import threading

import pytest

from hostengine.core import limits
from hostengine.core.errors import Code
from hostengine.modules import health, jobs, policy
from hostengine.services.health import NewHealthWatch
from hostengine.services.jobs import NewJob, NewProcessWatch
from hostengine.services.policies import NewPolicy
from hostengine.services.samples import NewStream
from tests.harness import POWER_LIMIT, TEMP
from tests.services.site import REMOTE, USER, dcgm, refused


def is_sampled(site, field=POWER_LIMIT):
    return field in site.node.cache.of(site.node.inventory.gpus[0].entity)


def declared(site):
    return [list(site.node.definitions.rows(t)) for t in (health.WATCHES, jobs.PROCESS_WATCHES, policy.POLICIES)]


async def declare_everything_on(site, group):
    await site.watch(site.admin, group)
    await site.services.health.set_health_watch(site.admin, group, NewHealthWatch(systems=["thermal"]))
    await site.services.jobs.watch_processes(site.admin, group, NewProcessWatch())
    await site.services.policies.set_policy(site.admin, group, NewPolicy(conditions={"max_temperature_c": 99}))
    assert declared(site) == [[group]] * 3


async def test_others_see_its_things_until_it_is_closed_and_their_ids_are_not_used_again(site):
    client = dcgm(address=REMOTE)
    other = dcgm(address=REMOTE)
    group = await site.group(client, 0)
    await site.field_group(client)
    await site.watch(client)
    await site.group(other)
    assert await site.ids() == [[2, 3], [4], [1]]
    view = await site.services.groups.get_group(site.admin, group)
    assert (view["entities"], view["temporary"], "owner" in view, is_sampled(site)) == (["gpu:0"], True, False, True)
    client.connection.close()
    assert (await site.ids(), is_sampled(site)) == ([[3], [], []], False)
    assert [await site.group(other), await site.field_group(other), await site.watch(other)] == [4, 5, 2]


async def test_what_was_declared_on_its_group_goes_with_it_but_for_jobs(site):
    client = dcgm(address=REMOTE)
    group = await site.group(client, 0)
    await declare_everything_on(site, group)
    await site.services.jobs.start_job(site.admin, NewJob(id="job", group=group))
    client.connection.close()
    assert (await site.ids(), declared(site)) == ([[], [], []], [[], [], []])
    assert (await site.services.jobs.stop_job(site.admin, "job"))["end"]


async def test_nothing_of_it_is_stored_but_its_ids(site):
    kept = await site.group(site.admin, 1)
    client = dcgm(uid=0)
    await site.field_group(client, "not-for-the-disk")
    await site.watch(client, kept)
    await declare_everything_on(site, await site.group(client, 0))
    async with site.between_writes():
        files = [path.read_bytes() for path in site.folder.glob("state*")]
    assert any(b"field_group" in content for content in files)  # The last id.
    assert not any(b"not-for-the-disk" in content for content in files)

    await site.restart_as_if_killed()
    assert (await site.ids(), declared(site)) == ([[kept], [], []], [[], [], []])
    assert (site.node.definitions.unreadable, site.node.definitions.lost_state) == ((), ())
    assert [await site.group(site.admin), await site.field_group(site.admin), await site.watch(site.admin)] == [4, 5, 3]


async def test_a_close_during_a_write_leaves_nothing_behind(site, monkeypatch):
    database = site.engine.state_writer.database
    save = database.save
    is_saving = threading.Event()
    may_go_on = threading.Event()

    def slow_save(definitions, events):
        if definitions.last_group > 1:
            is_saving.set()
            may_go_on.wait(60)
        save(definitions, events)

    monkeypatch.setattr(database, "save", slow_save)
    client = dcgm(address=REMOTE)
    being_written = asyncio.create_task(site.group(client))
    queued = asyncio.create_task(site.watch(client))
    await asyncio.to_thread(is_saving.wait, 60)
    client.connection.close()
    may_go_on.set()
    with refused(Code.UNKNOWN_GROUP):
        await being_written
    with refused(Code.CONFLICT, "connection has ended"):
        await queued
    assert await site.ids() == [[], [], []]


@pytest.mark.parametrize(
    ("caller", "kept"),
    [
        ({"uid": 0}, [[2], [4], [1]]),
        ({"uid": USER}, [[2], [], []]),
        ({"address": "::1"}, [[2], [4], [1]]),
        ({"address": REMOTE}, [[], [], []]),
    ],
)
async def test_to_persist_needs_both_the_wish_and_the_right(site, caller, kept):
    for persists in (True, False):
        client = dcgm(**caller, persists=persists)
        await site.group(client)
        await site.field_group(client, str(persists))
        await site.watch(client)
        client.connection.close()
        assert await site.ids() == kept


async def test_its_things_count_against_the_engines_limits(site, monkeypatch):
    monkeypatch.setattr(limits, "GROUPS", 1)
    client = dcgm(uid=0)
    await site.group(client)
    with refused(Code.LIMIT):
        await site.group(site.admin)
    client.connection.close()
    await site.group(site.admin)


async def test_its_streams_end_with_it_even_if_they_were_never_read(site):
    client = dcgm(address=REMOTE)
    rounds = await site.services.samples.stream_samples(client, NewStream(fields=[POWER_LIMIT], interval_s=0.05))
    await site.services.events.stream_events(client)
    assert ((await anext(rounds))["rows"][0]["readings"][0]["value"], site.engine.streams) == (300, 2)
    client.connection.close()
    assert (site.engine.streams, [values async for values in rounds]) == (0, [])
    await site.until(lambda: not is_sampled(site))


async def test_a_client_that_has_hung_up_gets_answers_but_no_stream(site):
    waiting = dcgm(address=REMOTE)
    waiting.connection.hang_up()
    assert (await site.services.samples.get_readings(waiting, "0", [TEMP]))["readings"][0]["value"]
    with refused(Code.CONFLICT, "keeps open"):
        await site.services.events.stream_events(waiting)
    streaming = dcgm(address=REMOTE)
    await site.services.events.stream_events(streaming)
    streaming.connection.hang_up()
    assert (waiting.connection.is_closed, streaming.connection.is_closed, site.engine.streams) == (False, True, 0)
