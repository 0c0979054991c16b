"""What a client can set, and what it is shown."""

import pytest

from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing
from hostengine.modules import policy
from hostengine.modules.policy.conditions import Condition
from tests.core.bench import TEMP, Bench
from tests.core.policy_bench import DRAIN, HOOK, HOT, RESET, XID, PolicyBench


@pytest.mark.parametrize(
    ("name", "lowest", "highest"),
    [("max_temperature_c", 1, 150), ("max_power_w", 1, 10_000), ("max_retired_pages", 0, 10_000)],
)
def test_the_range_of_each_limit(name, lowest, highest):
    for value in (lowest, highest):
        assert policy.parse_policy({name: value}, [], 5).conditions == (Condition(name, above=value),)
    for value in (lowest - 1, highest + 1):
        with pytest.raises(Refusal, match=f"from {lowest} to {highest}"):
            policy.parse_policy({name: value}, [], 5)


def test_only_a_count_must_be_whole():
    assert policy.parse_policy({"max_temperature_c": 80.5, "max_power_w": 1.5, "max_retired_pages": 3.0}, [], 5)
    with pytest.raises(Refusal, match="whole number"):
        policy.parse_policy({"max_retired_pages": 2.5}, [], 5)


def test_the_range_of_the_time_to_clear():
    assert [policy.parse_policy(HOT, [], seconds).clear_after_s for seconds in (0, 3600)] == [0, 3600]
    for seconds in (-1, 3601):
        with pytest.raises(Refusal, match="from 0 to 3600"):
            policy.parse_policy(HOT, [], seconds)


@pytest.mark.parametrize(
    ("threshold", "words"),
    [
        ({"field": 230, "above": 1}, "use the condition xid"),
        ({"field": 203}, "either above or below"),
        ({"field": 203, "below": -1}, "from 0 to 100"),
    ],
)
def test_a_bad_threshold(threshold, words):
    with pytest.raises(Refusal, match=words):
        policy.parse_policy({"thresholds": [threshold]}, [], 5)


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ([RESET | {"name": "a"}], "takes nothing else"),
        ([HOOK | {"rehearse": True}], "only a program"),
        ([HOOK | {"name": "a"}], "takes a url"),
        ([DRAIN | {"name": ""}], "takes a name"),
        ([DRAIN] * 9, "from 0 to 8"),
    ],
)
def test_bad_actions(actions, words):
    with pytest.raises(Refusal, match=words):
        policy.parse_policy(HOT, actions, 5)


def test_a_policy_is_shown_as_it_was_set_and_its_url_only_with_the_token():
    bench = PolicyBench()
    conditions = HOT | XID | {"thresholds": [{"field": 203, "above": None, "below": 0}]}
    actions = [HOOK, DRAIN, RESET, {"type": "program", "name": "page", "rehearse": True}]
    bench.change(policy.set_policy, 0, policy.parse_policy(conditions, actions, 7))
    shown = policy.view(bench.run(2).node, 0, bench.now, with_secrets=True)
    expected = {"gpus": [0, 1], "conditions": conditions, "actions": actions, "clear_after_s": 7, "unarmed": []}
    assert shown == {"group": 0, **expected}
    assert policy.view(bench.node, 0, bench.now, with_secrets=False)["actions"][0] == HOOK | {"url": None}


def test_a_condition_is_unarmed_only_while_none_of_its_fields_has_a_value():
    def reasons():
        return [each["reason"] for each in policy.view(bench.node, 0, bench.now, False)["unarmed"]]

    bench = PolicyBench()
    bench.change(policy.set_policy, 0, policy.parse_policy({"max_retired_pages": 4}, [], 5))
    assert reasons() == ["no_sample"] * 2
    bench.set({390: Missing.FAILED})
    assert reasons() == []
    bench.set({391: Missing.NOT_SUPPORTED})
    assert reasons() == ["failed"]


def test_only_all_gpus_can_have_a_policy_before_there_is_a_driver():
    bench = Bench(gpus=0).run(1)
    hot = policy.parse_policy(HOT, [], 5)
    assert bench.change(policy.set_policy, 0, hot).rows(policy.POLICIES) == {0: hot}
    with pytest.raises(Refusal, match="no attached GPU"):
        bench.change(policy.set_policy, bench.group(), hot)
    with pytest.raises(Refusal, match="no attached GPU"):
        bench.latch().change(policy.set_policy, 0, hot)


def test_all_gpus_can_have_no_policy_once_they_have_all_gone():
    bench = Bench(gpus=1).run(1)
    bench.unbind(0)
    with pytest.raises(Refusal, match="no attached GPU"):
        bench.run(3).change(policy.set_policy, 0, policy.parse_policy(HOT, [], 5))


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        (Condition("threshold", above=1, field=64_000), "field 64000"),
        (Condition("threshold", above=1, field=50), "field 50"),
        (Condition("threshold", above=1), "field None"),
        (Condition("threshold", field=TEMP), "one limit"),
        (Condition("max_power_w"), "one limit"),
        (Condition("from_the_future"), "from_the_future"),
        (Condition("xid", field=TEMP), "lacks"),
    ],
)
def test_a_stored_condition_that_cannot_be_evaluated_is_refused(condition, words):
    with pytest.raises(ValueError, match=words):
        condition.check()


def test_each_condition_that_has_not_been_read_is_unarmed_but_for_xids():
    bench = PolicyBench().arm(HOT)
    unread = policy.parse_policy(HOT | XID | {"pcie_replays": True}, [], 5)
    bench.node.definitions = policy.set_policy(bench.node, 0, unread)
    unarmed = policy.view(bench.node, 0, bench.now, False)["unarmed"]
    assert unarmed == [{"gpu": gpu, "condition": "pcie_replays", "reason": "no_sample"} for gpu in (0, 1)]
