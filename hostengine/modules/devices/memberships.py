"""Puts GPUs and MIG instances back into their groups after a reset or a maintenance."""

from collections.abc import Iterable
from dataclasses import replace

from hostengine.core.definitions import Definitions
from hostengine.core.instances import uuid_in
from hostengine.core.node import Node
from hostengine.core.restoring import Restorer
from hostengine.modules.devices.stored import AWAITED_MEMBERSHIPS, HANDED_OVER, RESETS, Membership


class MembershipRestorer(Restorer):
    def __init__(self, node: Node) -> None:
        self._node = node

    def before_maintenance(self, definitions: Definitions) -> Definitions:
        return with_awaited(definitions, _memberships(definitions))

    def before_reset(self, definitions: Definitions, bus_id: str) -> Definitions:
        """Only those of the GPU's instances. Its own are in its `Reset`, which outlasts a reboot."""
        uuid = self._node.occupant(bus_id)
        on_gpu = [(group, member) for group, member in _memberships(definitions) if uuid_in(member) == uuid]
        return with_awaited(definitions, [(group, member) for group, member in on_gpu if member != uuid])

    def before_unbind(self, definitions: Definitions, bus_id: str) -> Definitions:
        uuid = self._node.occupant(bus_id)
        awaited = definitions.value(AWAITED_MEMBERSHIPS)
        others = frozenset((group, member) for group, member in awaited if uuid_in(member) != uuid)
        return definitions.with_value(AWAITED_MEMBERSHIPS, others)


def with_awaited(definitions: Definitions, memberships: Iterable[Membership]) -> Definitions:
    return definitions.with_value(AWAITED_MEMBERSHIPS, definitions.value(AWAITED_MEMBERSHIPS).union(memberships))


def with_members(definitions: Definitions, memberships: Iterable[Membership]) -> Definitions:
    groups = dict(definitions.groups)
    for group, member in memberships:
        if group in groups:
            groups[group] = groups[group].with_members([member])
    return replace(definitions, groups=groups)


def end_reset(node: Node, bus_id: str) -> None:
    """The card is back, is another driver's, or has left the bus and may return later."""
    reset = node.definitions.rows(RESETS)[bus_id]
    put_back = with_members if reset.uuid in node.bound_uuids else with_awaited
    node.amend(lambda old: put_back(old.without_rows(RESETS, bus_id), reset.memberships))


def end_absence(node: Node, bus_id: str) -> None:
    """A card is attached in the slot of one that was handed over."""
    away = node.definitions.rows(HANDED_OVER).get(bus_id)
    if away:
        put_back = with_members if away.uuid in node.bound_uuids else with_awaited
        node.amend(lambda old: put_back(old.without_rows(HANDED_OVER, bus_id), away.memberships))


def rejoin_groups(node: Node) -> None:
    """Put back the members that have returned, but not one that a client has taken out or acknowledged meanwhile."""
    awaited = node.definitions.value(AWAITED_MEMBERSHIPS)
    if node.definitions.is_driver_detached or not awaited:
        return
    present = node.present_members
    resetting = {reset.uuid for reset in node.definitions.rows(RESETS).values()}  # Their instances may be yet to leave.
    resetting |= {away.uuid for away in node.definitions.rows(HANDED_OVER).values()}
    returned = {(group, member) for group, member in awaited if member in present and uuid_in(member) not in resetting}

    def rejoin(old: Definitions) -> Definitions:
        if old.is_driver_detached:
            return old
        removed = {(group.id, member) for group in old.groups.values() for member in group.removed}
        new = with_members(old, sorted(returned & removed))
        return new.with_value(AWAITED_MEMBERSHIPS, old.value(AWAITED_MEMBERSHIPS) - returned)

    if returned:
        node.amend(rejoin)


def _memberships(definitions: Definitions) -> list[Membership]:
    return [(group.id, member) for group in definitions.groups.values() for member in group.members]
