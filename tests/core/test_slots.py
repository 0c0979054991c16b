from hostengine.core import changes
from hostengine.core.problems import missing_gpus
from tests.core.bench import Bench, bus


def test_an_empty_slot_is_a_problem_across_a_restart_until_it_is_acknowledged(bench):
    restarted = Bench(gpus=3, definitions=bench.node.definitions).run(1)
    assert [(problem.kind, problem.bus_id) for problem in restarted.node.problems] == [("slot_empty", bus(3))]
    restarted.change(changes.forget_slot, bus(3))
    assert restarted.run(1).problems == []
    assert [len(restarted.notices(kind)) for kind in ("node_problem", "node_problem_cleared")] == [1, 1]


def test_an_empty_slot_is_a_problem_during_a_detach_and_is_repaired_by_any_card(bench):
    del bench.latch().cards[0]
    assert bench.run(1).problems == ["slot_empty"]
    bench.plug(0, 50)
    assert bench.run(1).problems == []


def test_an_unbind_is_a_problem_only_against_expect_gpus(bench):
    bench.unbind(0)
    assert bench.run(1).problems == []


def test_expect_gpus_counts_vfio_and_rests_during_a_detach():
    bench = Bench(expected=4).run(1)
    bench.unbind(0, to="vfio-pci")
    assert bench.run(1).problems == []
    bench.unbind(1, to="nouveau")
    assert bench.run(1).problems == ["too_few_gpus"]
    assert bench.latch().problems == []


def test_one_missing_gpu_is_counted_once():
    bench = Bench(expected=4).run(1)
    del bench.cards[2]
    assert bench.run(1).problems == ["slot_empty", "too_few_gpus"]
    assert missing_gpus(bench.node.problems) == 1


def test_a_normal_start_raises_no_problem():
    bench = Bench(expected=4)
    bench.init_s = 3
    assert bench.run(5).notices("node_problem") == []
