"""The connection and the dispatcher, on real sockets, with commands of the test's own and no engine."""

import asyncio
import logging
import socket
import ssl
from collections import Counter
from random import Random
from unittest.mock import Mock

import httpx
import pytest
import trustme
import uvloop
from starlette.responses import PlainTextResponse

from hostengine.api import listener
from hostengine.api.server import serve
from hostengine.core.errors import Code, Refusal
from hostengine.daemon.dcgm import DcgmLoader, for_loopback_only
from hostengine.dcgm import connection, memory, refusals
from hostengine.dcgm.declaration import COMMANDS, Command
from hostengine.dcgm.framing import BODY_BYTES, COMMAND_HEADER, HEADER, MAGIC, Kind, frame
from hostengine.dcgm.layouts import version_word
from hostengine.dcgm.status import Status
from hostengine.services import Services
from tests.services.site import REMOTE, loopback

BARE = "dcgm_core_msg_attach_driver_v1"  # It has only the header.
QUICK, SLOW, BROKEN, CHATTY, REFUSED = range(200, 205)
MIB = 1024 * 1024
REST = PlainTextResponse("REST")


def message(subcommand, request=1, module=0, version=None, length=24, padding=0):
    header = COMMAND_HEADER.pack(length, module, subcommand, 0, 0, version or version_word(BARE, 1))
    return frame(request, Kind.COMMAND, 0, header + bytes(padding))


class Link:
    def __init__(self, reader, writer):
        self.reader = reader
        self.writer = writer
        self.send = writer.write

    async def reply(self):
        _, request, length, _, status = HEADER.unpack(await self.reader.readexactly(HEADER.size))
        await self.reader.readexactly(length)
        return request, status

    async def ask(self, *arguments, **options):
        self.send(message(*arguments, **options))
        return (await self.reply())[1]

    async def closed(self):
        try:
            while await self.reader.read(MIB):
                pass
        except ConnectionError:
            pass


class Bench:
    def __init__(self, monkeypatch):
        self.counts = Counter()
        self.release = asyncio.Event()
        self.waiting = 0
        self.sessions = []
        self._links = []
        for subcommand, handler in enumerate([self._quick, self._slow, self._broken, self._chatty, self._refused], 200):
            versions = {version_word(BARE, 1): Command(handler, BARE, 1, None, False)}
            monkeypatch.setitem(COMMANDS, (0, subcommand), versions)

    async def _quick(self, session, request):
        self.sessions.append(session)

    async def _slow(self, session, request):
        self.sessions.append(session)
        self.waiting += 1
        await self.release.wait()

    async def _broken(self, session, request):
        raise KeyError("a bug")

    async def _chatty(self, session, request):
        self.sessions.append(session)
        for _ in range(24):
            session.send(frame(request.id, Kind.POLICY_NOTIFICATION, 0, bytes(MIB)))

    async def _refused(self, session, request):
        raise Refusal(Code.UNAUTHORIZED, "not for you")

    async def connect(self, **options):
        self._links.append(Link(*await asyncio.open_connection(*self.address, **options)))
        return self._links[-1]

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.005)

    def run(self, scenario, tls=None):
        async def main():
            errors = []
            asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
            link = socket.create_server(("127.0.0.1", 0))
            self.address = link.getsockname()
            self.listener = serve(REST, link, [], tls, DcgmLoader(Services(Mock(), Mock()), [], self.counts).load)
            await asyncio.wait_for(scenario(), 60)
            for each in self._links:
                each.writer.transport.abort()
            await asyncio.wait_for(self.until(lambda: self.listener._count == 0), 30)
            self.listener.close()
            assert not errors

        uvloop.run(main())


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def test_a_slow_command_holds_up_no_other_on_its_connection_up_to_a_bound(bench):
    async def scenario():
        link = await bench.connect()
        link.send(message(SLOW, request=1) + message(QUICK, request=2))
        assert await link.reply() == (2, 0)
        link.send(message(SLOW) * 40)
        await bench.until(lambda: bench.waiting >= connection.COMMANDS_AT_ONCE)
        assert await (await bench.connect()).ask(QUICK) == 0
        assert bench.waiting == connection.COMMANDS_AT_ONCE
        bench.release.set()
        assert [await link.reply() for _ in range(41)] == [(1, 0)] * 41

    bench.run(scenario)


def test_a_command_under_way_sees_its_client_leave(bench):
    async def scenario():
        link = await bench.connect()
        link.send(message(SLOW))
        await bench.until(lambda: bench.waiting)
        link.writer.close()
        await bench.until(lambda: bench.sessions[0].caller.connection.is_closed)
        bench.release.set()

    bench.run(scenario)


def test_what_is_not_served_gets_its_code_and_is_counted_and_the_connection_lives(bench, caplog):
    async def scenario():
        link = await bench.connect()
        assert await link.ask(46) == Status.NOT_SUPPORTED
        assert await link.ask(75, version=99 << 24) == Status.VER_MISMATCH
        assert await link.ask(1, module=2) == Status.MODULE_NOT_LOADED
        assert await link.ask(1, module=99) == Status.BADPARAM
        assert await link.ask(QUICK, length=25) == Status.BADPARAM
        assert await link.ask(QUICK, length=25, padding=1) == Status.BADPARAM
        assert await link.ask(BROKEN) == Status.GENERIC_ERROR
        for subcommand in range(1000, 1010):
            assert await link.ask(subcommand) == Status.FUNCTION_NOT_FOUND
        assert await link.ask(QUICK) == 0

    bench.run(scenario)
    assert bench.counts == {
        ("core_module_denylist", "not_supported"): 1,
        ("core_attach_driver", "ver_mismatch"): 1,
        ("vgpu_start", "module_not_loaded"): 1,
        ("unknown", "exception"): 1,
        ("unknown", "function_not_found"): 10,
    }
    assert "KeyError: 'a bug'" in caplog.text


def test_refusals_are_logged_at_a_bounded_rate(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    clock = Mock(monotonic=Mock(return_value=0))
    monkeypatch.setattr(refusals, "time", clock)
    log = refusals.Refusals(Counter())
    for _ in range(5):
        log.report(loopback(), "detach", Status.NO_PERMISSION, "no")
    assert len(caplog.records) == 1
    for number in range(100):
        log.report(loopback(), f"other {number}", Status.NOT_SUPPORTED, "no")
    assert len(caplog.records) == 1 + refusals.LINES
    clock.monotonic.return_value = refusals.PERIOD_S
    log.report(loopback(), "detach", Status.NO_PERMISSION, "no")
    assert len(caplog.records) == 2 + refusals.LINES


@pytest.mark.parametrize(
    "data",
    [
        b"\xad" + bytes(40),
        HEADER.pack(MAGIC, 1, BODY_BYTES + 1, Kind.COMMAND, 0),
        frame(1, Kind.COMMAND, 0, bytes(23)),
        frame(1, Kind.POLICY_NOTIFICATION, 0, bytes(24)),
    ],
    ids=["magic", "too long", "too short", "type"],
)
def test_a_wrong_header_closes_the_connection_at_once(bench, monkeypatch, data):
    monkeypatch.setattr(connection, "PATIENCE_S", 3600)

    async def scenario():
        link = await bench.connect()
        link.send(data)
        await link.closed()

    bench.run(scenario)


def test_half_a_message_and_a_stalled_reader_are_dropped_and_a_silent_client_is_not(bench, monkeypatch):
    async def scenario():
        silent, waiting, header, body, stalled = [await bench.connect() for _ in range(5)]
        assert await silent.ask(QUICK) == 0
        monkeypatch.setattr(connection, "PATIENCE_S", 0.05)
        waiting.send(message(SLOW))
        await bench.until(lambda: bench.waiting)
        header.send(message(QUICK)[:10])
        body.send(message(QUICK)[:-1])
        stalled.send(message(CHATTY))
        await header.closed()
        await body.closed()
        await bench.until(lambda: bench.sessions[-1].caller.connection.is_closed)
        bench.release.set()
        assert await waiting.reply() == (1, 0)
        assert await silent.ask(QUICK) == 0

    bench.run(scenario)


def test_large_unfinished_messages_share_a_bounded_memory_and_cost_only_their_own_connections(bench, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 3600)
    monkeypatch.setattr(memory, "LIMIT_BYTES", 4 * MIB)

    async def scenario():
        good = await bench.connect()
        assert await good.ask(QUICK) == 0
        hogs = [await bench.connect() for _ in range(12)]
        for hog in hogs:
            hog.send(HEADER.pack(MAGIC, 1, BODY_BYTES, Kind.COMMAND, 0) + bytes(MIB - 100))
        closings = [asyncio.create_task(hog.closed()) for hog in hogs]
        await bench.until(lambda: sum(each.done() for each in closings) >= 8)
        assert await good.ask(46, length=24 + MIB, padding=MIB) == Status.NOT_SUPPORTED
        for each in closings:
            each.cancel()

    bench.run(scenario)


def test_commands_that_outlast_a_dropped_connection_cost_the_others_nothing_until_they_are_too_many():
    def holder():
        made = Mock(is_dropped=False, serves_admin=False)
        made.drop.side_effect = lambda: setattr(made, "is_dropped", True)
        return made

    shared = memory.Memory()
    prompt, first, second = holder(), holder(), holder()
    shared.record("a", prompt, MIB)
    shared.record("b", first, memory.LIMIT_BYTES)
    shared.enforce()
    assert (prompt.is_dropped, first.is_dropped) == (False, True)
    shared.record("b", second, memory.LIMIT_BYTES - MIB // 2)
    shared.enforce()
    assert (prompt.is_dropped, second.is_dropped) == (True, True)


def test_a_client_that_reads_its_large_replies_is_never_dropped(bench, monkeypatch):
    monkeypatch.setattr(memory, "LIMIT_BYTES", 30 * MIB)

    async def scenario():
        link = await bench.connect()
        for _ in range(3):
            link.send(message(CHATTY))
            assert [await link.reply() for _ in range(25)] == [(1, 0)] * 25

    bench.run(scenario)


def test_unread_notifications_count_against_that_memory(bench, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 3600)
    monkeypatch.setattr(memory, "LIMIT_BYTES", MIB)

    async def scenario():
        (await bench.connect()).send(message(CHATTY))
        await bench.until(lambda: bench.sessions and bench.sessions[0].caller.connection.is_closed)

    bench.run(scenario)


def test_replies_that_are_being_made_count_against_that_memory(bench, monkeypatch):
    monkeypatch.setattr(memory, "LIMIT_BYTES", 3 * MIB)

    async def large(session, request):
        session.hold(2 * MIB)
        await bench.release.wait()

    monkeypatch.setitem(COMMANDS, (0, SLOW), {version_word(BARE, 1): Command(large, BARE, 1, None, False)})

    async def scenario():
        hog, good = await bench.connect(), await bench.connect()
        hog.send(message(SLOW) * 2)
        await hog.closed()
        bench.release.set()
        assert [await good.ask(SLOW) for _ in range(3)] == [0, 0, 0]

    bench.run(scenario)


def test_a_full_port_drops_idle_http_connections_before_a_silent_dcgm_client(bench, monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS", 4)

    async def scenario():
        first = await bench.connect()
        assert await first.ask(QUICK) == 0
        flood = [await bench.connect() for _ in range(8)]
        await flood[0].closed()
        for _ in range(8):
            assert await (await bench.connect()).ask(QUICK) == 0
        assert bench.listener._count == 4
        assert await first.ask(QUICK) == 0

    bench.run(scenario)


def test_a_port_with_tls_serves_it_neither_in_the_clear_nor_inside(bench):
    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)

    async def scenario():
        for link in (await bench.connect(), await bench.connect(ssl=client)):
            link.send(message(QUICK))
            await link.closed()
        assert not bench.sessions

    bench.run(scenario, server)


def test_seeded_garbage_split_anywhere_costs_its_own_connection_at_most(bench, monkeypatch):
    random = Random(0)

    async def scenario():
        good = await bench.connect()
        for _ in range(150):
            data = bytearray(message(QUICK) + message(REFUSED) + message(QUICK, length=32, padding=8))
            for _ in range(random.randint(1, 4)):
                data[random.randrange(1, len(data))] = random.choice([0, 1, 0x7F, 0xFF, random.randrange(256)])
            link = await bench.connect()
            cut = random.randrange(1, len(data))
            link.send(data[:cut])
            assert await good.ask(QUICK) == 0
            if not link.writer.is_closing():
                link.send(data[cut:])
            assert await good.ask(QUICK) == 0
            link.writer.close()

    bench.release.set()
    bench.run(scenario)


@pytest.mark.parametrize(("address", "status"), [("127.0.0.1", 200), ("::ffff:127.0.0.1", 200), (REMOTE, 404)])
def test_a_port_that_both_protocols_share_answers_rest_to_loopback_alone(address, status):
    async def ask():
        transport = httpx.ASGITransport(for_loopback_only(REST), client=(address, 1))
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            return await client.get("http://localhost/v1/node")

    assert asyncio.run(ask()).status_code == status
