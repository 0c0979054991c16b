"""GPUs, the driver's library and the driver processes break, and are mended."""

import signal

from tests.core.bench import TEMP, bus
from tests.model.model.gpus import FATAL_XIDS
from tests.model.rules import BOUND, rule, slots_where
from tests.model.world import COOL, HOT


def processes(m):
    return range(len(m.rig.supervisor.sessions))


@rule(error=(None, None, "mismatch"), init_s=(0, 0.75, 0.75, 3))
def change_library(m, error, init_s):
    m.rig.init_error, m.rig.init_s = error, init_s


@rule(BOUND, fault=("lost", "hang", "crash"))
def break_gpu(m, slot, fault):
    m.rig.cards[slot].fault = fault


@rule(slots_where(lambda card: card.fault))
def mend_gpu(m, slot):
    m.rig.cards[slot].fault = None


@rule(BOUND)
def heat_or_cool(m, slot):
    card = m.rig.cards[slot]
    card.values[TEMP] = HOT if card.read(TEMP) == COOL else COOL


@rule(BOUND, code=(*FATAL_XIDS, 63, 13), is_announced=(False, True))
def raise_xid(m, slot, code, is_announced):
    rig = m.rig
    before = rig.node.xids.counts.copy()
    rig.raise_xid(slot, code, is_announced)
    if gpu := m.model.in_slot(bus(slot)):
        assert (rig.node.xids.counts - before)[rig.gpus[gpu.id], code] == 1
        for (group, name, condition), covered in m.alarms.armed().items():
            assert condition != "xid" or covered is not gpu or (group, name, code) in m.alarms.episodes


@rule(processes, how=(signal.SIGKILL, signal.SIGSEGV))
def kill_process(m, process, how):
    if m.rig.supervisor.sessions[process] not in m.rig.immortal:
        m.rig.kill(m.rig.supervisor.sessions[process], how)


@rule(processes)
def silence_process(m, process):
    m.rig.silent.add(m.rig.supervisor.sessions[process])


@rule(processes)
def make_process_unkillable_or_free_it(m, process):
    m.rig.immortal ^= {m.rig.supervisor.sessions[process]}
