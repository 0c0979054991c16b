"""The bounds on slow clients, with their limits turned down."""

import asyncio
import errno
import json
import re
import resource
import socket
import ssl
from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest
import trustme
import uvloop

from hostengine.api import connection, document, listener, parser, responses, routing, server
from hostengine.api.app import create_app
from hostengine.services import Caller, Connection, TokenCheck, WireProtocol

REQUEST = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"


async def app(scope, receive, send):
    while scope["path"] != "/hasty" and (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"x" * (2**25 if scope["path"] == "/large" else 1)})


def with_server(scenario, app=app, tls=None, shortcut=None):
    async def main():
        link = socket.create_server(("127.0.0.1", 0))
        address = link.getsockname()
        running = server.serve(app, link, [], tls, shortcut=shortcut)
        try:
            return await asyncio.wait_for(scenario(partial(asyncio.open_connection, *address)), 20)
        finally:
            running.close()

    return uvloop.run(main())


async def remainder(reader):
    try:
        return await reader.read()
    except ConnectionResetError:
        return b""


@pytest.mark.parametrize(
    "sent", [b"", b"GET / HT", b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"], ids=["nothing", "head", "body"]
)
def test_an_unfinished_request_is_dropped(monkeypatch, sent):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.1)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(sent)
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_a_body_that_ends_after_its_answer_does_not_keep_the_connection(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.5)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET /hasty HTTP/1.1\r\nContent-Length: 1\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(b"x")
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_an_endless_head_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 60)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET / HTTP/1.1\r\nX: " + b"x" * 2 * connection.HEAD_BYTES)
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.5)

    async def scenario(connect):
        dropped, drop = asyncio.Event(), connection.HttpConnection.drop
        monkeypatch.setattr(connection.HttpConnection, "drop", lambda self: (drop(self), dropped.set()))
        reader, writer = await connect()
        writer.write(REQUEST.replace(b"/", b"/large", 1))
        await dropped.wait()
        return len(await remainder(reader))

    assert with_server(scenario) < 2**25


def test_idle_connections_make_way_for_a_new_one(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS", 4)
    monkeypatch.setattr(connection, "PATIENCE_S", 60)

    async def scenario(connect):
        idle = [await connect() for _ in range(4)]
        reader, writer = await connect()
        writer.write(REQUEST)
        return await reader.readline(), await remainder(idle[0][0])

    assert with_server(scenario) == (b"HTTP/1.1 200 OK\r\n", b"")


def test_connections_that_send_nothing_go_before_a_scrapers_older_one(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS", 4)
    monkeypatch.setattr(connection, "PATIENCE_S", 60)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(REQUEST)
        await reader.readuntil(b"\r\n0\r\n\r\n")
        silent = [await connect() for _ in range(8)]
        assert await remainder(silent[3][0]) == b""
        writer.write(REQUEST)
        return await reader.readline()

    assert with_server(scenario) == b"HTTP/1.1 200 OK\r\n"


def test_a_large_head_that_arrives_at_once_is_refused():
    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET / HTTP/1.1\r\nX: " + b"x" * connection.HEAD_BYTES + b"\r\n\r\n")
        return await remainder(reader)

    assert b"200 OK" not in with_server(scenario)


def test_a_few_pipelined_requests_are_answered_and_a_flood_of_them_is_dropped(caplog):
    async def scenario(connect):
        reader, writer = await connect()
        for _ in range(2):
            writer.write(REQUEST * connection.PIPELINE)
            for _ in range(connection.PIPELINE):
                await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.write(REQUEST * 1000)
        return await remainder(reader)

    assert with_server(scenario) == b""
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize("queued", [0, 3])
def test_a_stream_that_never_rests_ends_with_its_connection(queued):
    ended = asyncio.Event()

    async def pieces():
        yield "first"
        while True:
            ready = asyncio.get_running_loop().create_future()
            asyncio.get_running_loop().call_soon(lambda ready=ready: ready.done() or ready.set_result(None))
            await ready

    async def streaming(scope, receive, send):
        scope[connection.CONNECTION].hold(Mock(is_open=True))
        await responses.PiecewiseResponse(pieces())(scope, receive, send)
        ended.set()

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(REQUEST + REQUEST * queued)
        await reader.readuntil(b"first")
        writer.close()
        return await ended.wait()

    assert with_server(scenario, streaming)


def answer_at_once(scope):
    if scope["path"] == "/broken":
        raise KeyError
    return None if scope["path"] == "/app" else (200, [(b"content-length", b"1")], b"q")


def test_a_shortcut_answers_only_in_turn_and_a_head_gets_no_body():
    async def scenario(connect):
        reader, writer = await connect()
        writer.write(REQUEST.replace(b"GET", b"HEAD"))
        await reader.readuntil(b"\r\n\r\n")
        writer.write(REQUEST.replace(b"/", b"/app", 1) + REQUEST * 2)
        writer.write_eof()
        return await remainder(reader)

    received = with_server(scenario, shortcut=answer_at_once)
    assert received.startswith(b"HTTP/1.1 200")
    assert re.findall(rb"\r\n([xq])", received) == [b"x", b"x", b"q"]


def test_a_failure_gets_a_500_and_is_logged(caplog):
    async def failing(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"name", b"a\r\nother: b")]})

    async def scenario(connect):
        statuses = []
        for path in (b"/broken", b"/app"):
            reader, writer = await connect()
            writer.write(REQUEST.replace(b"/", path, 1))
            statuses.append((await remainder(reader)).split()[1])
        return statuses

    assert with_server(scenario, failing, shortcut=answer_at_once) == [b"500", b"500"]
    assert [record.exc_info[0] for record in caplog.records] == [KeyError, ValueError]


def test_an_unused_connection_is_closed_and_one_that_awaits_its_answer_is_not(monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(connection, "PATIENCE_S", 60)
    finish = asyncio.Event()

    async def slow(scope, receive, send):
        if scope["path"] == "/slow":
            await finish.wait()
        await app(scope, receive, send)

    async def scenario(connect):
        waiting, writer = await connect()
        writer.write(REQUEST + REQUEST.replace(b"/", b"/slow", 1))
        await waiting.readuntil(b"0\r\n\r\n")
        unused, other_writer = await connect()
        other_writer.write(REQUEST)
        await remainder(unused)
        finish.set()
        return await remainder(waiting)

    assert b"200 OK" in with_server(scenario, slow)


def test_a_body_is_asked_for_and_may_be_larger_than_what_is_held():
    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % 2**22)
        asked = await reader.readuntil(b"\r\n\r\n")
        writer.write(bytes(2**22))
        return asked, await reader.readline()

    assert with_server(scenario) == (b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 200 OK\r\n")


def test_the_cap_on_connections_follows_the_limit_on_descriptors(monkeypatch):
    caps = []
    for descriptors in (1024, 65_536):
        monkeypatch.setattr(resource, "getrlimit", lambda kind, limit=descriptors: (limit, limit))
        caps.append(listener.most_connections())
    assert caps == [170, 512]


def test_connections_that_never_begin_their_handshake_make_way(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS", 4)
    monkeypatch.setattr(listener, "PATIENCE_S", 60)
    authority = trustme.CA()
    served = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(served)
    authority.configure_trust(trusting := ssl.create_default_context())

    async def scenario(connect):
        silent = [await connect() for _ in range(8)]
        reader, writer = await connect(ssl=trusting)
        writer.write(REQUEST)
        return await reader.readline(), [await remainder(reader) for reader, _ in silent[:5]]

    assert with_server(scenario, tls=served) == (b"HTTP/1.1 200 OK\r\n", [b""] * 5)


def test_busy_connections_keep_no_one_out_and_push_out_neither_the_holder_nor_another_caller(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS", 6)
    monkeypatch.setattr(listener, "share_of_peer", lambda uid, address: address)
    finish = asyncio.Event()

    async def slow(scope, receive, send):
        token = TokenCheck.RIGHT if scope["path"] == "/holder" else TokenCheck.ABSENT
        scope[connection.CALLER] = Caller(WireProtocol.REST, Connection(), token)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await finish.wait()
        await send({"type": "http.response.body", "body": b"done"})

    async def scenario(connect):
        async def ask(path, host="127.0.0.1"):
            reader, writer = await connect(local_addr=(host, 0))
            writer.write(b"GET %s HTTP/1.1\r\nConnection: close\r\n\r\n" % path)
            await reader.readuntil(b"\r\n\r\n")
            return reader, writer

        asked = [await ask(b"/", "127.0.0.2"), await ask(b"/holder"), *[await ask(b"/") for _ in range(12)]]
        finish.set()
        return [b"done" in await remainder(reader) for reader, _ in asked]

    answered = with_server(scenario, slow)
    assert (answered[0], answered[1], answered[-1], sum(answered)) == (True, True, True, 6)


def test_requests_mean_the_same_wherever_they_are_split():
    sent = (
        b"POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\non\r\n1\r\ne\r\n0\r\nLate: x\r\n\r\n"
        b"POST /b HTTP/1.1\r\nConnection: Upgrade\r\nEmpty:\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\ntwo"
        b"\r\nGET /c HTTP/1.0\r\n\r\n"
    )

    def read(*pieces):
        reader = Mock()
        reading = parser.RequestParser(reader)
        for piece in pieces:
            reading.feed(piece)
        heads = [call.args[0] for call in reader.on_request.call_args_list]
        return heads, b"".join(call.args[0] for call in reader.on_body.call_args_list), reader.on_request_end.call_count

    heads, bodies, ends = read(sent)
    assert ([head.scope["path"] for head in heads], bodies, ends) == (["/a", "/b", "/c"], b"onetwo", 3)
    for offset in range(1, len(sent)):
        assert read(sent[:offset], sent[offset:]) == (heads, bodies, ends)


def test_a_client_of_http_1_0_gets_neither_chunks_nor_a_100():
    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"POST / HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n!")
        return await remainder(reader)

    assert with_server(scenario) == b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nx"


def test_a_large_request_may_follow_an_answer_whose_task_has_yet_to_end():
    finish = asyncio.Event()

    async def lingering(scope, receive, send):
        await app(scope, receive, send)
        await finish.wait()

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(REQUEST)
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(b"POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 70000\r\n\r\n" + bytes(70_000))
        other_reader, other_writer = await connect()  # By its answer, the server has read the first connection too.
        other_writer.write(REQUEST)
        await other_reader.readuntil(b"0\r\n\r\n")
        finish.set()
        return await remainder(reader)

    assert with_server(scenario, lingering).startswith(b"HTTP/1.1 200")


def test_routes_that_cannot_be_loaded_give_the_usual_error_and_are_tried_again(monkeypatch):
    async def scenario(connect):
        answers = []
        for _ in range(2):
            reader, writer = await connect()
            writer.write(b"GET /v1/nothing HTTP/1.0\r\n\r\n")
            answers.append(json.loads((await remainder(reader)).partition(b"\r\n\r\n")[2])["code"])
            monkeypatch.undo()
        return answers

    monkeypatch.setattr(routing, "import_module", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    assert with_server(scenario, create_app(AsyncMock(), "token")) == ["internal", "unknown_route"]


def test_a_writer_of_the_openapi_document_that_fails_is_not_started_for_each_request(monkeypatch, tmp_path, caplog):
    starts = tmp_path / "starts"
    monkeypatch.setattr(document, "WRITER", ("sh", "-c", f"echo >> {starts}; [ $(wc -l < {starts}) = 2 ] && echo {{}}"))
    clock = Mock(monotonic=Mock(return_value=0))
    monkeypatch.setattr(document, "time", clock)

    async def scenario(connect):
        async def status():
            reader, writer = await connect()
            writer.write(b"GET /openapi.json HTTP/1.0\r\n\r\n")
            return int((await remainder(reader)).split()[1])

        statuses = [*await asyncio.gather(status(), status()), await status()]
        for _ in range(2):
            clock.monotonic.return_value += 3600
            statuses.append(await status())
        return statuses

    assert with_server(scenario, create_app(AsyncMock(), "token")) == [500, 500, 500, 200, 200]
    assert (starts.read_text(), len(caplog.records)) == ("\n\n", 1)
