"""Bugs to plant in the engines, to show that the run can fail."""

import os

from hostengine.core.xids import MEANINGS
from hostengine.modules.repair import context
from hostengine.modules.repair.decisions import Resume
from hostengine.modules.tenants import lookups


def fatal_application_xids():
    for code in MEANINGS:
        MEANINGS[code] = MEANINGS[48]


def harmless_fatal_xids():
    for code in MEANINGS:
        MEANINGS[code] = MEANINGS[13]


def resume_without_repair():
    context.decide = lambda *facts: Resume("a planted bug")


def leak_descriptors():
    _at_each_look_up(lambda: os.open(os.devnull, os.O_RDONLY))


def leak_memory():
    kept = []
    _at_each_look_up(lambda: kept.append(os.urandom(10_000)))


def _at_each_look_up(leak):
    look_up = lookups.look_up

    def leaking(*arguments):
        leak()
        return look_up(*arguments)

    lookups.look_up = leaking


_ALL = (fatal_application_xids, harmless_fatal_xids, resume_without_repair, leak_descriptors, leak_memory)
BUGS = {bug.__name__: bug for bug in _ALL}
