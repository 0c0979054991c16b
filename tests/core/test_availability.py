import pytest

from hostengine.core.fields import Missing, named
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.modules.topology.availability import FIELDS, why_busy, why_closed, why_full, why_unknown

JOB = (NvmlProcess(7, 2**20, 0, 0),)
DISPLAY = (NvmlProcess(7, 4 * 2**20, 0, 0, is_graphics_only=True),)
IDLE = {"COMPUTE_MODE": 0, "FB_TOTAL": 81_559, "FB_RESERVED": 480, "FB_USED": 0, "FB_FREE": 81_079}


def values(processes=(), **changes):
    fields = {named(name): value for name, value in (IDLE | changes).items()}
    return dict.fromkeys(FIELDS, Missing.NOT_SUPPORTED) | fields | {PROCESSES.id: processes}


def why_unusable(values, is_claimed=False):
    return why_unknown(values) or why_closed(values) or why_full(values, is_claimed)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"COMPUTE_MODE": 1}, "prohibited"),
        ({"COMPUTE_MODE": 2, "processes": JOB}, "exclusive_process, and it has a process"),
        ({"COMPUTE_MODE": 2, "FB_USED": 2000}, "exclusive_process, and 2000 MiB"),
        ({"COMPUTE_MODE": 2, "processes": Missing.NO_PERMISSION}, "processes are unknown"),
        ({"COMPUTE_MODE": Missing.FAILED}, "compute mode is unknown"),
        ({"MIG_MODE": Missing.TIMED_OUT}, "MIG mode is unknown"),
        ({"MIG_MODE": 1}, "divided by MIG"),
        ({"VIRTUAL_MODE": 3}, "hosts vGPUs"),
        ({"FB_FREE": 100}, "only 100 MiB"),
    ],
)
def test_a_gpu_that_can_take_no_work(state, reason):
    assert reason in why_unusable(values(**state))


@pytest.mark.parametrize(
    "state",
    [
        {"processes": JOB},
        {"COMPUTE_MODE": 2},
        {"COMPUTE_MODE": 2, "processes": DISPLAY},
        {"COMPUTE_MODE": Missing.NOT_SUPPORTED},
        {"VIRTUAL_MODE": 2, "MIG_MODE": 0},
    ],
)
def test_a_gpu_that_can_take_work(state):
    assert why_unusable(values(**state)) is None


def test_an_exclusive_gpu_is_taken_before_its_command_has_opened_it():
    assert "another command" in why_unusable(values(COMPUTE_MODE=2), is_claimed=True)


@pytest.mark.parametrize(
    ("state", "is_busy"),
    [
        ({}, False),
        ({"processes": JOB}, True),
        ({"processes": Missing.FAILED}, True),
        ({"processes": DISPLAY, "FB_USED": 4}, False),
        ({"processes": DISPLAY, "FB_USED": 6000}, True),
        ({"FB_USED": 2000}, True),
        ({"FB_USED": Missing.FAILED}, True),
        ({"FB_USED": 2000, "FB_RESERVED": Missing.NOT_SUPPORTED}, False),
        ({"FB_USED": 2000, "VIRTUAL_MODE": 2}, False),
        ({"FB_USED": 30_000, "FB_SHARED": 1}, False),
    ],
)
def test_what_is_busy(state, is_busy):
    assert bool(why_busy(values(**state))) == is_busy
