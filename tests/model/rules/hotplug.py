"""Cards and the kernel's module come and go."""

from tests.core.bench import uuid
from tests.model.rules import BOUND, PICK, pick, rule, slots_where

SLOTS, CARDS = range(4), range(6)
VERSIONS = ("580.1", "570.1")
PLUGGED = slots_where(lambda card: not card.leaving)


@rule(slots_where(lambda card: card.driver != "nvidia" and not card.leaving), when=lambda m: m.rig.module, weight=2)
def bind(m, slot):
    m.rig.bind(slot)


@rule(BOUND, to=(None, "vfio-pci"))
def unbind(m, slot, to):
    m.rig.begin_unbind(slot, to)


@rule(BOUND)
def unbind_under_a_job(m, slot):
    m.rig.jobs.add(slot)
    m.rig.begin_unbind(slot, None)


@rule(lambda m: sorted(m.rig.jobs), weight=2)
def end_job(m, slot):
    m.rig.jobs.remove(slot)


@rule(BOUND)
def rebind_between_polls(m, slot):
    m.rig.bind(slot)


@rule(PLUGGED)
def pull_card(m, slot):
    m.rig.pull(slot)


@rule(lambda m: [slot for slot in SLOTS if slot not in m.rig.cards] + PLUGGED(m), card=PICK)
def plug_or_replace_card(m, slot, card):
    plugged = {card.uuid for card in m.rig.cards.values()}
    m.rig.plug(slot, pick([number for number in CARDS if uuid(number) not in plugged], card))


@rule(when=lambda m: m.rig.module and not m.rig.supervisor.sessions)
def unload_module(m):
    m.rig.unload()


@rule(when=lambda m: not m.rig.module, weight=2, version=VERSIONS)
def load_module(m, version):
    m.rig.load(version)
