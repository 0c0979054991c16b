"""Messages to people. The hosted services are never contacted: Apprise runs here, on a transport that only records."""

import asyncio
import json
import logging
import re
import socket
from pathlib import Path

import pytest
import requests

from hostengine.core.errors import Refusal
from hostengine.modules import policy
from hostengine.modules.policy import destinations, notify, webhook
from hostengine.modules.policy.failure import ActionFailed
from hostengine.modules.policy.stored import Message
from hostengine.programs import send_message

SLACK = "https://hooks.slack.com/services/T1/B1/s3cret"
DISCORD = "https://discord.com/api/webhooks/12/s3cret"
INVOKE = "workflows/abc1/triggers/manual/paths/invoke?api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=s3cret"
TEAMS = f"https://prod-1.westus.logic.azure.com:443/{INVOKE}"
POWER_PLATFORM = f"https://a1.b2.environment.api.powerplatform.com:443/powerautomate/automations/direct/{INVOKE}"
MAIL = "mailtos://me:s3cret@127.0.0.1?from=gpus@example.org&to=lab@example.org"

NAMES = "@everyone @channel <!here> <@12> <at>x</at> *bold* [a](http://example.org) {{DATE(1)}}"
MESSAGE = Message("node7: GPU 2 needs attention", ("What happened: it is hot", NAMES), "warning")


@pytest.fixture
def network(monkeypatch):
    """Has each request, and the status with which to answer."""

    class Network(list):
        status = 200

    def record(adapter, request, **options):
        found.append(request)
        response = requests.Response()
        response.status_code = found.status
        response._content = b"ok" if found.status == 200 else b'{"error": "s3cret is unknown", "code": 40301}'
        return response

    found = Network()
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", record)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it would have gone out"))
    monkeypatch.setattr(logging.getLogger("apprise"), "handlers", [])
    return found


def answer(url, message=None):
    service = destinations.require_well_formed(url)
    content = notify.content(service, message) if message else {}
    return send_message.answer({"url": destinations.for_apprise(url, service), "service": service.name} | content)


def body_for(url, network):
    assert answer(url, MESSAGE) is None
    (request,) = network
    assert (request.method, request.url) == ("POST", url)
    assert request.headers["Content-Type"].startswith("application/json")
    assert "githubusercontent" not in request.body
    return json.loads(request.body)


def assert_is_escaped_markdown(text):
    assert "What happened" in text
    assert re.findall(r"(?<!\\)[*\[<]|@\w|://|\{\\?\{", text) == []


def test_slack_gets_blocks_of_plain_text(network):
    (attachment,) = body_for(SLACK, network)["attachments"]
    header, section, *_ = attachment["blocks"]
    assert (header["type"], header["text"]["type"], header["text"]["text"]) == ("header", "plain_text", MESSAGE.title)
    assert (section["type"], section["text"]["type"]) == ("section", "plain_text")
    assert section["text"]["text"].startswith("What happened: it is hot\n")
    assert re.findall(r"<|@\w", section["text"]["text"]) == []


def test_discord_gets_an_embed_that_mentions_nobody(network):
    body = body_for(DISCORD, network)
    (embed,) = body["embeds"]
    assert (embed["title"], body.keys() & {"content", "allow_mentions", "allowed_mentions"}) == (MESSAGE.title, set())
    assert_is_escaped_markdown(embed["description"])


@pytest.mark.parametrize("url", [TEAMS, POWER_PLATFORM])
def test_teams_gets_an_adaptive_card_that_mentions_nobody(network, url):
    body = body_for(url, network)
    (attachment,) = body["attachments"]
    card = attachment["content"]
    assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert (card["type"], "entities" in card["msteams"]) == ("AdaptiveCard", False)
    title, text = (block["text"] for block in card["body"])
    assert (title, text.count("\n\n")) == (MESSAGE.title, 1)
    assert_is_escaped_markdown(text)


def test_ntfy_gets_the_text_as_it_is(network):
    assert answer("ntfy://127.0.0.1:9/gpus?token=tk_s3cret", MESSAGE) is None
    (request,) = network
    assert json.loads(request.body) == {"topic": "gpus", "title": MESSAGE.title, "message": "\n".join(MESSAGE.lines)}
    assert (request.headers["Authorization"], "X-Markdown" in request.headers) == ("Bearer tk_s3cret", False)


@pytest.mark.parametrize("url", [SLACK, DISCORD, TEAMS, "ntfy://127.0.0.1/s3cret"])
def test_a_refusal_is_told_by_its_status_alone(network, url):
    network.status = 403
    assert answer(url, MESSAGE) == "HTTP 403"


@pytest.mark.parametrize(
    "url",
    [
        MAIL,
        "mailto://localhost?from=gpus@example.org&to=lab@example.org",
        "https://ntfy.sh/gpus",
        "ntfys://me:p%3Fss@ntfy.example.org:8443/gpus?priority=high",
        "slack://xoxb-1-2-s3cret/#gpus",
        "https://hooks.slack.com/triggers/T1/12/s3cret",
        f"{DISCORD}?thread=5",
    ],
)
def test_a_good_url_is_checked_without_the_network(network, url):
    assert (answer(url), network) == (None, [])


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *((f"{scheme}://s3cret", "no known service") for scheme in ("file", "dbus", "syslog", "json", "https")),
        ("s3cret", "no known service"),
        ("https://hooks.slack.com.example.org/services/T1/B1/s3cret", "no known service"),
        (f"{SLACK}?template=/s3cret", "no options"),
        ("slack://T1/B1/s3cret/#gpus?template=/s3cret", "no options"),
        (f"{DISCORD}?thread=1;template=/s3cret", "only the options"),
        (f"{DISCORD}?%74emplate=/s3cret", "only the options"),
        (f"{MAIL}&pgpprv=/s3cret", "only the options"),
        (f"{MAIL}&+Bcc=s3cret@example.org", "only the options"),
        (f"{MAIL}&verify=no", "only the options"),
        ("ntfy://127.0.0.1/s3cret?attach=/s3cret", "only the options"),
        ("ntfy://127.0.0.1/s3cret file://x", "no spaces"),
        ("ntfy://127.0.0.1/s3cret\n", "no spaces"),
        ("ntfy://127.0.0.1/" + "s3cret" * 400, "at most 2048"),
        ("ntfy://127.0.0.1:99999/s3cret", "host or port"),
    ],
)
def test_only_what_sends_a_message_is_allowed(url, cause):
    with pytest.raises(ActionFailed, match=cause) as refusal:
        destinations.require_well_formed(url)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://hooks.slack.com/services/s3cret", "missing or malformed"),
        ("discord://s3cret", "missing or malformed"),
        ("mailto://127.0.0.1?to=lab@example.org", "missing or malformed"),
        (f"{MAIL},more@example.org", "one valid recipient"),
        ("mailto://127.0.0.1?from=gpus@example.org&to=lab", "one valid recipient"),
        ("ntfy://127.0.0.1/one/two", "one valid recipient"),
        ("ntfy://s3cret", "host and a topic"),
    ],
)
def test_a_url_that_cannot_work_is_refused(network, url, cause):
    assert cause in answer(url)


def test_the_file_is_checked_by_apprise_too_but_not_refused_for_a_sender_that_fails(monkeypatch):
    parsed = policy.parse_policy({"xid": True}, [{"type": "notify", "url": "discord://s3cret"}], 5)
    with pytest.raises(Refusal, match="the notification cannot work: a part of its URL is missing"):
        policy.require_well_formed_actions(parsed)
    monkeypatch.setattr(notify, "COMMAND", ["false"])
    policy.require_well_formed_actions(parsed)


@pytest.mark.parametrize("url", [SLACK, DISCORD, "slack://T1/B1/s3cret", MAIL])
def test_a_webhook_says_what_to_use_instead(network, url):
    with pytest.raises(ActionFailed, match="use the action notify") as refusal:
        asyncio.run(webhook.validate(url))
    assert "s3cret" not in str(refusal.value)


def test_a_sender_that_hangs_is_killed_and_never_has_the_url_in_its_command_line(monkeypatch):
    started = []
    start = asyncio.create_subprocess_exec

    async def start_and_note(*words, **options):
        child = await start(*words, **options)
        started.append((words, child.pid))
        return child

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_and_note)
    monkeypatch.setattr(notify, "COMMAND", ["sleep", "600"])
    monkeypatch.setattr(notify, "DEADLINE_S", 1)
    with pytest.raises(ActionFailed, match="mail: no answer in 1 s"):
        asyncio.run(notify.send(MAIL, MESSAGE))
    [(words, pid)] = started
    assert words == ("sleep", "600")
    assert not Path(f"/proc/{pid}").exists()
