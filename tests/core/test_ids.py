import pytest

from hostengine.core.errors import Refusal
from hostengine.core.names import find_gpu
from tests.core.bench import TEMP, Bench, bus, uuid


def test_ids_follow_nvml_and_not_the_bus():
    bench = Bench(gpus=3)
    for slot, index in enumerate([2, 0, 1]):
        bench.cards[slot].index = index
    assert [gpu.uuid for gpu in bench.run(1).gpus.values()] == [uuid(1), uuid(2), uuid(0)]


def test_a_card_that_hangs_at_the_start_does_not_shift_the_ids_of_the_others():
    bench = Bench()
    bench.cards[1].fault = "hang"
    bench.run(6)
    assert [gpu.uuid for gpu in bench.gpus.values()] == [uuid(0), None, uuid(2), uuid(3)]
    assert bench.states[1] == "hung"
    bench.cards[1].fault = None
    bench.time_until(lambda: bench.gpus[1].uuid == uuid(1))
    assert set(bench.run(1).states.values()) == {"ok"}


def test_a_gpu_keeps_its_id_in_another_slot(bench):
    del bench.cards[1]
    assert bench.run(1).gpus[1].reason == "vanished"
    bench.plug(9, 1)
    assert bench.run(2).states == dict.fromkeys(range(4), "ok")
    assert bench.gpus[1].binding.bus_id == bus(9)


def test_another_card_in_the_slot_gets_a_new_id(bench):
    bench.plug(1, 50)
    bench.run(2)
    assert (bench.gpus[1].reason, bench.gpus[4].uuid) == ("replaced", uuid(50))
    assert find_gpu(bench.node.inventory, bus(1)).id == 4
    bench.plug(1, 1)
    bench.run(2).unbind(1)
    assert find_gpu(bench.run(1).node.inventory, bus(1)).id == 1


def test_a_card_that_cannot_be_opened_is_taken_for_the_one_that_its_slot_held(bench):
    bench.plug(2, 50)
    bench.cards[2].fault = "lost"
    assert bench.run(2).states == {0: "ok", 1: "ok", 2: "lost", 3: "ok"}
    assert (bench.gpus[2].uuid, bench.gpus[2].identity.minor) == (uuid(2), None)
    bench.cards[2].fault = None
    assert (bench.run(10).gpus[2].reason, bench.gpus[4].uuid) == ("replaced", uuid(50))


def test_a_card_that_cannot_be_opened_gives_way_to_its_earlier_id(bench):
    del bench.cards[2]
    bench.plug(6, 2)
    bench.cards[6].fault = "lost"
    assert bench.run(2).states == {0: "ok", 1: "ok", 2: "detached", 3: "ok", 4: "lost"}
    assert bench.gpus[4].uuid is None
    bench.cards[6].fault = None
    assert bench.run(10).states == dict.fromkeys(range(4), "ok")
    bench.plug(7, 7)
    assert list(bench.run(2).gpus) == [0, 1, 2, 3, 5]


def test_a_rebind_between_two_polls_is_a_detach_and_an_attach(bench):
    group = bench.group(0, 1)
    bench.bind(1)
    bench.run(2)
    assert [notice.gpu for notice in bench.notices("gpu_detached")] == [1]
    assert (bench.states[1], bench.members(group)) == ("ok", [0])


def test_two_cards_with_one_uuid_do_not_fight_over_an_id():
    bench = Bench(gpus=1)
    bench.plug(1, 0)
    assert bench.run(5).states == {0: "ok", 1: "ok"}
    assert len(bench.notices("gpu_attached")) == 2


def test_the_reason_for_a_detach_follows_the_slot(bench):
    bench.unbind(0)
    assert bench.run(1).gpus[0].reason == "unbound"
    bench.unbind(0, to="vfio-pci")
    assert bench.run(1).gpus[0].reason == "vfio-pci"
    bench.unbind(1)
    bench.run(1).latch()
    assert [gpu.reason for gpu in bench.gpus.values()] == ["vfio-pci", "unbound", "requested", "requested"]


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        (2, [2]),
        (" GPU:2 ", [2]),
        ("g:0x2", [2]),
        ("{1-3}", [1, 2, 3]),
        ("gpu:{0-1}", [0, 1]),
        ("*", [0, 1, 2, 3]),
        (uuid(3).upper(), [3]),
        (uuid(3).removeprefix("GPU-"), [3]),
        ("0000:11:00.0", [1]),
        ("11:00.0", [1]),
        ("index:7", [2]),
        ("minor:7", [0]),
    ],
)
def test_the_names_of_a_gpu(name, ids):
    bench = Bench()
    bench.cards[2].index = 7
    assert [bench.node.describe(gpu).gpu for gpu in bench.run(1).node.find([name])] == ids


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gpu:77", "no GPU 77"),
        ("{0-999999999}", "no GPU 4"),
        ("{3-1}", "backwards"),
        ("i:0", "no MIG instance"),
        ("-1", "does not name a GPU"),
        ("index:9", "no GPU index:9"),
        (uuid(9), uuid(9)),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(bench, name, cause):
    with pytest.raises(Refusal, match=cause):
        bench.node.find([name])


def test_a_gpu_that_is_bound_during_a_requested_detach_is_not_called_unbound(bench):
    bench.unbind(1)
    bench.run(1).latch().bind(1)
    assert bench.run(1).gpus[1].reason == "requested"


def test_a_hung_card_that_turns_out_to_be_a_new_one_keeps_its_first_reading():
    bench = Bench(gpus=2).run(2)
    bench.plug(0, 7)
    bench.cards[0].fault = "hang"
    bench.time_until(lambda: bench.states[0] == "hung")
    bench.cards[0].fault = None
    bench.say = lambda session, message: bench.node.on_message(session, message, bench.now)  # They come together.
    bench.tick()
    bench.step()
    assert bench.gpus[2].uuid == uuid(7)
    assert bench.node.latest(bench.gpus[2].entity, TEMP, bench.now) == 40
