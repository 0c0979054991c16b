"""Who asks."""

import os
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from dcgmi_py.locations import is_loopback
from hostengine.core.shares import ADMIN_SHARE, LOOPBACK_SHARE, NO_OWNER, share_of_owner
from hostengine.services.connection import Connection

OVERFLOW_UID = 65534  # The kernel gives this for every user that the engine's user namespace does not map.


class WireProtocol(Enum):
    REST = auto()
    DCGM = auto()


class TokenCheck(Enum):
    ABSENT = auto()
    WRONG = auto()
    RIGHT = auto()


@dataclass(frozen=True)
class Caller:
    protocol: WireProtocol
    connection: Connection
    token: TokenCheck = TokenCheck.ABSENT
    uid: int | None = None  # On the Unix socket only. Over TCP it would be that of the last proxy.
    address: str | None = None  # Over TCP only.
    is_trusted: bool = False  # It speaks DCGM's protocol, from a network in --dcgm-allow-changes.
    has_certificate: bool = False  # One that --tls-admin-ca has signed.

    @cached_property
    def is_admin(self) -> bool:
        """A wrong token is a mistake that its sender must hear of, even if that is root."""
        if self.token is TokenCheck.ABSENT:
            return self.has_certificate or (self.uid is not None and is_admin_uid(self.uid))
        return self.token is TokenCheck.RIGHT

    @property
    def is_loopback(self) -> bool:
        return share_of_peer(self.uid, self.address) == LOOPBACK_SHARE

    @cached_property
    def share(self) -> str:
        """Whose share of each limit it uses."""
        if self.is_trusted:
            return LOOPBACK_SHARE  # What it keeps has no owner, and so is counted there.
        return ADMIN_SHARE if self.is_admin else share_of_peer(self.uid, self.address)

    @property
    def owner(self) -> int | None:
        """What is recorded as the owner of the things that it makes."""
        if self.is_admin:
            return None
        return NO_OWNER if self.uid is None else self.uid


def is_admin_uid(uid: int) -> bool:
    """Root and the engine's user could read the token anyway."""
    return uid in (0, os.geteuid()) and uid != OVERFLOW_UID


def share_of_peer(uid: int | None, address: str | None) -> str:
    """As far as it is known before any token has been sent."""
    if uid is not None:
        return ADMIN_SHARE if is_admin_uid(uid) else share_of_owner(uid)
    host = (address or "unknown").removeprefix("::ffff:")
    return LOOPBACK_SHARE if is_loopback(host) else host
