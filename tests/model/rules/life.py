"""What every run has: time, restarts, reboots, and a person who mends things."""

from tests.core.bench import TEMP, TICK_S, uuid
from tests.model.bounds import SETTLE_S
from tests.model.model.alarms import XID_QUIET_S
from tests.model.model.callers import TOKEN_HOLDER
from tests.model.rules import rule, slots_where
from tests.model.rules.hotplug import CARDS, SLOTS
from tests.model.world import COOL


@rule(lambda m: [3, 3, 6, 6, 11, SETTLE_S + 2, 22] * 2 + [XID_QUIET_S + 5] * any(xid for *_, xid in m.alarms.episodes))
def wait(m, seconds):
    m.pass_time(seconds)


@rule()
def restart(m):
    m.restart()


@rule(weight=0.7)
def reboot(m):
    m.reboot()


@rule(when=slots_where(lambda card: card.fault or card.driver != "nvidia"))
def mend_and_bind_all_gpus(m):
    rig = m.rig
    rig.jobs.clear()
    for slot, card in rig.cards.items():
        card.fault = None
        if rig.module and card.driver != "nvidia" and not card.leaving:
            rig.bind(slot)


@rule()
def mend_driver(m):
    rig = m.rig
    rig.init_error, rig.init_s, rig.immortal = None, min(rig.init_s, 0.75), set()
    if not rig.module:
        rig.load(rig.version)
        m.pass_time(TICK_S)
    if m.model.is_detach_requested:
        m.attach(TOKEN_HOLDER)


@rule()
def mend_everything(m):
    """But for what needs a reset or a reboot."""
    rig = m.rig
    mend_driver(m)
    mend_and_bind_all_gpus(m)
    for slot in SLOTS[: max(3, len(m.model.remembered))]:
        if slot not in rig.cards:
            plugged = {card.uuid for card in rig.cards.values()}
            rig.plug(slot, next(number for number in CARDS if uuid(number) not in plugged))
        rig.cards[slot].values[TEMP] = COOL
    rig.others |= dict.fromkeys(sorted(m.model.entities.remembered), True)
