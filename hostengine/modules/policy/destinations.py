"""The URLs that a notify action may have. Apprise has many more, some of which reach files and local programs."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from hostengine.modules.policy.failure import ActionFailed

URL_LENGTH = 2048
TIMEOUTS = "cto=10&rto=15"  # Apprise's 4 s would give up on a slow server that has taken the message.


class Service(NamedTuple):
    name: str
    pattern: str  # How its URLs begin.
    form: str
    options: tuple[str, ...]  # That a URL may have.
    plain_text: str  # The options with which it shows no text as markup.
    is_chat: bool = True


SLACK = Service(
    "Slack",
    r"slack://|https://hooks\.slack(-gov)?\.com/",
    "https://hooks.slack.com/services/... or slack://BOT_TOKEN/CHANNEL",
    options=(),
    plain_text="blocks=yes",
)
DISCORD = Service(
    "Discord",
    r"discord://|https://discord(app)?\.com/api/webhooks/",
    "https://discord.com/api/webhooks/ID/TOKEN",
    options=("thread", "botname"),
    plain_text="format=markdown&fields=no",  # Discord always reads Markdown, and only so does Apprise escape it.
)
TEAMS = Service(
    "Teams",
    r"workflows?://|https://[\w.-]+\.(logic\.azure\.(com|us)|api\.powerplatform\.com)[:/]",
    "the https:// address of a Teams workflow",
    options=("api-version", "sp", "sv", "sig"),
    plain_text="wrap=yes",
)
NTFY = Service(
    "ntfy",
    r"ntfys?://|https://ntfy\.sh/",
    "ntfys://HOST/TOPIC or https://ntfy.sh/TOPIC",
    options=("token", "priority", "tags"),
    plain_text="format=text",
    is_chat=False,
)
MAIL = Service(
    "mail",
    r"mailtos?://",
    "mailtos://USER:PASSWORD@HOST?from=ADDRESS&to=ADDRESS",
    options=("from", "to", "name", "reply", "smtp", "mode", "user", "pass"),
    plain_text="format=text",
    is_chat=False,
)
SERVICES = (SLACK, DISCORD, TEAMS, NTFY, MAIL)

# These take only their own JSON. The others' https:// addresses can be set up to take any.
_NO_WEBHOOK = re.compile(r"https://(hooks\.slack(-gov)?\.com/services/|discord(app)?\.com/api/webhooks/)")


def find(url: str) -> Service | None:
    return next((service for service in SERVICES if re.match(service.pattern, url)), None)


def require_well_formed(url: str) -> Service:
    """No error quotes any part of the URL: after a slip, any may be the password."""
    service = find(url)
    if not service:
        forms = "; ".join(f"for {each.name}, {each.form}" for each in SERVICES)
        raise ActionFailed(f"its URL is of no known service. Give, {forms}. A webhook posts JSON to any other address")
    if not url.isprintable() or " " in url or len(url) > URL_LENGTH:
        raise ActionFailed(f"give a URL of at most {URL_LENGTH} characters, with no spaces")
    _, *options = re.split("[?&;]", url)
    if any(option.partition("=")[0] not in service.options for option in options):
        allowed = f"only the options {', '.join(service.options)}" if service.options else "no options"
        raise ActionFailed(f"a URL for {service.name} takes {allowed}. Elsewhere, write ?, & and ; as %3F, %26 and %3B")
    if not _has_valid_address(url):
        raise ActionFailed(f"its URL has no valid host or port: give {service.form}")
    return service


def is_example(word: str) -> bool:
    """Whether an error has this URL from the forms above, and not from a user."""
    return any(word.rstrip(".;") == each.rstrip(".") for service in SERVICES for each in service.form.split())


def for_apprise(url: str, service: Service) -> str:
    return f"{url}{'&' if '?' in url else '?'}{service.plain_text}&{TIMEOUTS}"


def advice_for_webhook(url: str) -> str | None:
    service = find(url)
    return service and f"for {service.name}, use the action notify (`dcgmi_py policy --notify`) with the same URL"


def refuses_webhooks(url: str) -> bool:
    return _NO_WEBHOOK.match(url) is not None


def _has_valid_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
