"""Addresses, tokens, logins and a webhook's URL. Nothing here is resolved or connected to."""

import asyncio
import base64
import socket
from functools import partial
from urllib.parse import urlsplit

import bcrypt
from hypothesis import given
from hypothesis import strategies as st

from dcgmi_py import Client, ClientError
from dcgmi_py.locations import is_loopback, join_address, read_token, split_address
from hostengine.api.app import ROUTES
from hostengine.api.guard import Guard
from hostengine.export.access import Logins
from hostengine.modules.policy import webhook
from hostengine.modules.policy.failure import ActionFailed
from tests.properties.inputs import blanks, near, outcome, printable, words

hosts = st.ip_addresses().map(str) | st.lists(words, min_size=1, max_size=3).map(".".join)
ports = st.integers(1, 65535)
tokens = st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=1, max_size=50)
addresses = near("node7:5555", ":9400", "[::1]:80", "::1", "localhost", using="[]:@")


@given(hosts, ports, ports)
def test_an_address_comes_back(host, port, default):
    assert split_address(join_address(host, port), default) == (host, port)
    assert split_address(host, default) == (host, default)


@given(addresses)
def test_any_address_has_a_usable_port_or_is_refused(text):
    if found := outcome(partial(split_address, default_port=1), text, ValueError):
        assert found[0] in text
        assert 0 < found[1] < 65536


@given(st.sampled_from(["", "http://", "https://", "unix://", "ftp://"]), addresses)
def test_the_client_takes_or_refuses_any_address(scheme, text):
    client = outcome(Client, scheme + text, ClientError)
    assert not client or scheme != "ftp://" or "://" in text


@given(st.ip_addresses() | st.ip_addresses(network="127.0.0.0/8"), words)
def test_no_name_passes_for_loopback_by_its_start(address, suffix):
    assert is_loopback(str(address)) == address.is_loopback
    assert not is_loopback(f"{address}.{suffix}")
    assert not is_loopback(f"localhost.{suffix}")


@given(token=tokens, blank=blanks, end=st.sampled_from(["", "\n", "\r\n\r\n"]), data=st.data())
def test_a_token_reads_the_same_however_it_is_saved(save, token, blank, end, data):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig"]))
    assert read_token(save(f"{blank}{token}{blank}{end}".encode(encoding))) == token


@given(content=st.binary() | near("secret\n"))
def test_any_token_file_gives_what_fits_in_a_header_or_is_refused(save, content):
    if token := outcome(read_token, save(content), ValueError):
        assert (token.isascii(), token.isprintable(), token.split()) == (True, True, [token])


@given(near("Bearer secret", "bearer  secret ", "Basic secret", "Bearer secrets"))
def test_only_the_token_opens_the_api(header):
    async def reach(*_):
        reached.append(True)

    async def receive():
        return {"type": "http.request"}

    async def ignore(_):
        pass

    reached, sent = [], header.encode(errors="replace")
    scope = {"type": "http", "method": "POST", "path": "/v1/groups", "headers": [(b"authorization", sent)]}
    scope |= {"client": ("127.0.0.1", 1), "server": ("127.0.0.1", 2)}
    asyncio.run(Guard(reach, "secret", ROUTES)(scope, receive, ignore))
    assert bool(reached) == (sent[:7].lower() == b"bearer " and sent[7:].strip() == b"secret")


@given(words, printable, st.binary(max_size=20))
def test_only_the_password_opens_the_metrics_port(user, password, junk):
    logins = Logins(((user, bcrypt.hashpw(password.encode()[:72], bcrypt.gensalt(4)).decode()),))

    def status(login):
        return asyncio.run(logins.status(b"Basic " + login))

    right, wrong = (base64.b64encode(f"{user}:{text}".encode()) for text in (password, f"x{password}"))
    assert [status(right), status(wrong), status(junk)] == [200, 401, 401]


@given(url=near("http://127.0.0.1:80/a?b=c", "https://user:word@[::1]/", using="[]:@#%"))
def test_any_url_is_one_for_http_or_is_refused(monkeypatch, url):
    def is_taken(url):
        return asyncio.run(webhook.validate(url)) is None

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: [host.encode("idna")])
    if outcome(is_taken, url, ActionFailed):
        parts = urlsplit(url)
        assert (parts.scheme in ("http", "https"), parts.port != 0, url.split()) == (True, True, [url])
