import pytest

from hostengine.core import changes
from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing, find_field
from hostengine.core.records import LAYOUT, ComputeSlice, GpuSlice, Layout
from hostengine.modules import drills, policy
from tests.core.bench import TEMP
from tests.core.policy_bench import HOT, PolicyBench


@pytest.fixture
def bench():
    return PolicyBench()


@pytest.mark.parametrize(
    ("conditions", "passing", "failing"),
    [
        (HOT, {TEMP: 80}, {TEMP: 81}),
        ({"max_power_w": 300}, {155: 300.0}, {155: 300.5}),
        ({"max_retired_pages": 4}, {390: 2, 391: 2}, {391: 3}),
        ({"double_bit_ecc": True}, {311: 7}, {311: 8}),
        ({"pcie_replays": True}, {202: 7}, {202: 8}),
        ({"nvlink_errors": True}, {409: 7, 1206: Missing.NOT_SUPPORTED}, {409: 8}),
        ({"thresholds": [{"field": "DCGM_FI_DEV_PCIE_LINK_WIDTH", "below": 16}]}, {238: 16}, {238: 8}),
        ({"thresholds": [{"field": 310, "above": 0}]}, {310: 0}, {310: 1}),
    ],
)
def test_each_condition_fires_once_with_nobody_listening(bench, conditions, passing, failing):
    assert bench.set(passing, slot=0).set(passing).arm(conditions).story == []
    assert bench.set(failing).run(30).story == [(1, "violation")]
    assert bench.notices("policy_violation") == bench.acted


def test_an_episode_outlasts_a_dip_and_missing_data_and_says_when_it_is_over(bench):
    bench.arm(HOT).set({TEMP: 90}).set({TEMP: 70}).set({TEMP: 90}).set({TEMP: Missing.FAILED}).run(60)
    assert bench.story == [(1, "violation")]
    bench.set({TEMP: 70}).run(5).set({TEMP: 90})
    assert bench.story == [(1, "violation"), (1, "cleared"), (1, "violation")]


def test_each_xid_code_has_its_own_episode(bench):
    bench.arm({"xid": True})
    for code in (13, 13, 79):
        bench.xid(0, code)
    assert [(notice.kind, notice.data["xid"]) for notice in bench.run(50).acted] == [
        ("policy_violation", 13),
        ("policy_violation", 79),
    ]
    assert bench.run(15).story[2:] == [(0, "cleared")] * 2


def test_a_restart_neither_fires_an_open_episode_again_nor_loses_its_end(bench):
    bench.arm(HOT).set({TEMP: 90})
    bench.node = type(bench.node)(bench.node.definitions)
    assert bench.start().run(20).story == [(1, "violation")]
    assert bench.set({TEMP: 70}).run(6).story == [(1, "violation"), (1, "cleared")]


def test_an_unbind_removes_a_groups_policy_and_a_bind_brings_that_of_all_gpus(bench):
    group = bench.group(1)
    bench.arm(HOT, group).set({TEMP: 90}).unbind(1)
    assert bench.run(3).story == [(1, "violation"), (1, "detached")]
    with pytest.raises(Refusal, match="no attached GPU"):
        bench.arm(HOT, group)
    bench.arm({"max_temperature_c": 85}).bind(1)
    assert [notice.data["group"] for notice in bench.run(5).acted[2:]] == [0]


def test_nothing_fires_while_the_driver_is_detached_and_an_attach_restores_a_groups_policy(bench):
    bench.arm(HOT | {"xid": True}, bench.group(1)).latch().set({TEMP: 90}).xid(1, 79, "kernel_log")
    with pytest.raises(Refusal, match="no attached GPU"):
        bench.arm(HOT)
    assert bench.run(10).story == []
    assert bench.latch(None).run(3).story == [(1, "violation")]


def test_deleting_the_group_ends_its_policy(bench):
    bench.arm(HOT, group := bench.group(1)).set({TEMP: 90}).change(changes.delete_group, group)
    assert (bench.run(1).story[1:], bench.node.definitions.rows(policy.POLICIES)) == ([(1, "removed")], {})


def test_a_drill_fires_apart_from_the_real_value(bench):
    bench.arm(HOT).set({TEMP: 90})
    for gpu, value in ((0, 99), (1, 20)):
        drills.inject(bench.node, bench.gpus[gpu], find_field(TEMP), value, 10, bench.now)
    assert bench.run(20).story == [(1, "violation"), (0, "violation"), (0, "cleared")]
    assert [notice.data["injected"] for notice in bench.acted] == [False, True, True]


def test_a_condition_that_cannot_fire_says_so(bench):
    bench.set({311: Missing.NOT_SUPPORTED}).arm({"double_bit_ecc": True, "xid": True})
    unarmed = policy.view(bench.node, 0, bench.now, False)["unarmed"]
    assert unarmed == [{"gpu": 1, "condition": "double_bit_ecc", "reason": "not_supported"}]


@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        ({"xid": False}, "needs a condition"),
        ({"max_temperature_c": 900}, "from 1 to 150"),
        ({"thresholds": [{"field": 50, "above": 1}]}, "numeric"),
        ({"thresholds": [{"field": 203, "above": 101}]}, "from 0 to 100"),
        ({"thresholds": [{"field": 203, "above": 1, "below": 2}]}, "either above or below"),
        ({"thresholds": [{"field": 203, "above": 1}] * 33}, "from 0 to 32"),
    ],
)
def test_a_bad_condition_is_refused_with_what_is_allowed(conditions, words):
    with pytest.raises(Refusal, match=words):
        policy.parse_policy(conditions, [], 5)


def test_a_restart_while_the_gpu_is_lost_does_not_end_its_episode(bench):
    bench.arm(HOT, bench.group(1)).set({TEMP: 90}).cards[1].fault = "lost"
    bench.node = type(bench.node)(bench.node.definitions)
    bench.start().run(20).cards[1].fault = None
    assert bench.run(20).story == [(1, "violation")]


def test_an_ecc_error_while_no_engine_ran_fires_at_the_start(bench):
    bench.arm({"double_bit_ecc": True}).cards[1].values[311] = 2
    bench.node = type(bench.node)(bench.node.definitions)
    assert bench.start().run(5).story == [(1, "violation")]


def test_an_action_that_is_added_during_an_episode_is_taken_once(bench):
    taken = []
    bench.node.modules = [
        policy.Policies(bench.node, lambda chosen, _: taken.extend(a.target for a in chosen.actions), None)
    ]
    for names in (["page"], ["page", "drain"]):
        actions = [{"type": "program", "name": name} for name in names]
        bench.change(policy.set_policy, 0, policy.parse_policy(HOT, actions, 5))
        bench.set({TEMP: 90})
    assert (taken, len(bench.notices("policy_violation"))) == (["page", "drain"], 1)


def test_a_card_that_cannot_be_opened_is_not_taken_for_one_that_has_moved_to_another_slot(bench):
    bench.plug(5, 0)
    bench.plug(0, 50)
    bench.cards[0].fault = "lost"
    bench.run(3)
    bench.node = type(bench.node)(bench.node.definitions)
    assert bench.start().run(3).arm(HOT).set({TEMP: 90}, slot=5).story == [(0, "violation")]


def test_the_end_of_a_drill_and_of_a_deleted_policy_is_told_after_a_restart(bench):
    bench.arm(HOT, group := bench.group(0)).arm({"max_power_w": 300}).set({TEMP: 90}, slot=0)
    drills.inject(bench.node, bench.gpus[1], find_field(155), 400, 600, bench.now)
    bench.run(2)
    bench.node = type(bench.node)(policy.set_policy(bench.node, group, None))
    assert bench.start().run(10).story[2:] == [(None, "removed"), (1, "cleared")]


def test_an_action_that_was_stored_just_before_a_crash_is_taken_by_the_next_engine(bench):
    bench.arm(HOT).set({TEMP: 90})
    with_drain = policy.parse_policy(HOT, [{"type": "program", "name": "drain"}], 5)
    bench.node = type(bench.node)(policy.set_policy(bench.node, 0, with_drain))
    calls = []
    bench.node.modules = [policy.Policies(bench.node, lambda call, _: calls.append(call), None)]
    bench.run(10)
    assert [call.actions for call in calls] == [with_drain.actions]
    assert bench.notices("policy_violation") == []


def test_a_restart_does_not_end_the_episode_of_a_gpu_that_is_in_its_group_by_a_mig_instance(bench):
    layout = Layout(7, (GpuSlice(5, "1g.10gb", (ComputeSlice(0, "1g.10gb", "MIG-1", 0),)),))
    bench.set({LAYOUT.id: layout})
    bench.arm(HOT, bench.group(next(iter(bench.node.instances)).label)).set({TEMP: 90})
    bench.node = type(bench.node)(bench.node.definitions)
    assert bench.start().run(20).story == [(1, "violation")]
    assert bench.set({LAYOUT.id: Layout()}).story[1:] == [(1, "removed")]
