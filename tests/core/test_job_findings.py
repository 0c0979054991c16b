"""Stalls, stragglers and idle GPUs, on simulated loads of four GPUs with a limit of 700 W."""

import random

import pytest

from hostengine.core.fields import Missing
from hostengine.core.notices import Notice
from hostengine.core.records import LINKS, PROCESSES, Link, NvmlProcess
from hostengine.modules.jobs import progress, records
from hostengine.modules.jobs.figures import ENERGY, GAUGES
from hostengine.modules.jobs.judge import Judge
from hostengine.modules.jobs.rules import Reading, load_of
from hostengine.modules.jobs.stored import Job
from tests.core.bench import uuid
from tests.core.job_bench import JobsBench

TRAIN = Reading(99, 45, 690, 700, 1700, 0x4, 40e9)
WAIT = Reading(100, 0, 125, 700, 1980, 0, 5e6)
REST = Reading(0, 0, 75, 700, 345, 0x1, 0)
COPY = REST._replace(busy_percent=3, traffic_bytes_s=8e9)
LIGHT = TRAIN._replace(power_w=420, clock_mhz=1980, clock_events=0)
COMPUTE = TRAIN._replace(memory_percent=0, power_w=700, traffic_bytes_s=0)
HOT = TRAIN._replace(clock_mhz=1300, power_w=500, clock_events=0x20)


def one(odd, others=TRAIN):
    return [odd, others, others, others]


def judged(*phases, models="aaaa"):
    """A phase is its seconds and a reading for each GPU. Power and clocks get some noise."""
    noise = random.Random(1).uniform
    seconds = [
        [
            each._replace(power_w=each.power_w + noise(-4, 4), clock_mhz=each.clock_mhz + noise(-15, 15))
            for each in readings
        ]
        for count, readings in phases
        for _ in range(count)
    ]
    judge = Judge(Job("job", 0, 0))
    for start in range(0, len(seconds), 10):
        by_gpu = enumerate(zip(*seconds[start : start + 10], strict=True))
        judge.take({str(gpu): load_of(models[gpu], readings) for gpu, readings in by_gpu}, start, start + 10)
    return judge


def found(judge):
    return [(each.kind, each.uuid, each.cause) for each in judge.findings]


TRAINING = (60, [TRAIN] * 4)
HEALTHY = {
    "start-up": [(300, [REST] * 4), (60, [COPY] * 4), (200, one(REST, WAIT)), TRAINING],
    "checkpoints of one rank": [TRAINING, (20, one(COPY, WAIT)), (400, one(REST, WAIT))] * 2,
    "checkpoints on another node": [TRAINING, (240, [WAIT] * 4)] * 3,
    "evaluation on one rank": [TRAINING, (900, one(TRAIN, WAIT))],
    "slow data loading": [(3, [TRAIN] * 4), (14, one(REST, WAIT))] * 50,
    "uneven pipeline stages": [(900, one(TRAIN, LIGHT))],
    "pipeline bubbles": [(7, [TRAIN, LIGHT, WAIT, WAIT]), (7, [WAIT, WAIT, LIGHT, TRAIN])] * 50,
    "compute at the power cap": [(900, [COMPUTE])],
    "compute under the cap": [(900, [COMPUTE._replace(power_w=450, clock_events=0)])],
    "small kernels": [(900, [WAIT._replace(memory_percent=6)])],
    "a long exchange": [(900, [WAIT._replace(traffic_bytes_s=2e9)] * 4)],
    "brief heat": [(60, one(HOT)), TRAINING] * 5,
    "heat on all": [(900, [HOT] * 4)],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_load_raises_nothing(name):
    assert found(judged(*HEALTHY[name])) == []


def test_a_hung_collective_is_a_stall_from_its_start_to_its_end():
    judge = judged(TRAINING, (310, [WAIT] * 4), TRAINING)
    assert [(each.kind, each.start, each.end) for each in judge.findings] == [("stall", 60, 370)] * 4
    assert judge.not_judged == {}


def test_beside_a_dead_rank_the_others_stall_and_it_is_idle():
    stalls = [("stall", gpu, "no_progress") for gpu in "123"]
    assert found(judged(TRAINING, (610, one(REST, WAIT)))) == [*stalls, ("idle", "0", "no_work")]


def test_what_cannot_be_read_is_not_judged():
    blind = judged((400, one(WAIT._replace(traffic_bytes_s=None), WAIT)), (20, [WAIT] * 4), TRAINING)
    assert (found(blind), blind.not_judged) == ([], {"stall": "traffic_unknown"})
    mig = judged((700, [WAIT._replace(busy_percent=None)] * 4))
    assert (found(mig), set(mig.not_judged.values())) == ([], {"not_readable"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"clock_events": 0x40, "clock_mhz": 1580}, "thermal"),
        ({"clock_events": 0x88}, "power_brake"),
        ({"clock_events": 0x8}, "hw_slowdown"),
        ({}, "power_cap"),
        ({"clock_events": 0}, "low_clock"),
        ({"limit_w": 400, "power_w": 400}, "power_limit"),
        ({"clock_events": 0x2}, "clocks_setting"),
    ],
)
def test_a_straggler_is_named_once_with_its_cause_through_checkpoints(changes, cause):
    slow = TRAIN._replace(**{"clock_mhz": 1300} | changes)
    assert found(judged(*[(80, one(slow)), (60, [REST] * 4)] * 4)) == [("straggler", "0", cause)]


def test_another_model_is_no_peer():
    assert found(judged((300, one(HOT)), models="baaa")) == []
    assert judged((300, [HOT, TRAIN]), models="ab").not_judged == {"straggler": "no_busy_peers"}


def show(bench, slot, reading):
    names = ("sm_percent", "memory_percent", "power_w")
    fields = (*map(GAUGES.get, names), progress.LIMIT, GAUGES["sm_clock_mhz"], progress.CLOCK_EVENTS)
    bench.cards[slot].values |= dict(zip(fields, reading, strict=False))


@pytest.mark.parametrize(
    ("links", "stalls"), [((), 1), ((Link(0, True, is_switched=True),), 0)], ids=["no NVLink", "unreadable NVLink"]
)
def test_without_profiling_fields_traffic_is_read_another_way(links, stalls):
    bench = JobsBench(gpus=1)
    unsupported = (*progress.PCIE_BYTES, *progress.NVLINK_BYTES, *progress.NVLINK_MB)
    bench.cards[0].values |= dict.fromkeys(unsupported, Missing.NOT_SUPPORTED) | {LINKS.id: links}
    show(bench, 0, WAIT)
    report = bench.start("job").seconds(340).report("job")
    assert (len(report["findings"]), len(bench.notices("job_stall"))) == (stalls, stalls)
    assert ("stall" in report["not_judged"]) == (not stalls)


def test_many_jobs_make_one_warning_which_names_none_and_a_setting_makes_none():
    bench = JobsBench(gpus=4)
    for slot, reading in enumerate([HOT, TRAIN._replace(clock_mhz=1300, limit_w=400), TRAIN, TRAIN]):
        show(bench, slot, reading)
    bench.start("secret", "secret too").seconds(150)
    assert [each["cause"] for each in bench.report("secret")["findings"]] == ["thermal", "power_limit"]
    (warning,) = bench.notices("job_straggler")
    assert warning.gpu == 0
    assert "secret" not in repr(warning)
    bench.change(lambda node: bench.jobs.remove(bench.jobs.all))
    assert (len(bench.notices("job_straggler_cleared")), bench.jobs.progress.warnings) == (1, {})


def test_a_restart_keeps_a_finding_and_ends_it():
    bench = JobsBench()
    show(bench, 0, HOT)
    show(bench, 1, TRAIN)
    bench.start("job").seconds(150).jobs.on_stop()
    bench.start_module()
    assert [each["end"] for each in bench.report("job")["findings"]] == [pytest.approx(bench.now, abs=1)]


def test_faults_are_those_of_the_jobs_time_and_gpus_and_no_drills():
    def incident(gpu, rule, injected=False):
        data = {"incident": f"{gpu}:{rule}", "severity": "warning", "injected": injected}
        bench.jobs.on_event(Notice("health_incident", rule, gpu, uuid(gpu), data), bench.now)

    bench = JobsBench()
    incident(0, "before")
    bench.start("job").seconds(1)
    for arguments in ((1, "hot"), (1, "hot"), (5, "elsewhere"), (0, "drill", True)):
        incident(*arguments)
    bench.seconds(1).xid(0, 13)
    assert [(each["gpu"], each["cause"]) for each in bench.report("job")["findings"]] == [(1, "hot"), (0, "xid_13")]


def test_sharing_the_work_changes_no_figure(monkeypatch):
    def reports():
        bench = JobsBench()
        for second in range(70):
            process = NvmlProcess(second // 9, second, second % 7, 5)
            bench.cards[0].values |= {ENERGY: second**2, GAUGES["power_w"]: second % 11, PROCESSES.id: (process,)}
            if second % 4 == 0:
                bench.start(str(second))
            if second in (22, 41):
                (bench.unbind if second == 22 else bench.bind)(1)
            bench.seconds(1)
        return [bench.report(job.name) for job in bench.jobs.all], len(bench.jobs._tallies[uuid(0)])

    shared, tallies = reports()
    monkeypatch.setattr(records, "settle", lambda recorders, uuid: None)
    assert reports() == (shared, len(shared))
    assert tallies <= records.SPARE_TALLIES + 1
