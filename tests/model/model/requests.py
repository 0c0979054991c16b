"""What each caller may ask for, over either protocol, and what it changes. A refusal changes nothing."""

from itertools import count

from tests.model.model.callers import ADMIN, DCGM, NOBODY, Owner
from tests.model.model.gpus import ALL_GPUS, BUILT_IN, Watch
from tests.model.model.refusals import require

SYSTEMS = {"thermal", "memory", "network"}


class Requests:
    """A member is a GPU's id, or the name of a port or a switch."""

    def __init__(self, model):
        self._model = model
        self.owners = dict.fromkeys(BUILT_IN, Owner(ADMIN))  # Of the groups.
        self._admins_health = set()  # The groups whose health watch is an admin's.
        self.field_groups = {}  # Each one's owner.
        self.last_group = 1
        self._field_group_ids, self._watch_ids = count(4), count(1)

    def create_group(self, caller, members):
        require(caller.is_admin or caller.is_socket_user or caller.protocol == DCGM, "unauthorized")
        joining = self._joining(members)
        self.last_group = group = self.last_group + 1
        self._model.groups[group] = joining
        self.owners[group] = caller.owner(may_keep=caller.is_socket_user or caller.is_local)
        return group

    def add_member(self, caller, group, member):
        members, joining = self._changeable(caller, group), self._joining([member])
        require(not members & joining, "duplicate")
        members |= joining
        self._model.removed -= {(group, each) for each in joining}

    def remove_member(self, caller, group, name):
        """By its UUID, or its name."""
        model, members = self._model, self._changeable(caller, group)
        if (group, name) in model.removed:
            model.removed.remove((group, name))
            return
        is_known = name in model.entities.listed or any(gpu.uuid == name for gpu in model.gpus.values())
        require(name in members or is_known, "unknown_gpu")
        require(name in members, "not_a_member")
        members.remove(name)

    def delete_group(self, caller, group):
        self._changeable(caller, group)
        self._drop_group(group)

    def create_field_group(self, caller, name, field):
        require(caller.is_admin or caller.protocol == DCGM, "unauthorized")
        number = next(self._field_group_ids)
        self.field_groups[number] = caller.owner(may_keep=caller.is_local)
        return number

    def delete_field_group(self, caller, number):
        require(caller.is_admin or caller.protocol == DCGM, "unauthorized")
        require(number in self.field_groups, "unknown_field_group")
        require(caller.is_admin or caller.owns(self.field_groups[number]), "unauthorized")
        del self.field_groups[number]

    def create_watch(self, caller, group, field, interval_s):
        """A client of DCGM names no watch: its second for a field replaces the first."""
        model = self._model
        require(caller.is_admin or caller.protocol == DCGM, "unauthorized")
        self._require_group(group)
        if caller.protocol == DCGM:
            self.unwatch(caller, group, field)
        else:
            require(model.has_any(group) or not model.pending(group), "detached")
        owner = caller.owner(may_keep=caller.is_local)
        model.watches[next(self._watch_ids)] = Watch(group, field, interval_s, owner, caller.protocol == DCGM)

    def unwatch(self, caller, group, field):
        self._require_group(group)
        own = (group, field, caller.owner(may_keep=caller.is_local), True)
        self._drop_watches(lambda watch: (watch.group, watch.field, watch.owner, watch.is_by_field) == own)

    def delete_watch(self, caller, number):
        require(caller.is_admin, "unauthorized")
        require(self._model.watches.pop(number, None), "unknown_watch")

    def set_policy(self, caller, group, conditions):
        model = self._model
        if caller.protocol == DCGM and conditions and not caller.is_trusted:  # It is enough that it is so already.
            self._require_group(group)
            require(any(conditions <= model.policies.get(each, set()) for each in (group, ALL_GPUS)), "unauthorized")
            return
        require(caller.is_trusted, "unauthorized")
        self._require_group(group)
        is_unchanged = caller.protocol == DCGM and conditions == model.policies.get(group)
        # The docs are silent on a node that has shown no GPU yet. It can be set up before it has a driver.
        is_new_node = group == ALL_GPUS and not model.gpus and not model.is_driver_detached
        require(not conditions or model.has_any(group) or is_new_node or is_unchanged, "detached")
        model.policies[group] = conditions

    def set_health(self, caller, group, systems):
        model = self._model
        require(caller.is_admin or caller.protocol == DCGM, "unauthorized")
        self._require_group(group)
        require(systems <= SYSTEMS, "invalid")
        owner = self.owners[group]
        is_default = group == ALL_GPUS and model.is_all_watched and group not in self._admins_health
        may_set = caller.owns(owner) if owner.connection else caller.is_local
        if caller.is_admin or (may_set and not is_default and group not in self._admins_health):
            model.health[group] = systems
            self._admins_health -= {group}
            self._admins_health |= {group} if caller.is_admin and systems else set()
        else:  # It is enough that it is so already.
            require(systems and (is_default or systems <= model.health.get(group, set())), "unauthorized")

    def forget_slot(self, caller, slot):
        require(caller.is_admin, "unauthorized")
        require(slot in self._model.remembered, "unknown_slot")
        require(slot not in self._model.slots, "conflict")
        del self._model.remembered[slot]

    def forget_entity(self, caller, name):
        require(caller.is_admin, "unauthorized")
        self._model.entities.forget(name)

    def disconnect(self, caller):
        self.field_groups = {number: owner for number, owner in self.field_groups.items() if owner.connection != caller}
        self._drop_watches(lambda watch: watch.owner.connection == caller)
        for group in [group for group, owner in self.owners.items() if owner.connection == caller]:
            self._drop_group(group)

    def _drop_group(self, group):
        model = self._model
        self._drop_watches(lambda watch: watch.group == group)
        self._admins_health.discard(group)
        for by_group in (model.groups, model.policies, model.health, self.owners):
            by_group.pop(group, None)

    def _drop_watches(self, is_gone):
        self._model.watches = {number: watch for number, watch in self._model.watches.items() if not is_gone(watch)}

    def _require_group(self, group):
        require(group in self.owners, "unknown_group")

    def _changeable(self, caller, group):
        """Returns its members."""
        model = self._model
        require(caller.is_admin or caller.is_socket_user or caller.protocol == DCGM, "unauthorized")
        self._require_group(group)
        require(group not in BUILT_IN, "built_in" if caller.is_admin or caller.protocol == DCGM else "unauthorized")
        require(caller.is_admin or caller.owns(self.owners[group]), "unauthorized")
        if caller.user == NOBODY:  # Root's `dcgmi` makes such groups too, and what an admin puts on them must stay.
            is_watched = any((watch.group, watch.owner.user) == (group, ADMIN) for watch in model.watches.values())
            has_policy = model.policies.get(group) and not caller.is_trusted
            require(not (is_watched or has_policy or group in self._admins_health), "unauthorized")
        return model.groups[group]

    def _joining(self, members):
        model = self._model
        others = {member for member in members if isinstance(member, str)}
        require(all(member in model.gpus for member in members if member not in others), "unknown_gpu")
        gpus = [model.gpus[member] for member in members if member not in others]
        require(all(gpu.state != "detached" for gpu in gpus), "detached")
        require(all(gpu.uuid for gpu in gpus), "conflict")
        return others | {gpu.uuid for gpu in gpus}
