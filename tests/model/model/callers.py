"""Who calls, and whose the things are that they make."""

from typing import NamedTuple

REST, DCGM = "REST", "DCGM"
ADMIN, NOBODY = "admin", "nobody"  # Owners, beside the uids.
ROOT, ALICE, BOB = 0, 61001, 61002
LOOPBACK, TRUSTED, REMOTE = "127.0.0.1", "192.0.2.1", "192.0.2.2"  # Only ever names for callers.


class Owner(NamedTuple):
    user: int | str
    connection: "Caller | None" = None  # The thing ends with that caller's connection.


class Caller(NamedTuple):
    protocol: str
    peer: int | str  # The uid on the Unix socket, or else the address.
    token: str | None = None
    persists: bool = True

    @property
    def is_admin(self):
        return self.token == "right" or (self.peer == ROOT and not self.token)

    @property
    def uid(self):
        return self.peer if isinstance(self.peer, int) else None

    @property
    def is_socket_user(self):
        return self.uid is not None and self.token != "wrong"

    @property
    def is_trusted(self):
        return self.is_admin or (self.protocol, self.peer) == (DCGM, TRUSTED)

    @property
    def is_local(self):
        return self.is_trusted or (self.protocol, self.peer) == (DCGM, LOOPBACK)

    @property
    def user(self):
        return ADMIN if self.is_admin else self.uid or NOBODY

    def owner(self, may_keep):
        return Owner(self.user, None if self.persists and may_keep else self)

    def owns(self, owner):
        if owner.connection:
            return owner.connection == self
        return owner.user == self.user and (self.is_socket_user or self.is_local)


TOKEN_HOLDER = Caller(REST, LOOPBACK, "right")
ADMINS = (TOKEN_HOLDER, Caller(REST, ROOT), Caller(DCGM, ROOT), Caller(DCGM, ROOT, persists=False))
USERS = (Caller(REST, ALICE), Caller(REST, BOB))
STRANGERS = (Caller(REST, REMOTE), Caller(REST, ROOT, "wrong"))
DCGM_CLIENTS = (
    Caller(DCGM, ALICE),
    Caller(DCGM, LOOPBACK),
    Caller(DCGM, LOOPBACK, persists=False),
    Caller(DCGM, TRUSTED),
    Caller(DCGM, REMOTE),
)
