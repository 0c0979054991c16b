"""Whose a group, a field group, a watch or a job record is, and how long it lasts.

| Made by | `owner` | Ends |
|---|---|---|
| an admin | None | when it is deleted |
| another user on the Unix socket | their uid | also at `expires` |
| anyone else | NO_OWNER | also at `expires` |

If `connection` is set, it ends with that connection instead, and is never stored.
"""

import time
from collections.abc import Callable
from functools import partial

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.definitions import Definitions, Owned
from hostengine.core.errors import Code, Refusal
from hostengine.core.node import Node
from hostengine.core.shares import NO_OWNER
from hostengine.engine import Engine
from hostengine.engine.state_writer import Change
from hostengine.modules import health, jobs, policy
from hostengine.services.callers import Caller
from hostengine.services.quotas import Quotas
from hostengine.services.rights import is_allowed


class Ownership:
    def __init__(self, engine: Engine, quotas: Quotas) -> None:
        self._engine = engine
        self._quotas = quotas

    async def create(self, caller: Caller, keep: str, make: Callable[[Node, Owned], Definitions]) -> Definitions:
        """`keep` is the row in the table of rights that says who may have this outlast their connection."""
        return await self.change(caller, lambda node: make(node, self._new(caller, keep)))

    async def change(self, caller: Caller, change: Change) -> Definitions:
        """Make a change that counts against the caller's quotas."""

        def within_quota(node: Node) -> Definitions:
            new = change(node)
            if not caller.is_admin:
                if new.unreadable != node.definitions.unreadable:
                    raise not_yours("the stored row that this would replace")
                self._quotas.require_room(caller.share, node.definitions, new)
            return new

        return await self._engine.change(within_quota)

    def _new(self, caller: Caller, keep: str) -> Owned:
        connection = caller.connection
        if connection.persists and is_allowed(caller, keep):
            expires = None if caller.is_admin else expiry_time()
            return Owned(owner=caller.owner, expires=expires)
        if connection.id not in self._quotas.connection_shares:
            connection.add_cleanup(partial(self._remove_all_of, connection.id))
            self._quotas.connection_shares[connection.id] = caller.share
        return Owned(owner=caller.owner, connection=connection.id)

    def _remove_all_of(self, connection_id: int) -> None:
        """An amendment cannot be refused, and also applies to a change that is being stored at this moment."""
        self._engine.node.amend(lambda definitions: definitions.without_connection(connection_id))
        del self._quotas.connection_shares[connection_id]
        self._engine.refresh()


def is_own(caller: Caller, thing: Owned) -> bool:
    """What is kept with no owner belongs to all of loopback, whose callers cannot be told apart."""
    if thing.connection is not None:
        return thing.connection == caller.connection.id
    is_local = caller.uid is not None or caller.is_loopback or caller.is_trusted
    return is_local and thing.owner == caller.owner


def require_own(caller: Caller, thing: Owned, name: str) -> None:
    if not caller.is_admin and not is_own(caller, thing):
        raise not_yours(name)


def require_unused_by_admin(caller: Caller, definitions: Definitions, group_id: int) -> None:
    """To delete a group or to change its members would also change what an admin has declared on it."""
    if caller.owner != NO_OWNER:
        return
    watches = [watch for watch in definitions.watches.values() if watch.group == group_id]
    health_watch = definitions.rows(health.WATCHES).get(group_id)
    process_watch = definitions.rows(jobs.PROCESS_WATCHES).get(group_id)
    if (
        any(watch.owner is None for watch in watches)
        or any(watch and watch.expires is None for watch in (health_watch, process_watch))
        or (group_id in definitions.rows(policy.POLICIES) and not is_allowed(caller, "delete_policy"))
    ):
        raise not_yours(f"what is declared on group {group_id}")


def not_yours(name: str) -> Refusal:
    return Refusal(Code.UNAUTHORIZED, f"{name} is not yours, so changing it needs the token")


def expiry_time() -> float:
    """For what is made now, and kept, by someone who is not an admin."""
    return time.time() + limits.USER_GROUP_S


def lifetime_view(thing: Owned) -> types.Lifetime:
    view = types.Lifetime()
    if thing.owner is not None and thing.owner != NO_OWNER:
        view["owner"] = thing.owner
    if thing.expires is not None:
        view["expires"] = thing.expires
    if thing.connection is not None:
        view["temporary"] = True
    return view
