"""How the metrics port is guarded. `web.py` reads that from a file, and is loaded only where there is one."""

import ssl
from typing import TYPE_CHECKING, NamedTuple

from hostengine.export.access import RateLimit

if TYPE_CHECKING:
    from hostengine.export.tls import Tls


class WebConfig(NamedTuple):
    """What the file asks for, with the certificates that it names."""

    tls: "Tls | None" = None
    users: tuple[tuple[str, str], ...] = ()  # Each with the bcrypt hash of its password.
    headers: tuple[tuple[bytes, bytes], ...] = ()
    rate_limit: RateLimit | None = None

    @property
    def guards(self) -> list[str]:
        found = {
            "TLS": self.tls,
            "required client certificates": self.tls and self.tls.client_auth.mode == ssl.CERT_REQUIRED,
            "a client CA": self.tls and self.tls.client_ca,
            "allowed SANs": self.tls and self.tls.allowed_sans,
            "passwords": self.users,
            "a rate limit": self.rate_limit,
        }
        return [name for name, is_on in found.items() if is_on]

    @property
    def warnings(self) -> list[str]:
        found = self.tls.warnings if self.tls else ["it sets up no TLS, so the metrics port speaks plain HTTP"]
        if self.rate_limit and not self.rate_limit.burst:
            found.append("rate_limit has a burst of 0, so every request gets 429")
        return found
