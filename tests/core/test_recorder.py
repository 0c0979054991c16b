"""What a job adds up, over spans that no real clock could wait for."""

import pytest
from pydantic import TypeAdapter

from hostengine.core.definitions import Definitions
from hostengine.core.fields import Missing
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.modules import jobs
from hostengine.modules.jobs.recorder import FIELDS, Recorder, samples_of
from hostengine.modules.jobs.stored import GpuStats, Job
from hostengine.modules.jobs.timeline import on_this_clock
from tests.core.bench import Bench, uuid

POWER, ENERGY, DOUBLE_BIT, POWER_CAP_NS = 155, 156, 311, 240


class JobBench(Bench):
    def __init__(self):
        super().__init__(gpus=2)
        self.node.live.append(LiveWatch(FIELDS, 1))
        self.cards[0].values |= {POWER: 100.0, ENERGY: 5_000_000, DOUBLE_BIT: 7, PROCESSES.id: ()}
        self.run(2)
        job = Job("job", 0, self.now, gpus={uuid(number): GpuStats(self.now) for number in range(2)})
        self.recorder = Recorder(self.node, job, 1, self.now)
        self.sample({}, 0)

    def sample(self, values, after_s=1):
        self.cards[0].values |= values
        if after_s:
            self.run(after_s)
        for gpu in self.gpus.values():
            self.recorder.tallies[gpu.uuid].take(samples_of(self.node, gpu, self.now), None)
        return self

    def report(self):
        return jobs.report(self.node, self.recorder.snapshot_with_open_gaps(self.now), self.now, True)


def test_figures_are_of_the_job_alone_and_of_each_gpu_alone():
    bench = JobBench().sample({POWER: 400.0, ENERGY: 5_400_000, POWER_CAP_NS: 10**9 + 1})
    report = bench.sample({POWER: 200.0, ENERGY: 6_000_000, DOUBLE_BIT: 8}, after_s=3).report()
    first, second = (gpu["figures"] for gpu in report["gpus"])
    assert (first["energy_j"], first["errors"]["double_bit_ecc"]) == (1000, 1)
    assert first["gauges"]["power_w"] == {"min": 100, "max": 400, "mean": 250}
    assert [each["throttled_percent"]["power"] for each in (first, second, report["summary"])] == [25, 0, 12.5]
    assert report["summary"]["gauges"]["power_w"]["mean"] == 251


def test_without_an_energy_counter_the_power_is_integrated_and_what_is_missing_is_named():
    bench = JobBench()
    report = bench.sample({ENERGY: Missing.NOT_SUPPORTED, DOUBLE_BIT: Missing.NOT_SUPPORTED}, after_s=2).report()
    figures = report["gpus"][0]["figures"]
    assert (figures["energy_j"], figures["errors"]["double_bit_ecc"]) == (200, None)
    assert report["summary"]["missing"]["double_bit_ecc"] == "not_supported"


def test_a_gap_is_stated_and_nothing_in_it_is_counted():
    bench = JobBench().sample({ENERGY: 5_100_000})
    bench.recorder.tallies[uuid(0)].interrupt("detached", bench.now)
    gpu = bench.sample({ENERGY: 9_000_000}, after_s=3).report()["gpus"][0]
    assert (gpu["figures"]["energy_j"], gpu["gap_s"], gpu["gaps"][0]["reason"]) == (100, 3, "detached")
    assert [gap["reason"] for gap in bench.run(6).report()["gpus"][0]["gaps"]] == ["detached", "no_samples"]


def test_a_long_job_takes_no_more_room_than_a_short_one():
    bench, sizes = JobBench(), []
    for step in range(1000):
        bench.recorder.tallies[uuid(0)].interrupt("lost", bench.now)
        bench.recorder.count_xid(uuid(0), 13, bench.now)
        bench.sample({PROCESSES.id: (NvmlProcess(step, 2**20, 50, 5),)}, after_s=0.25)
        sizes.append(len(TypeAdapter(Job).dump_json(bench.recorder.snapshot())) if step in (100, 999) else 0)
    assert sizes[999] == pytest.approx(sizes[100], rel=0.01)
    figures = bench.report()["gpus"][0]["figures"]
    assert (figures["xids"], figures["more_processes"]) == ({"13": 1000}, True)


@pytest.mark.parametrize(("clock_offset", "time"), [(2000, 2010), (-3600, 1050)], ids=["right", "set back"])
def test_after_a_reboot_a_job_goes_by_the_wall_clock_but_never_backwards(clock_offset, time):
    node = Node(Definitions(), boot_id="second")
    node.clock_offset = clock_offset
    job = on_this_clock(node, Job("job", 0, 1000, gpus={"GPU": GpuStats(1050)}, clock=("first", 900)), now=10)
    assert jobs.report(node, job, 10, False)["duration_s"] == time - 1000
