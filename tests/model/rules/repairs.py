"""The scheduler, its jobs and its operators, and a person's word on a repair."""

from tests.model.machine import KILLED
from tests.model.model.callers import STRANGERS, TOKEN_HOLDER, USERS
from tests.model.model.gpus import FATAL_XIDS
from tests.model.model.refusals import Refused
from tests.model.model.repairs import LEVELS, NOBODY, OTHER
from tests.model.rules import BOUND, rule
from tests.model.rules.faults import raise_xid

CALLERS = (*[TOKEN_HOLDER] * 12, *USERS[:1], *STRANGERS)
LIKELY_LEVELS = (*LEVELS, "reset", "reboot", "reboot", "reboot")
UNKNOWN = 999_999


def has_scheduler(m):
    return m.rig.scheduler


def repairs(m):
    current = m.repairs.current
    return [current.id] * 8 + [*m.repairs.all][:1] + [UNKNOWN] if current else []


@rule(BOUND, when=lambda m: has_scheduler(m) and not m.repairs.current, weight=4, code=(*FATAL_XIDS, FATAL_XIDS[1]))
def fail_gpu(m, slot, code):
    raise_xid(m, slot, code, is_announced=False)


@rule(lambda m: [1, 2, 3, 5], when=lambda m: m.repairs.current and m.repairs.current.is_open, weight=3)
def let_repair_go_on(m, seconds):
    m.pass_time(seconds)


@rule(when=lambda m: has_scheduler(m) and m.rig.scheduler.drained_by == NOBODY and not m.rig.scheduler.work, weight=3)
def schedule_work(m):
    m.rig.scheduler.work.append("job")


@rule(when=lambda m: has_scheduler(m) and (m.rig.scheduler.work or m.rig.jobs), weight=1.5)
def end_work(m):
    m.rig.scheduler.work.clear()
    m.rig.jobs.clear()


@rule(BOUND, when=has_scheduler, weight=1.5)
def open_gpu(m, slot):
    """Whether the scheduler knows of the process or not."""
    m.rig.jobs.add(slot)


@rule(when=lambda m: has_scheduler(m) and m.rig.scheduler.drained_by != OTHER)
def drain_as_operator(m):
    scheduler = m.rig.scheduler
    scheduler.drained_by, scheduler.reason = OTHER, "new cables"
    scheduler.changes += 1


@rule(when=lambda m: has_scheduler(m) and m.rig.scheduler.drained_by != NOBODY, chance=range(4))
def resume_as_operator(m, chance):
    """Seldom the engine's drain, or few repairs would get far."""
    scheduler = m.rig.scheduler
    if scheduler.drained_by == OTHER or not chance:
        scheduler.drained_by, scheduler.reason = NOBODY, ""
        scheduler.changes += 1


@rule(when=has_scheduler, trouble=(*[None] * 5, "slow", "slow", "down", "forgetful"), is_open=(*[False] * 4, True))
def change_cluster(m, trouble, is_open):
    m.rig.scheduler.trouble, m.rig.scheduler.is_breaker_open = trouble, is_open


@rule(when=lambda m: has_scheduler(m) and m.rig.scheduler.wants_reboot, weight=6)
def reboot_as_asked(m):
    m.reboot()


@rule(when=has_scheduler, weight=0.5, level=LIKELY_LEVELS)
def restart_at_another_level(m, level):
    m.restart(level)


@rule(when=lambda m: has_scheduler(m) and m.rig.acts_to_live is None, acts=range(14))
def kill_within_a_step(m, acts):
    m.rig.acts_to_live = acts


@rule(repairs, weight=2, caller=CALLERS)
def approve_repair(m, number, caller):
    m.request(caller, "approve", number, of=m.repairs)


@rule(repairs, weight=0.4, caller=CALLERS, resumes=(False, True))
def cancel_repair(m, number, caller, resumes):
    expected = m.expect(m.repairs.cancel, caller, number, resumes)
    answer = m.answer(m.rig.client(caller).cancel(number, resumes))
    if answer == Refused("no_answer"):
        assert m.rig.scheduler.trouble
    elif answer is not KILLED:
        assert answer == expected
        if not expected:
            m.repairs.cancelled(number)
