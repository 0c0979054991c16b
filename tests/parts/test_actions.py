import asyncio
import os
import socket
import ssl
import threading
import traceback

import pytest
import trustme
import uvloop

from hostengine.modules.policy import program, webhook
from hostengine.modules.policy.failure import ActionFailed
from tests.harness import until

EVENT = {
    "seq": 5,
    "gpu": 1,
    "uuid": "GPU-1",
    "message": "m",
    "data": {"group": 0, "condition": "xid", "value": 79, "injected": False},
}


def install(folder, text, mode=0o755):
    (folder / "act").write_bytes(text)
    (folder / "act").chmod(mode)


@pytest.mark.parametrize(
    ("name", "text", "mode", "words"),
    [
        ("../act", b"#!/bin/sh\n", 0o755, "no path"),
        ("act --now", b"#!/bin/sh\n", 0o755, "no arguments"),
        ("other", b"#!/bin/sh\n", 0o755, "No such file"),
        ("act", b"#!/bin/sh\n", 0o644, "not an executable"),
        ("act", b"#!/bin/sh\n", 0o775, "owner alone"),
        ("act", b"#!/bin/sh\r\necho\r\n", 0o755, "Windows line ends"),
        ("act", b"\xef\xbb\xbf#!/bin/sh\necho\n", 0o755, "byte order mark"),
        ("act", b"#!/no/such/shell\n", 0o755, "interpreter"),
        ("act", b"echo\n", 0o755, "start with #!"),
    ],
)
def test_a_program_that_cannot_or_must_not_run(tmp_path, name, text, mode, words):
    install(tmp_path, text, mode)
    with pytest.raises(ActionFailed, match=words):
        program.find(tmp_path, name)


def test_a_folder_that_others_can_write_to_is_refused_also_behind_a_link(tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o1777)
    install(tmp_path / "open", b"#!/bin/sh\n")
    (tmp_path / "act").symlink_to("open/act")
    for folder in (tmp_path, tmp_path / "open"):
        with pytest.raises(ActionFailed, match="owner alone"):
            program.find(folder, "act")


def test_a_program_is_told_the_name_of_an_entity_that_is_no_gpu(tmp_path):
    install(tmp_path, b'#!/bin/sh\necho "$HOSTENGINE_ENTITY,$HOSTENGINE_GPU,$HOSTENGINE_UUID"\nexit 3\n')
    event = EVENT | {"gpu": None, "uuid": None, "data": EVENT["data"] | {"entity": "pci:0000:c1:00.0"}}
    with pytest.raises(ActionFailed, match="exit code 3") as failure:
        uvloop.run(program.run(tmp_path, "act", event))
    assert failure.value.output == "pci:0000:c1:00.0,,\n"


def test_a_program_that_overstays_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "DEADLINE_S", 1)
    install(tmp_path, b"#!/bin/sh\nyes\n")
    with pytest.raises(ActionFailed, match="killed after 1 s"):
        uvloop.run(program.run(tmp_path, "act", EVENT))


def test_its_children_are_killed_with_it(tmp_path):
    """It rings its runner's alarm itself, since a short deadline could come before it has any."""
    install(tmp_path, f"#!/bin/sh\nsetsid sleep 600 &\necho $! > {tmp_path}/pid\nkill -ALRM $PPID\nyes\n".encode())
    with pytest.raises(ActionFailed, match="killed"):
        uvloop.run(program.run(tmp_path, "act", EVENT))
    until(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}/fd/1"))


def test_a_program_that_is_cancelled_as_it_starts_ends_with_its_children(tmp_path, monkeypatch):
    install(tmp_path, f"#!/bin/sh\nsetsid sleep 600 &\necho $! > {tmp_path}/pid\nwait\n".encode())
    (tmp_path / "pid").touch()

    def child():
        return (tmp_path / "pid").read_text().strip()

    async def scene():
        loop = asyncio.get_running_loop()
        create_output = program.RunnerOutput

        def stall_and_cancel():
            loop.call_soon(lambda: (until(child), running.cancel()))  # As on a busy node, just after the fork.
            return create_output()

        monkeypatch.setattr(program, "RunnerOutput", stall_and_cancel)
        running = asyncio.create_task(program.run(tmp_path, "act", EVENT))
        with pytest.raises(asyncio.CancelledError):
            await running

    uvloop.run(scene())
    until(lambda: not os.path.exists(f"/proc/{child()}/fd/1"), seconds=10)


def test_a_program_has_only_its_own_environment_and_no_blocked_signal(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (tmp_path / "fail").write_text('#!/bin/sh\necho "$HOSTENGINE_SEQ,$SECRET" > "$0.said"\nkill -TERM $$\n')
    (tmp_path / "fail").chmod(0o755)
    with pytest.raises(ActionFailed, match="signal 15"):
        uvloop.run(program.run(tmp_path, "fail", EVENT))
    assert (tmp_path / "fail.said").read_text() == "5,\n"


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1/", "127.0.0.1", "http://", "http://127.0.0.1:99999", "http://127.0.0.1/a\nb"]
)
def test_a_url_that_cannot_work(url):
    with pytest.raises(ActionFailed, match="http://"):
        asyncio.run(webhook.validate(url))


def serve_and(answer, work, tls=None):
    """Runs `work(url)` against a server that handles each connection with `answer`."""
    webhook._client.cache_clear()  # It belongs to one event loop.

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1", backlog=200, ssl=tls) as server:
            return await work(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")

    return uvloop.run(main())


def answering(head):
    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        if head:
            writer.write(b"HTTP/1.1 %s\r\nConnection: close\r\n\r\n" % head)
        await reader.read()
        writer.close()

    return answer


@pytest.mark.parametrize(
    ("head", "words", "retry_after_s"),
    [
        (b"500 X", "HTTP 500", 0),
        (b"429 X\r\nRetry-After: 120", "HTTP 429", 120),
        (b"302 X\r\nLocation: /again", "HTTP 302", 0),
        (None, "no answer in 1 s", 0),
    ],
)
def test_a_webhook_fails_unless_it_answers_with_a_2xx_in_time(monkeypatch, head, words, retry_after_s):
    monkeypatch.setattr(webhook, "DEADLINE_S", 30 if head else 1)
    with pytest.raises(ActionFailed, match=words) as failure:
        serve_and(answering(head), lambda url: webhook.post(url, EVENT))
    assert failure.value.retry_after_s == retry_after_s


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 0),
        ({"retry-after": "7"}, 7),
        ({"retry-after": "9" * 5000}, 3600),
        ({"retry-after": "-7"}, 0),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 90),
        ({"retry-after": "Sunday, 06-Nov-94 08:49:37 GMT"}, 90),
        ({"retry-after": "Sun Nov  6 08:49:37 1994"}, 90),
        ({"retry-after": "Sun, 06 Nov 1994 07:00:00 GMT"}, 0),
        ({"retry-after": "Sun, 06 Nov 1994 07:00:20 GMT", "date": "Sun, 06 Nov 1994 07:00:00 GMT"}, 20),
    ],
)
def test_retry_after_is_seconds_or_a_date_and_has_a_limit(headers, seconds):
    assert webhook.retry_after_s(headers, now=784_111_777 - 90) == seconds


def test_receivers_and_names_that_hang_keep_no_other_action_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "DEADLINE_S", 600)
    install(tmp_path, b"#!/bin/sh\n")
    hung = []
    is_over = threading.Event()
    look_up = socket.getaddrinfo

    def hang_on_some(host, *more, **options):
        if host != "hung.invalid":
            return look_up(host, *more, **options)
        hung.append(host)
        is_over.wait()
        raise socket.gaierror

    async def answer(reader, writer):
        if b"/well" in await reader.readuntil(b"}}"):
            writer.write(b"HTTP/1.1 204 X\r\nConnection: close\r\n\r\n")
        else:
            hung.append(writer)
        await reader.read()
        writer.close()

    async def work(url):
        tries = [asyncio.create_task(webhook.post(each, EVENT)) for each in [url] * 101 + ["http://hung.invalid/"] * 40]
        try:
            await asyncio.to_thread(until, lambda: len(hung), len(tries))
            others = asyncio.gather(program.run(tmp_path, "act", EVENT), webhook.post(f"{url}well", EVENT))
            return await asyncio.wait_for(others, 30)
        finally:
            is_over.set()
            for each in tries:
                each.cancel()
            await asyncio.gather(*tries, return_exceptions=True)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", hang_on_some)
    assert serve_and(answer, work) == ["exit code 0", "HTTP 204"]


def test_a_certificate_that_is_not_trusted_is_named_as_the_cause():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with pytest.raises(ActionFailed, match="not trusted"):
        serve_and(answering(b"204 X"), lambda url: webhook.post(url.replace("http", "https"), EVENT), tls)


def test_a_receiver_that_hangs_up_is_a_failure_of_the_action():
    with pytest.raises(ActionFailed, match="no answer"):
        serve_and(lambda reader, writer: writer.close(), lambda url: webhook.post(url, EVENT))


def test_a_bug_in_a_webhook_is_no_failure_of_the_action_and_its_traceback_has_no_url(monkeypatch):
    async def send(url, event):
        raise KeyError(url)

    url = "http://127.0.0.1/s3cret"
    monkeypatch.setattr(webhook, "_send", send)
    with pytest.raises(RuntimeError, match="KeyError") as raised:
        asyncio.run(webhook.post(url, EVENT))
    logged = "".join(traceback.format_exception(raised.value))
    assert "raise KeyError" in logged
    assert url not in logged
