from hostengine.core.messages import Xid
from hostengine.core.xids import Culprit
from tests.core.bench import Bench, bus


def counts(bench):
    return {(gpu.id, code): count for (gpu, code), count in bench.node.xids.counts.items()}


def test_an_xid_that_both_sources_have_is_counted_once():
    bench = Bench().run(2)
    for source in ("kernel_log", "kernel_log", "nvml", "nvml", "nvml", "kernel_log"):
        bench.xid(0, 13, source)
    bench.xid(1, 13, "kernel_log")
    bench.xid(0, 31, "nvml")
    assert counts(bench) == {(0, 13): 3, (1, 13): 1, (0, 31): 1}
    assert len(bench.notices("xid")) == 5


def test_two_that_are_far_apart_are_not_taken_for_one():
    bench = Bench().run(2)
    bench.xid(0, 79, "kernel_log")
    bench.run(11).xid(0, 79, "nvml")
    assert counts(bench) == {(0, 79): 2}


def test_an_xid_waits_for_its_gpu_to_attach_but_not_for_ever():
    bench = Bench()
    bench.init_error = "no"
    bench.run(1).xid(0, 143, "kernel_log")
    assert [(n.gpu, n.data["pci_bus_id"]) for n in bench.run(121).notices("xid")] == [(None, bus(0))]
    bench.xid(1, 143, "kernel_log")
    bench.init_error = None
    assert counts(bench.run(10)) == {(1, 143): 1}


def test_a_flood_is_counted_whole_and_journalled_in_short():
    bench = Bench().run(2)
    for _ in range(3000):
        assert bench.node.on_message(bench.supervisor.main, Xid(bus(0), bench.now, 13), bench.now)
    assert (counts(bench.run(1)), len(bench.notices("xid"))) == ({(0, 13): 3000}, 10)
    assert [notice.data["count"] for notice in bench.run(60).notices("xid_repeated")] == [2990]


def test_a_sluid_gives_way_to_the_id_of_the_job_that_has_the_gpu():
    bench = Bench().run(2)
    sluid = "sEKNKTV3WPV500"
    bench.xid(0, 13, "kernel_log", culprit=Culprit(job=sluid))
    bench.node.xids._job_on = lambda gpu: "77"
    bench.xid(0, 31, "kernel_log", culprit=Culprit(job=sluid))
    bench.xid(0, 43, "kernel_log", culprit=Culprit(job="78"))
    assert [notice.data["job"] for notice in bench.notices("xid")] == [sluid, "77", "78"]
