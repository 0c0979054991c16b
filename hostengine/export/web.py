"""The metrics port's web configuration, in the format of Prometheus's exporter toolkit."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, field_validator, model_validator

from dcgmi_py.yaml_file import UnusableFile
from hostengine.core.errors import quoted
from hostengine.export import ExportError, tls
from hostengine.export.access import RateLimit
from hostengine.export.documents import read_yaml, seconds
from hostengine.export.schema import YamlSection, validate
from hostengine.export.tls import TlsSection
from hostengine.export.web_config import WebConfig

# Each with its values, where only some are allowed.
HEADERS = {
    "content-security-policy": (),
    "strict-transport-security": (),
    "x-content-type-options": ("nosniff",),
    "x-frame-options": ("deny", "sameorigin"),
    "x-xss-protection": (),
}

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-9]|20)\$[./A-Za-z0-9]{53}")  # At cost 20, a login takes a minute.


def _check_hash(text: str) -> str:
    if not _BCRYPT.fullmatch(text):
        raise ValueError("the password must be a bcrypt hash, of cost 4 to 20")
    return text


def _check_duration(text: str) -> str:
    seconds(text)
    return text


class HttpSection(YamlSection):
    http2: bool = True
    headers: dict[str, str] = Field(default_factory=dict)

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, given: dict[str, str]) -> dict[str, str]:
        headers = {}
        for name, text in given.items():
            allowed = HEADERS.get(name.lower())
            if allowed is None:
                raise ValueError(f"the header {quoted(name)} cannot be set: only {', '.join(HEADERS)} can")
            text = text.strip()
            if not text:
                continue
            if not (text.isascii() and text.isprintable()):
                raise ValueError(f"the header {quoted(name)} must be one line of ASCII")
            if allowed and text.lower() not in allowed:
                raise ValueError(f"the header {quoted(name)} must be {' or '.join(allowed)}, not {quoted(text)}")
            headers[name] = text
        return headers


class RateSection(YamlSection):
    interval: Annotated[str, AfterValidator(_check_duration)] = ""
    burst: NonNegativeInt = Field(default=0, lt=10**18)

    @model_validator(mode="after")
    def _check_interval(self) -> Self:
        if self.burst and not self.interval:
            raise ValueError("it needs an interval, without which its burst limits nothing")
        return self

    def limit(self) -> RateLimit | None:
        interval_s = seconds(self.interval or "0")
        return RateLimit(interval_s, self.burst) if interval_s else None


class WebFile(YamlSection):
    tls_server_config: TlsSection | None = None
    http_server_config: HttpSection = Field(default_factory=HttpSection)
    basic_auth_users: dict[str, Annotated[str, AfterValidator(_check_hash)]] = Field(default_factory=dict)
    rate_limit: RateSection = Field(default_factory=RateSection)

    @field_validator("tls_server_config", mode="before")
    @classmethod
    def _empty_is_absent(cls, given: object) -> object:
        """A section whose keys have no values still asks for TLS, and is refused for lacking a certificate."""
        return None if given == {} else given

    @field_validator("basic_auth_users", mode="before")
    @classmethod
    def _check_names(cls, given: object) -> object:
        if isinstance(given, dict) and not all(user.isprintable() for user in given):
            raise ValueError("a user's name must be printable")
        return given


def load(path: Path, known: WebConfig | None = None) -> WebConfig:
    """A key that is not understood is refused, since ignoring it could leave the port open."""
    try:
        config = _config(validate(WebFile, read_yaml(path)), path.parent)
        if config.tls and not (known and known.tls == config.tls):
            config.tls.context()  # So that OpenSSL checks the certificates now.
    except UnusableFile as error:
        raise ExportError(str(error)) from None
    except ssl.SSLError:
        raise ExportError(f"{path}: the certificates must be PEM, with their own key and no passphrase") from None
    except ValueError as error:
        raise ExportError(f"{path}: {error}") from None
    if known:
        # At a reload, a guard that has gone is more likely a mistake than a wish.
        dropped = [guard for guard in known.guards if guard not in config.guards]
        if dropped:
            raise ExportError(f"{path} no longer asks for {' or '.join(dropped)}: restart the engine if that is meant")
    return config


def _config(file: WebFile, folder: Path) -> WebConfig:
    http = file.http_server_config
    return WebConfig(
        tls=tls.read(file.tls_server_config, folder, http.http2) if file.tls_server_config else None,
        users=tuple(file.basic_auth_users.items()),
        headers=tuple((name.encode(), text.encode()) for name, text in http.headers.items()),
        rate_limit=file.rate_limit.limit(),
    )
