"""Messages from a real engine, to a real mail server and a real ntfy on loopback."""

import asyncio
import email
import email.policy
import getpass
import json
import shutil
import ssl
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from dcgmi_py import Client
from hostengine.modules.policy import notify
from hostengine.modules.policy.failure import ActionFailed
from hostengine.modules.policy.stored import Message
from tests.harness import free_address, until

ADDRESSES = "from=gpus@example.org&to=s3cret@example.org"
MESSAGE = Message("node7: GPU 2 needs attention", ("What happened: *it* is hot, @all",), "warning")


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@contextmanager
def mail_server(address, **options):
    host, port = address.split(":")
    server = Controller(Mailbox(), host, int(port), server_hostname="localhost", ready_timeout=30, **options)
    server.start()
    try:
        yield server.handler
    finally:
        server.stop()


def test_mail_that_fails_is_sent_by_the_next_engine_and_its_url_stays_secret(engine, tmp_path):
    address = free_address()
    url = f"mailto://{address}?{ADDRESSES}"
    assert "notifies nobody" in engine.cli("policy", "--test-message", exits=251).stderr
    assert "s3cret" not in engine.cli("policy", "--set", "-T", 85, "--notify", url, exits=254).stderr
    (tmp_path / "urls").write_text(f"# The lab\n{url}\n")
    engine.cli("policy", "--set", "-T", 85, "--notify", tmp_path / "urls", "--clear-after", 0)
    assert "1: not sent to mail: the connection was refused" in engine.cli("policy", "--test-message", exits=253).stdout

    with engine.machine.job(2):
        until(lambda: [each for gpu in engine.client.processes() for each in gpu["processes"] if each["user"]])
        engine.sim("fault", 2, "temperature", 86)
        assert until(lambda: engine.events("policy_action"))[0]["data"]["detail"] == "mail: the connection was refused"
    engine.kill()
    with mail_server(address) as mails:
        engine.restart()
        until(lambda: len(mails), 1)
        engine.sim("heal", 2)
        until(lambda: len(mails), 2)
        assert engine.cli("policy", "--test-message").stdout == "1: sent to mail\n"

    node = engine.client.node()["hostname"]
    assert [mail["Subject"] for mail in mails] == [
        f"{node}: GPU 2 needs attention",
        f"{node}: the alert on GPU 2 has ended",
        f"[test] {node}: messages arrive",
    ]
    assert mails[0].get_content_type() == "text/plain"
    for part in ("What happened: 86 C is over the limit of 85 C", "What to do: ", engine.client.gpu(2)["uuid"]):
        assert part in mails[0].get_content()
    assert f"Affected: {getpass.getuser()} (" in mails[0].get_content()  # Gone by the time that it is sent.

    assert engine.client.policy()["actions"] == [{"type": "notify", "url": url}]
    assert Client(engine.address, token="another").policy()["actions"] == [{"type": "notify", "url": None}]
    assert "s3cret" not in engine.log + engine.scrape() + json.dumps(engine.client.events())
    assert "charset_normalizer" not in Path(f"/proc/{engine.process.pid}/maps").read_text()  # It comes with Apprise.


def test_mail_goes_with_a_password_only_to_a_trusted_server(tmp_path, monkeypatch):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    address = free_address()

    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password == b"s3&cret", handled=False)

    def send(password):
        return asyncio.run(notify.send(f"mailtos://me:{password}@{address}?{ADDRESSES}", MESSAGE))

    with mail_server(address, tls_context=context, auth_required=True, authenticator=check) as mails:
        with pytest.raises(ActionFailed, match="its certificate is not trusted"):
            send("s3%26cret")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with pytest.raises(ActionFailed, match="refuses the user or the password"):
            send("wrong")
        assert (send("s3%26cret"), len(mails)) == ("sent to mail", 1)


@pytest.mark.skipif(not shutil.which("ntfy"), reason="ntfy is not installed")
def test_ntfy_takes_the_message_and_no_proxy_is_asked_for_loopback(spawn, tmp_path, monkeypatch):
    address = free_address()
    (tmp_path / "server.yml").write_text(f'listen-http: "{address}"\n')
    spawn(["ntfy", "serve", "--config", tmp_path / "server.yml"])

    def published():
        try:
            return httpx.get(f"http://{address}/gpus/json?poll=1", trust_env=False).text.splitlines()
        except httpx.TransportError:
            return None

    until(lambda: published() == [])
    monkeypatch.setenv("http_proxy", f"http://{free_address()}")
    assert asyncio.run(notify.send(f"ntfy://{address}/gpus?priority=high", MESSAGE)) == "sent to ntfy"
    message = json.loads(until(published)[0])
    assert (message["title"], message["message"], message["priority"]) == (MESSAGE.title, MESSAGE.lines[0], 4)
    assert "content_type" not in message  # As it has for Markdown.
