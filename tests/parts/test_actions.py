import asyncio
import os

import pytest

from hostengine.modules.policy import program, webhook
from hostengine.modules.policy.failure import ActionFailed
from tests.harness import until

EVENT = {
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


def test_a_program_that_overstays_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "DEADLINE_S", 1)
    install(tmp_path, f"#!/bin/sh\nsleep 600 &\necho $! > {tmp_path}/pid\nyes\n".encode())
    with pytest.raises(ActionFailed, match="killed"):
        asyncio.run(program.run(tmp_path, "act", EVENT))
    until(lambda: not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}/fd/1"))


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1/", "127.0.0.1", "http://", "http://127.0.0.1:99999", "http://127.0.0.1/a\nb"]
)
def test_a_url_that_cannot_work(url):
    with pytest.raises(ActionFailed, match="http://"):
        asyncio.run(webhook.vet(url))


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [
        ([503, 204], "HTTP 204, at try 2"),
        ([500, 429, 502], "failed: HTTP 502, at try 3"),
        ([302], "failed: HTTP 302, at try 1"),
        ([None, None, None], "failed: no answer in 1 s, at try 3"),
    ],
)
def test_a_webhook_has_a_deadline_and_bounded_retries(monkeypatch, statuses, outcome):
    monkeypatch.setattr(webhook, "RETRY_AFTER_S", (0, 0))
    monkeypatch.setattr(webhook, "DEADLINE_S", 1)
    webhook._client.cache_clear()  # It belongs to one event loop.
    left = list(statuses)

    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        if status := left.pop(0):
            writer.write(b"HTTP/1.1 %d X\r\nLocation: /again\r\nConnection: close\r\n\r\n" % status)
        await reader.read()
        writer.close()

    async def post():
        async with await asyncio.start_server(answer, "127.0.0.1") as server:
            try:
                return await webhook.post(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", EVENT)
            except ActionFailed as error:
                return f"failed: {error}"

    assert (asyncio.run(post()), left) == (outcome, [])
