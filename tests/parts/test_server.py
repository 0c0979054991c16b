"""The bounds on slow clients, with their limits turned down."""

import asyncio
import socket

import pytest
import uvloop

from hostengine.api import server

REQUEST = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"


async def app(scope, receive, send):
    while scope["path"] != "/hasty" and (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"x" * (2**25 if scope["path"] == "/large" else 1)})


def with_server(scenario):
    async def main():
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        running = await server.serve(app, listener, [])
        try:
            return await asyncio.wait_for(scenario(lambda: asyncio.open_connection(*address)), 20)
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
    monkeypatch.setattr(server, "PATIENCE_S", 0.1)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(sent)
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_a_body_that_ends_after_its_answer_does_not_keep_the_connection(monkeypatch):
    monkeypatch.setattr(server, "PATIENCE_S", 0.5)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET /hasty HTTP/1.1\r\nContent-Length: 1\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(b"x")
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_an_endless_head_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "PATIENCE_S", 60)

    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET / HTTP/1.1\r\nX: " + b"x" * 2 * server.HEAD_BYTES)
        return await remainder(reader)

    assert with_server(scenario) == b""


def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "PATIENCE_S", 0.5)

    async def scenario(connect):
        dropped, drop = asyncio.Event(), server.Connection.drop
        monkeypatch.setattr(server.Connection, "drop", lambda self: (drop(self), dropped.set()))
        reader, writer = await connect()
        writer.write(REQUEST.replace(b"/", b"/large", 1))
        await dropped.wait()
        return len(await remainder(reader))

    assert with_server(scenario) < 2**25


def test_idle_connections_make_way_for_a_new_one(monkeypatch):
    monkeypatch.setattr(server, "CONNECTIONS", 4)
    monkeypatch.setattr(server, "PATIENCE_S", 60)

    async def scenario(connect):
        idle = [await connect() for _ in range(4)]
        reader, writer = await connect()
        writer.write(REQUEST)
        return await reader.readline(), await remainder(idle[0][0])

    assert with_server(scenario) == (b"HTTP/1.1 200 OK\r\n", b"")


def test_a_large_head_that_arrives_at_once_is_refused():
    async def scenario(connect):
        reader, writer = await connect()
        writer.write(b"GET / HTTP/1.1\r\nX: " + b"x" * server.HEAD_BYTES + b"\r\n\r\n")
        return await remainder(reader)

    assert b"200 OK" not in with_server(scenario)
