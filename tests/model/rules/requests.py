"""Callers ask for things over either protocol, and look at what the others have done."""

from tests.core.bench import TICK_S, bus, uuid
from tests.model.clients import CONDITIONS, GPU, GPU_STATUSES
from tests.model.model.callers import (
    ADMINS,
    DCGM,
    DCGM_CLIENTS,
    REMOTE,
    REST,
    STRANGERS,
    TOKEN_HOLDER,
    USERS,
    Caller,
)
from tests.model.model.gpus import ALL_GPUS, ALL_SWITCHES, BUILT_IN, PORT_STATE, SWITCH_BOUND
from tests.model.model.requests import SYSTEMS
from tests.model.rules import PICK, pick, rule
from tests.model.rules.hotplug import CARDS, SLOTS
from tests.model.world import ENERGY, UTILIZATION

UNKNOWN = 999
CALLERS = (*ADMINS * 2, *USERS, *STRANGERS, *DCGM_CLIENTS)
OVER_REST = tuple(caller for caller in CALLERS if caller.protocol == REST)
WATCHES = ((ENERGY, 1), (ENERGY, 1), (UTILIZATION, 0.5), (UTILIZATION, 3), (PORT_STATE, 2), (SWITCH_BOUND, 4))
MOST = 6  # Groups, and watches. More would only make each step dearer.


def groups(m):
    return [*m.model.groups, ALL_GPUS, *m.model.groups, ALL_GPUS, ALL_SWITCHES, *m.model.groups, UNKNOWN]


def member(m, number):
    model = m.model
    return pick([*(gpu.id for gpu in model.attached * 2), *model.gpus, *sorted(model.entities.listed), UNKNOWN], number)


def owner_or(m, group, number):
    """Often its owner, whom chance alone would seldom bring."""
    owners = [caller for caller in CALLERS if group in m.requests.owners and caller.owns(m.requests.owners[group])]
    return pick(owners if owners and number % 2 else CALLERS, number // 2)


@rule(when=lambda m: len(m.model.groups) < MOST, weight=2, caller=CALLERS, first=PICK, second=PICK)
def create_group(m, caller, first, second):
    members = list(dict.fromkeys([member(m, first), member(m, second)]))
    group = m.request(caller, "create_group", members if caller.protocol == REST else [])
    if group and caller.protocol == DCGM:
        for number in (first, second):
            m.request(caller, "add_member", group, member(m, number))
    look_across(m, caller, group)


@rule(groups, who=PICK, which=PICK)
def add_member(m, group, who, which):
    caller = owner_or(m, group, who)
    m.request(caller, "add_member", group, member(m, which))
    look_across(m, caller, group)


@rule(groups, who=PICK, which=PICK)
def remove_member(m, group, who, which):
    """DCGM's protocol can name only what has a number."""
    model, caller = m.model, owner_or(m, group, who)
    names = [*(gpu.uuid for gpu in model.gpus.values() if gpu.uuid), *sorted(model.entities.listed)]
    if caller.protocol == REST:
        names += [*map(uuid, CARDS), *sorted(model.groups.get(group, ()))]
    m.request(caller, "remove_member", group, pick(names or [UNKNOWN], which))
    look_across(m, caller, group)


@rule(groups, who=PICK)
def delete_group(m, group, who):
    m.request(owner_or(m, group, who), "delete_group", group)


@rule(when=lambda m: len(m.requests.field_groups) < 2 * MOST, weight=0.5, caller=CALLERS)
def create_field_group(m, caller):
    m.request(caller, "create_field_group", f"fields {next(m.numbers)}", ENERGY)


@rule(
    lambda m: [*sorted(m.requests.field_groups.keys() - m.rig.field_groups.values()), UNKNOWN],
    weight=0.5,
    caller=CALLERS,
)
def delete_field_group(m, number, caller):
    m.request(caller, "delete_field_group", number)


@rule(groups, when=lambda m: len(m.model.watches) < MOST, caller=CALLERS, what=WATCHES)
def create_watch(m, group, caller, what):
    m.request(caller, "create_watch", group, *what)


@rule(lambda m: [*m.model.watches, UNKNOWN], caller=CALLERS)
def delete_watch(m, number, caller):
    watch = m.model.watches.get(number)
    if caller.protocol == REST:
        m.request(caller, "delete_watch", number)
    else:
        m.request(caller, "unwatch", *(watch[:2] if watch else (UNKNOWN, ENERGY)))


@rule(groups, caller=CALLERS, names=([*CONDITIONS], [*CONDITIONS], ["max_temperature_c"], ["xid"], []))
def set_policy(m, group, caller, names):
    m.request(caller, "set_policy", group, set(names))


@rule(groups, who=PICK, systems=(["thermal"], ["thermal"], ["memory"], ["network"], sorted(SYSTEMS), [], ["fans"]))
def set_health(m, group, who, systems):
    caller = owner_or(m, group, who) if systems != ["fans"] else TOKEN_HOLDER
    m.request(caller, "set_health", group, set(systems))


@rule(weight=0.5, slot=SLOTS, caller=OVER_REST)
def forget_slot(m, slot, caller):
    m.request(caller, "forget_slot", bus(slot))


@rule(lambda m: [caller for caller in m.rig.clients if caller.protocol == DCGM])
def disconnect(m, caller):
    m.requests.disconnect(caller)
    m.rig.call(m.rig.clients.pop(caller).disconnect)


@rule(weight=0.5, caller=[each for each in CALLERS if not each.persists], passes=range(16))
def disconnect_in_mid_request(m, caller, passes):
    """After that many passes of the loop. It leaves nothing, but may have used up an id."""
    client = m.rig.client(caller)
    m.read(client.groups())
    m.requests.disconnect(caller)
    m.rig.begin(client.leave_during(client.create_group([]), passes)).result()
    del m.rig.clients[caller]
    assert m.rig.node.definitions.last_group - m.requests.last_group in (0, 1)
    m.requests.last_group = m.rig.node.definitions.last_group


@rule(when=lambda m: not m.model.is_detach_requested, weight=0.7, caller=CALLERS)
def detach(m, caller):
    m.detach(caller)


@rule(when=lambda m: m.model.driver != "attached" and not m.model.is_attaching, weight=2, caller=CALLERS)
def attach(m, caller):
    m.attach(caller)


@rule(weight=0.7, first=ADMINS, second=ADMINS, apart_s=(0, TICK_S))
def detach_and_attach(m, first, second, apart_s):
    m.detach(first)
    m.pass_time(apart_s)
    m.attach(second)


@rule(groups, weight=0.5)
def look_over_rest(m, group):
    model, client = m.model, m.rig.client(Caller(REST, REMOTE))
    listed = {each["name"]: each["state"] for each in m.read(client.ask("GET", "/entities"))}
    assert listed == {f"gpu:{gpu.id}": gpu.state for gpu in model.gpus.values()} | model.entities.listed
    watches = {each["id"]: each.get("temporary", False) for each in m.read(client.ask("GET", "/watches"))}
    assert watches == {number: bool(watch.owner.connection) for number, watch in model.watches.items()}
    if group != UNKNOWN:
        policy = m.read(client.ask("GET", f"/groups/{group}/policy"))
        assert policy["conditions"] == {name: CONDITIONS[name] for name in model.policies.get(group, ())}


@rule(groups, weight=0.5)
def look_over_dcgm(m, group):
    model, client = m.model, m.rig.client(Caller(DCGM, REMOTE))
    assert m.read(client.groups()) == [*BUILT_IN, *model.groups]
    for gpu in model.gpus.values():
        assert m.read(client.status(gpu.id)) == GPU_STATUSES[gpu.state]
    if group != UNKNOWN:
        default = SYSTEMS if group == ALL_GPUS and model.is_all_watched else set()
        assert m.read(client.systems(group)) == (model.health.get(group) or default)


def look_across(m, caller, group):
    """What was done over one protocol shows over the other."""
    model = m.model
    if group not in model.groups:
        return
    if caller.protocol == DCGM:
        shown = m.read(m.rig.client(Caller(REST, REMOTE)).ask("GET", f"/groups/{group}"))
        assert set(shown["entities"]) == {f"gpu:{gpu.id}" for gpu in model.members(group)} | model.others(group)
        assert len(shown["pending"]) == len(model.pending(group))
        user, connection = m.requests.owners[group]
        assert shown.get("owner") == (user if isinstance(user, int) else None)
        assert shown.get("temporary", False) == bool(connection)
    else:
        client = m.rig.client(Caller(DCGM, REMOTE))
        gpus = {(GPU, gpu.id) for gpu in model.gpus.values() if gpu.uuid in model.groups[group]}
        assert m.read(client.members(group)) == gpus | set(map(client.pair, model.others(group)))
