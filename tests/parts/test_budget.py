"""How limits, the driver's time and the loop's are shared among callers."""

import asyncio
from contextlib import ExitStack, closing
from unittest.mock import Mock

import httpx
import pytest

from dcgmi_py import Client
from hostengine.api.app import create_app
from hostengine.api.server import serve
from hostengine.core import limits
from hostengine.core.cache import Cache
from hostengine.core.definitions import Definitions
from hostengine.core.entity import Entity
from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch, Need
from hostengine.core.shares import ADMIN_SHARE, Shares
from hostengine.daemon.ports import listen
from hostengine.engine.journal import Journal
from hostengine.engine.streams import Streams
from hostengine.export.access import Logins
from hostengine.modules.jobs import Job, retention
from hostengine.services import Services, turns
from hostengine.services.gate import Gate
from hostengine.services.quotas import Quotas
from hostengine.services.streams import Stream
from tests.harness import POWER, TEMP


def test_each_caller_leaves_as_much_as_it_holds_and_the_holder_has_its_own():
    shares = Shares(64)
    taken = []
    for caller in ("loopback", "user 1000", "user 1001", ADMIN_SHARE):
        taken.append(0)
        while shares.room(caller) >= 1:
            shares.add(caller, 1)
            taken[-1] += 1
    assert taken == [32, 16, 8, 64]
    shares.add("loopback", -32)
    assert shares.room("user 1002") == 20


def test_a_few_users_cannot_take_all_running_jobs():
    def start(user, *counts):
        jobs = [Job("", 0, 0, owner=uid) for uid, count in enumerate(counts) for _ in range(count)]
        retention.within_quota({str(number): job for number, job in enumerate(jobs)}, user)

    start(3, 32, 32, 32, 16)
    start(4, 32, 32, 32, 16, 1)
    with pytest.raises(Refusal, match="your share"):
        start(3, 32, 32, 32, 17)


def test_a_stream_is_charged_for_what_it_covers_also_as_that_grows():
    async def scenario():
        streams = Streams(lambda watches: None, lambda: False)
        engine = Mock(stream=streams.opened)
        quotas = Quotas(Mock(definitions=Definitions()))
        watch = LiveWatch(tuple(range(100)), 0.01)
        gpus = [0]
        with closing(Stream(engine, quotas, "loopback", watch, lambda: gpus)) as stream:
            gpus.append(1)
            stream.charge()
            gpus.append(2)
            with pytest.raises(Refusal, match="30,000 values a second, and loopback has 20,000 left"):
                stream.charge()
            with closing(Stream(engine, quotas, ADMIN_SHARE, watch, lambda: gpus)):
                assert len(streams.open) == 2
        assert (streams.open, quotas.streams) == ([], set())

    asyncio.run(scenario())


def test_streams_that_come_and_go_together_change_the_sampling_once_and_not_while_it_is_behind(monkeypatch):
    monkeypatch.setattr("hostengine.engine.streams.REPLAN_S", 0)
    monkeypatch.setattr("hostengine.engine.streams.SLOWEST_REPLAN_S", 3600)
    is_behind = Mock(side_effect=[True, True, False])

    async def scenario():
        plans = asyncio.Queue()
        streams = Streams(plans.put_nowait, is_behind)
        kept = LiveWatch((150,), 1)
        with ExitStack() as stack:
            stack.enter_context(streams.opened(kept))
            for _ in range(50):
                with streams.opened(LiveWatch((155,), 1)):
                    pass
            assert await plans.get() == [kept]
        assert (await plans.get(), plans.empty(), is_behind.call_count) == ([], True, 3)

    asyncio.run(scenario())


def test_the_sampling_is_behind_well_before_a_value_is_stale():
    cache = Cache()
    gpu = Entity("gpu", "")
    cache.apply({gpu: {TEMP: Need(1, {}), POWER: Need(1, {})}})
    cache.record(gpu, 0, {TEMP: 40, POWER: Missing.NOT_SUPPORTED})
    assert (cache.is_behind(gpu, 1.5), cache.is_behind(gpu, 2.5)) == (False, True)
    cache.record(gpu, 2, {TEMP: 40})
    assert not cache.is_behind(gpu, 2.5)


def test_one_callers_reads_do_not_stand_before_anothers():
    async def scenario():
        gate = Gate(4, 60, "reads")
        inside = []

        async def read(caller):
            async with gate.place(caller):
                inside.append(caller)
                await asyncio.Future()

        tasks = [asyncio.create_task(read(caller)) for caller in ["flood"] * 50 + ["other"] * 50 + [ADMIN_SHARE]]
        await asyncio.sleep(0)
        assert inside == ["flood", "flood", "other", "other", ADMIN_SHARE]
        for task in tasks:
            task.cancel()

    asyncio.run(scenario())


def test_a_place_rests_after_its_use_and_whoever_waits_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("hostengine.services.gate.LONGEST_REST_S", 3600)

    async def scenario():
        gate = Gate(1, 0.01, "reads")
        async with gate.place(ADMIN_SHARE, rest=1e12):
            pass
        with pytest.raises(Refusal, match="too many reads"):
            async with gate.place(ADMIN_SHARE):
                pass

    asyncio.run(scenario())


def test_callers_take_turns_one_in_each_pass_of_the_loop():
    async def scenario():
        loop_time = turns.Turns()
        answered = []

        async def ask(name):
            await loop_time.take("other" if name == "gone" else name, lambda: name == "gone")
            answered.append(name)
            asyncio.get_running_loop().call_soon(answered.append, "|")

        await asyncio.gather(*map(ask, ["flood"] * 3 + ["gone", "other"]))
        return " ".join(answered)

    assert asyncio.run(scenario()) == "flood | gone other | | flood | flood |"


@pytest.mark.parametrize(("work_s", "rests"), [(1, [turns.LONGEST_REST_S] * 3), (0, [])])
def test_the_loop_rests_between_turns_only_while_it_is_busy(monkeypatch, work_s, rests):
    balances = iter(-work_s * number for number in range(1000))
    monkeypatch.setattr(turns, "_balance_s", lambda: next(balances))
    monkeypatch.setattr(asyncio, "sleep", sleep := Mock(wraps=asyncio.sleep))

    async def scenario():
        loop_time = turns.Turns()
        await asyncio.gather(*(loop_time.take("flood", lambda: False) for _ in range(3)))

    asyncio.run(scenario())
    assert [call.args[0] for call in sleep.call_args_list if call.args[0]] == rests


def test_events_come_in_pages_that_the_client_follows_across_a_gap_up_to_the_last_safe_one():
    journal = Journal([])
    for number in range(2 * limits.EVENT_PAGE + 10):
        journal.last_seq += 500 if number == limits.EVENT_PAGE else 0
        journal.record(Notice("gpu_attached", ""))
    safe = [event["seq"] for event in journal.since(0)][:-1]
    engine = Mock(journal=journal, stored=lambda: asyncio.sleep(0), **{"state_writer.safe_seq": safe[-1]})

    async def scenario():
        link = listen(("127.0.0.1", 0), "")
        url = f"http://127.0.0.1:{link.getsockname()[1]}"
        server = serve(create_app(Services(engine, Mock()), "token"), link, [])
        async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as http:
            first = await http.get("/v1/events")
            last = await http.get("/v1/events", params={"since": safe[-3], "limit": 2})
        whole = await asyncio.to_thread(Client(url, token="token").events)
        server.close()
        assert (len(first.json()), first.links["next"]["url"]) == (1000, "/v1/events?since=1000&limit=1000")
        assert (len(last.json()), last.links) == (2, {})
        assert [event["seq"] for event in whole] == safe

    asyncio.run(scenario())


def test_one_address_cannot_fill_the_queue_of_logins(monkeypatch):
    monkeypatch.setattr(Logins, "_is_good", lambda self, encoded: encoded == b"good")

    async def scenario():
        logins = Logins((("prometheus", "hash"),))
        guesses = [logins.status(b"Basic bad", "192.0.2.1") for _ in range(40)]
        return await asyncio.gather(*guesses, logins.status(b"Basic good", "192.0.2.2"))

    assert asyncio.run(scenario()) == [401] * 16 + [429] * 24 + [200]
