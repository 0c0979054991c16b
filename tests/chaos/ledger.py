"""Makes changes, and holds the engine to its answers: an acknowledged one stays, and a refused one never shows.

What a client has declared is a set of facts, each of them `(owner's name, kind, value)`.
"""

import time
from functools import partial
from itertools import count

from dcgmi_py import Refused
from tests.chaos.rig import Killed
from tests.harness import POWER, POWER_LIMIT, TEMP

OWNERS = 2  # Of each kind, for each ledger.


class Ledger:
    """It touches only what bears its name, so several can write at once."""

    def __init__(self, rig, random, name):
        self.acknowledged = 0
        self._rig, self._random, self._name = rig, random, name
        self._numbers = count(1)  # No value comes twice, so that an old state cannot pass for a new one.
        self._possible = [set()]  # Two, after a change that got no answer.
        self._last_change = "nothing"
        self._seen_at = time.monotonic()
        self._ids = {}  # By fact.

    def step(self):
        rig, before = self._rig, self.verify()
        request, removed, added = self._random.choice(list(self._changes(before)))
        after = before - removed | added
        try:
            with rig.asking():
                rig.change_is_sent.set()
                request()
            self._possible, outcome = [after], "acknowledged"
            self.acknowledged += 1
        except Refused as refusal:
            self._possible, outcome = [before], f"refused with {refusal.status}"
        except Killed:
            self._possible, outcome = [before, after], "cut off by a kill"
        self._last_change = f"{request.func.__name__}{request.args}, {outcome}"
        rig.count(f"changes {outcome}")

    def verify(self):
        rig, began = self._rig, time.monotonic()
        with rig.asking() as life:
            self._ids = dict(self._read(rig.client))
        if life.is_over:  # The reads may be of two engines, whose ids differ.
            raise Killed
        seen = set(self._ids)

        def is_excused(fact):
            return fact[1] == "member" and rig.unsettled_until.get(fact[2], 0) > self._seen_at

        wrong = min(({fact for fact in seen ^ facts if not is_excused(fact)} for facts in self._possible), key=len)
        assert not wrong, f"lost {wrong - seen or 'nothing'}, gained {wrong & seen or 'nothing'}: {self._last_change}"
        self._possible, self._seen_at = [seen], began
        return seen

    def _read(self, client):
        """Each fact, with the id that the engine has for it."""
        groups, watches = self._own(client.groups(), "name"), client.watches()
        uuids = {f"gpu:{gpu['id']}": gpu["uuid"] for gpu in client.gpus()}
        for name, group in groups:
            yield (name, "group", None), group["id"]
            yield from (((name, "member", uuids.get(m, m)), None) for m in group["entities"] + group["pending"])
            yield from (((name, "watch", w["max_age_s"]), w["id"]) for w in watches if w["group"] == group["id"])
            if limit := client.policy(group["id"])["conditions"].get("max_power_w"):
                yield (name, "policy", limit), None
            if interval_s := client.health_watch(group["id"])["interval_s"]:
                yield (name, "health", interval_s), None
        yield from (((name, "fields", None), found["id"]) for name, found in self._own(client.field_groups(), "name"))
        yield from (((name, "job", job["end"] is None), None) for name, job in self._own(client.jobs(), "id"))

    def _own(self, things, key):
        return [(thing[key], thing) for thing in things if thing[key].startswith(f"{self._name}-")]

    def _changes(self, facts):
        """Each is a request, the facts that it removes, and those that it adds."""
        client, number = self._rig.client, next(self._numbers)
        new = f"{self._name}-{number}"
        groups, field_groups, jobs = (sorted(f for f in facts if f[1] == kind) for kind in ("group", "fields", "job"))
        if len(groups) < OWNERS:
            yield partial(client.create_group, new), set(), {(new, "group", None)}
        if len(field_groups) < OWNERS:
            yield partial(client.create_field_group, new, [TEMP, POWER]), set(), {(new, "fields", None)}
        else:
            yield partial(client.delete_field_group, self._ids[field_groups[0]]), {field_groups[0]}, set()
        if not jobs:
            yield partial(client.start_job, new), set(), {(new, "job", True)}
        for job in jobs:
            name, _, is_running = job
            if is_running:
                yield partial(client.stop_job, name), {job}, {(name, "job", False)}
            else:
                yield partial(client.delete_job, name), {job}, set()
        for group in groups:
            yield from self._group_changes(group[0], self._ids[group], {f for f in facts if f[0] == group[0]}, number)

    def _group_changes(self, name, group, facts, number):
        client, seconds, watts = self._rig.client, 1 + number / 1024, 300 + number / 64
        watches, policies, health = ({f for f in facts if f[1] == kind} for kind in ("watch", "policy", "health"))
        if self._random.random() < 0.3:
            yield partial(client.delete_group, group), facts, set()
        for member in ((name, "member", card.uuid) for card in self._rig.machine.world.cards):
            if member not in facts:
                yield partial(client.add_to_group, group, [member[2]]), set(), {member}
            elif self._random.random() < 0.3:
                yield partial(client.remove_from_group, group, [member[2]]), {member}, set()
        if not watches:
            create = partial(client.create_watch, group, [POWER_LIMIT], interval_s=0.5, max_age_s=seconds)
            yield create, set(), {(name, "watch", seconds)}
        yield from ((partial(client.delete_watch, self._ids[watch]), {watch}, set()) for watch in watches)
        yield partial(client.set_policy, group, {"max_power_w": watts}), policies, {(name, "policy", watts)}
        set_health = partial(client.set_health_watch, group, ["all"], interval_s=seconds)
        yield set_health, health, {(name, "health", seconds)}
