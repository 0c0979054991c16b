"""What needs no real API server: the sentinel file, the flags, and answers that a real one does not give."""

import asyncio
import json
import ssl

import pytest
import trustme

from hostengine.options import parse
from hostengine.schedulers.kubernetes import client, sentinel
from hostengine.schedulers.kubernetes.scheduler import Kubernetes
from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from hostengine.schedulers.scheduler import Card, SchedulerError
from tests.harness import free_address

TOKEN = "s3cret"
CARD = Card("00000000:1A:00.0", "GPU-a", 0)


def test_a_sentinel_that_another_wrote_stays(tmp_path):
    path = tmp_path / "reboot-required"
    path.write_text("*** System restart required ***\n")
    sentinel.create(path, "sick")
    sentinel.remove(path)
    assert path.read_text() == "*** System restart required ***\n"


def test_our_sentinel_stays_once_a_package_wants_the_reboot_too(tmp_path):
    path = tmp_path / "reboot-required"
    sentinel.create(path, "sick")
    (tmp_path / "reboot-required.pkgs").write_text("linux-image\n")
    sentinel.remove(path)
    assert path.exists()


def test_a_sentinel_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(SchedulerError, match=r"cannot write .*run/reboot-required"):
        sentinel.create(tmp_path / "run/reboot-required", "sick")


@pytest.mark.parametrize("path", ["/etc/reboot", "/run/../etc/reboot", "/run", "reboot"])
def test_a_sentinel_that_would_outlast_the_boot_is_refused(capsys, path):
    with pytest.raises(SystemExit):
        parse(["--reboot-sentinel", path])
    assert "not a file under /run" in capsys.readouterr().err


def test_the_flags_become_the_settings():
    flags = ["--kubernetes-drain=cordon", "--kubernetes-gpu-nodes=pool=gpu", "--reboot-sentinel=/run/kured/now"]
    assert parse(flags).kubernetes == ("cordon", "pool=gpu", "/run/kured/now")


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Calls a method, while a server on loopback gives `answer` to everything. With None, no server listens."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text(TOKEN)
    host, port = free_address().split(":")
    monkeypatch.setattr(client, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", port)

    async def call(answer, method, *arguments):
        async def serve(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            status, body = answer
            writer.write(f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            await writer.drain()
            writer.close()

        scheduler = Kubernetes("n1", tmp_path, KubernetesSettings())
        async with await asyncio.start_server(serve, host, port, ssl=context, start_serving=bool(answer)):
            return await getattr(scheduler, method)(*arguments)

    return lambda *arguments: asyncio.run(call(*arguments))


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (None, "no answer from the API server"),
        ((502, f"<pre>Authorization: Bearer {TOKEN}</pre>"), "502: it is failing"),
        ((403, json.dumps({"kind": "Status", "message": f"not {TOKEN}"})), r"403.*\(not \.\.\.\)"),
        ((200, "<html>"), "not JSON"),
        ((200, "[" * 10_000), "not JSON"),
        ((500, "[" * 10_000), "500: it is failing"),
        ((200, "[]"), "not as expected"),
        ((200, "{}"), "not as expected"),
    ],
)
@pytest.mark.parametrize("call", [("state",), ("cluster",), ("drain", "sick"), ("evict",), ("publish", [])])
def test_a_bad_answer_is_an_error_without_the_token(ask, answer, text, call):
    with pytest.raises(SchedulerError, match=text) as caught:
        ask(answer, *call)
    assert TOKEN not in str(caught.value)


def test_an_answer_has_a_limit(ask, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_BYTES", 2**20)
    with pytest.raises(SchedulerError, match="not as expected"):
        ask((200, "{}".ljust(2**20)), "state")
    with pytest.raises(SchedulerError, match="over 1 MiB"):
        ask((200, "{}".ljust(2**20 + 1)), "state")


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("token", f"{TOKEN}\nmore", "holds no token"),
        ("token", "", "holds no token"),
        ("ca.crt", "", "holds no certificate"),
        ("ca.crt", "é", "holds no certificate"),
    ],
)
def test_a_broken_account_is_named(ask, tmp_path, name, content, text):
    (tmp_path / name).write_text(content)
    with pytest.raises(SchedulerError, match=f"{name} {text}"):
        ask(None, "state")


def test_a_server_of_another_authority_is_not_trusted(ask, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    with pytest.raises(SchedulerError, match="CERTIFICATE_VERIFY_FAILED"):
        ask((200, "{}"), "state")


@pytest.mark.parametrize("answer", [(404, ""), (200, '{"versions": []}')])
def test_a_cluster_without_device_taints_says_so(ask, answer):
    assert "no DeviceTaintRules" in ask(answer, "exclude", [CARD], "sick")
    assert ask(answer, "exclude", [], "") is None
