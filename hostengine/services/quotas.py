"""How much each caller may have at a time: groups, field groups, watches, streams, sampled values and history."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil

from hostengine.core import limits
from hostengine.core.definitions import BUILT_IN_GROUPS, Definitions, Owned, Watch
from hostengine.core.errors import Code, Refusal
from hostengine.core.fields import FIELDS
from hostengine.core.node import Node
from hostengine.core.plan import history_bytes, plan_histories, series_bytes
from hostengine.core.shares import NO_OWNER, Shares, require_quota, share_of_owner
from hostengine.modules import health, jobs
from hostengine.modules.health.watches import fields_of, rules_under
from hostengine.modules.jobs.recorder import RECORDED

MIB = 2**20


@dataclass(eq=False)
class StreamCharge:
    share: str
    values_per_s: int = 0


class Quotas:
    """What is in use is added up whenever it is needed, so that nothing has to be given back."""

    def __init__(self, node: Node) -> None:
        self.streams: set[StreamCharge] = set()
        self.connection_shares: dict[int, str] = {}  # Of the connections that have made something, by id.
        self._node = node

    def require_stream(self, share: str) -> None:
        places = Shares(limits.STREAMS)
        for stream in self.streams:
            places.add(stream.share, 1)
        if places.room(share) < 1:
            problem = f"{share} has its share of the limit of {limits.STREAMS} open streams"
            raise Refusal(Code.LIMIT, f"{problem}: end a dmon first")

    def raise_charge(self, stream: StreamCharge, values_per_s: int) -> None:
        """A charge never falls, so that an entity which has left can come back."""
        if values_per_s > stream.values_per_s:
            room = self._values(self._node.definitions).room(stream.share)
            _require_values("stream", values_per_s, stream.share, stream.values_per_s + room)
            stream.values_per_s = values_per_s

    def require_room(self, share: str, old: Definitions, new: Definitions) -> None:
        """For a change by someone who is not an admin. What it does not add to may be over the quota already."""
        for what, before, after, limit in (
            ("groups", old.groups, new.groups, limits.GROUPS),
            ("field groups", old.field_groups, new.field_groups, limits.FIELD_GROUPS),
            ("watches", old.watches, new.watches, limits.WATCHES),
        ):
            if len(after) > len(before):
                shares = [self._share_of(each) for each in after.values() if each.owner is not None]
                require_quota(shares, share, limits.USER_GROUPS, limit, what)

        values = self._values(old)
        added_values = self._values(new).held(share) - values.held(share)
        if added_values > 0:
            _require_values("watch", added_values, share, values.room(share))

        history = self._history(old)
        added_bytes = self._history(new).held(share) - history.held(share)
        allowed_bytes = max(0, history.room(share))
        if added_bytes > allowed_bytes:
            raise Refusal(
                Code.LIMIT,
                f"its history would take {added_bytes / MIB:.1f} MiB, and {share} has {allowed_bytes / MIB:.1f} MiB "
                "left: use a longer interval_s, a shorter max_age_s, or fewer fields or GPUs",
            )

    def affordable_age(self, share: str, definitions: Definitions, watch: Watch) -> float:
        """Its age, halved until its history takes no more than half of what the caller has left."""
        room = limits.HISTORY_BYTES - history_bytes(plan_histories(definitions, self._node.sources))
        if watch.owner is not None:
            room = min(room, self._history(definitions).room(share))
        series = list(self._series(definitions, watch))
        age_s = watch.max_age_s
        while age_s > 2 * watch.interval_s:
            if sum(count * series_bytes(field, watch.interval_s, age_s) for field, count in series) <= room / 2:
                break
            age_s /= 2
        return age_s

    def _values(self, definitions: Definitions) -> Shares:
        values = Shares(limits.STREAMED_VALUES_PER_S)
        for stream in self.streams:
            values.add(stream.share, stream.values_per_s)
        for watch in (*_users_watches(definitions), *_users_other_watches(definitions)):
            series = sum(count for _, count in self._series(definitions, watch))
            values.add(self._share_of(watch), ceil(series / watch.interval_s))
        return values

    def _history(self, definitions: Definitions) -> Shares:
        history = Shares(limits.USER_HISTORY_BYTES)
        for watch in _users_watches(definitions):
            for field, count in self._series(definitions, watch):
                history.add(self._share_of(watch), ceil(count * series_bytes(field, watch.interval_s, watch.max_age_s)))
        return history

    def _series(self, definitions: Definitions, watch: Watch) -> Iterator[tuple[int, int]]:
        """Each field of the watch, with the number of entities that it is charged for."""
        group = definitions.group(watch.group)
        is_own_group = (group.owner, group.connection) == (watch.owner, watch.connection)
        members = len(group.members)
        if not is_own_group:  # Someone else may add to it, and must not be refused because of this watch.
            members = max(members, len(self._node.inventory.gpus))
        devices = Counter(known.entity.kind for known in self._node.known if known.entity == known.entity.device)
        for field in FIELDS.keys() & watch.fields:
            if watch.member:
                yield field, 1
            elif watch.group in BUILT_IN_GROUPS:
                yield field, max(1, sum(devices[kind] for kind in FIELDS[field].kinds))
            else:
                yield field, max(1, members)

    def _share_of(self, thing: Owned) -> str:
        if thing.connection is not None:
            return self.connection_shares[thing.connection]
        assert thing.owner is not None
        return share_of_owner(thing.owner)


def _users_watches(definitions: Definitions) -> Iterable[Watch]:
    return (watch for watch in definitions.watches.values() if watch.owner is not None)


def _users_other_watches(definitions: Definitions) -> Iterator[Watch]:
    """Those of health and of processes, as watches of the fields that they sample. Only DCGM's clients' expire."""
    for group_id, health_watch in definitions.rows(health.WATCHES).items():
        if health_watch.expires is not None:
            fields = fields_of(rules_under(health_watch.systems))
            group = definitions.group(group_id)
            owner = NO_OWNER if group.connection is None else group.owner
            yield Watch(0, group_id, fields, health_watch.interval_s, 0, owner=owner, connection=group.connection)
    for group_id, process_watch in definitions.rows(jobs.PROCESS_WATCHES).items():
        if process_watch.expires is not None:
            yield Watch(0, group_id, RECORDED, process_watch.interval_s, 0, owner=NO_OWNER)


def _require_values(what: str, needed: int, share: str, room: float) -> None:
    allowed = max(0, int(room))
    if needed > allowed:
        raise Refusal(
            Code.LIMIT,
            f"this {what} would take {needed:,} values a second, and {share} has {allowed:,} left: "
            "ask for fewer fields or GPUs, or for a longer interval",
        )
