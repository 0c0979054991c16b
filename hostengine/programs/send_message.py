"""Checks a URL with Apprise, and sends one message to it, as a process of its own.

The request is JSON on the standard input, as any user can read a command line. The answer is JSON with `error`, which
never quotes Apprise or a server: their texts name hosts, topics and tokens.
"""

import json
import logging
import os
import re
import signal
import smtplib
import socket
import ssl
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import apprise

from hostengine.parent import die_with_parent

ASSET = apprise.AppriseAsset(
    app_id="hostengine",
    app_desc="hostengine",
    image_url_mask="",  # Or each reader would fetch a picture from Apprise's site.
    image_url_logo="",
    async_mode=False,
    http_redirects=False,
    interpret_emojis=False,
    allow_templates=False,
    pgp_autogen=False,
)
# For each service, its class and the attribute that has its recipients.
PLUGINS = {
    "Slack": ("NotifySlack", "channels"),
    "Discord": ("NotifyDiscord", None),
    "Teams": ("NotifyWorkflows", None),
    "ntfy": ("NotifyNtfy", "topics"),
    "mail": ("NotifyEmail", "targets"),
}
CAUSES = {
    ssl.SSLCertVerificationError: "its certificate is not trusted",
    ssl.SSLError: "TLS failed",
    socket.gaierror: "its host is not known",
    ConnectionRefusedError: "the connection was refused",
    TimeoutError: "no answer in time",
    smtplib.SMTPAuthenticationError: "the mail server refuses the user or the password",
    smtplib.SMTPRecipientsRefused: "the mail server refuses the recipient",
    smtplib.SMTPSenderRefused: "the mail server refuses the sender",
    smtplib.SMTPNotSupportedError: "the mail server offers no STARTTLS, or no login",
    smtplib.SMTPDataError: "the mail server refuses the message",
}


class Diagnosis(logging.Handler):
    """Apprise says why it has failed only in its log, which it writes while it handles the exception."""

    cause = "it did not take the message"

    def emit(self, record: logging.LogRecord) -> None:
        errors = list(_chain(sys.exception()))
        known = [text for kind, text in CAUSES.items() if any(isinstance(error, kind) for error in errors)]
        status = re.search(r"error=(\d{3})\d*\.$", record.getMessage())  # ntfy adds two digits of its own.
        if known:
            self.cause = known[0]
        elif status:
            self.cause = f"HTTP {status[1]}"


def answer(request: Mapping[str, Any]) -> str | None:
    """Why the URL is bad, or the message was not sent. Without a `body` it touches no network."""
    plugin: Any = apprise.Apprise.instantiate(request["url"], asset=ASSET)
    class_name, recipients = PLUGINS[request["service"]]
    if type(plugin).__name__ != class_name:
        return "a part of its URL is missing or malformed"
    # After a failure for one of several, each new try would reach the others again.
    if recipients and len(getattr(plugin, recipients)) != 1 and not getattr(plugin, "workflow_path", None):
        return "its URL must have one valid recipient, topic or channel"
    if request["service"] == "ntfy" and plugin.mode == "cloud" and not request["url"].startswith("https://ntfy.sh/"):
        return "its URL needs a valid host and a topic"  # Apprise would publish on ntfy.sh, with the host as the topic.
    return _send(plugin, request) if "body" in request else None


def _send(plugin: Any, request: Mapping[str, Any]) -> str | None:
    diagnosis = Diagnosis()
    log = logging.getLogger("apprise")
    log.setLevel(logging.DEBUG)
    log.addHandler(diagnosis)
    sender = apprise.Apprise(plugin, asset=ASSET)
    is_sent = sender.notify(request["body"], request["title"], request["tone"], body_format="text")
    return None if is_sent else diagnosis.cause


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _connect_as_webhooks_do() -> None:
    """By itself, requests has its own authorities, reads ~/.netrc, and takes a proxy to loopback."""
    authorities = ssl.get_default_verify_paths()
    os.environ["REQUESTS_CA_BUNDLE"] = authorities.cafile or authorities.capath or ""
    os.environ["NETRC"] = os.devnull
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if exempt != "*":
        os.environ["no_proxy"] = f"{exempt},localhost,127.0.0.0/8,::1"


def main() -> None:
    die_with_parent()
    request = json.load(sys.stdin)
    signal.alarm(request["deadline_s"])  # In case the engine was gone already.
    _connect_as_webhooks_do()
    print(json.dumps({"error": answer(request)}))


if __name__ == "__main__":
    main()
