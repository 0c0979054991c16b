"""Ports and switches come, go down and vanish."""

from tests.core.bench import TICK_S
from tests.model.model.callers import STRANGERS, TOKEN_HOLDER
from tests.model.model.entities import ADAPTERS, FLAPPING_DROPS, SWITCHES
from tests.model.rules import rule


def plugged(m):
    return sorted(m.rig.others)


@rule(
    lambda m: [device for device in (*ADAPTERS, *SWITCHES) if device not in m.rig.others],
    weight=2,
    is_up=(True, True, False),
)
def plug_entity(m, device, is_up):
    m.rig.others[device] = is_up


@rule(plugged)
def pull_entity(m, device):
    del m.rig.others[device]


@rule(plugged, weight=2)
def take_entity_down_or_up(m, device):
    m.rig.others[device] ^= True


@rule(lambda m: [device for device in ADAPTERS if m.rig.others.get(device)], weight=0.3)
def flap_port(m, device):
    for _ in range(2 * (FLAPPING_DROPS - 1)):
        m.rig.others[device] ^= True
        m.pass_time(TICK_S)


@rule(
    lambda m: sorted({*m.model.entities.remembered_names, *m.model.entities.listed}),
    caller=[TOKEN_HOLDER] * 8 + [*STRANGERS],
)
def forget_entity(m, name, caller):
    m.request(caller, "forget_entity", name)
