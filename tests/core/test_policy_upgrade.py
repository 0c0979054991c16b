"""Policies as release 0.1.0 stored them, with the field ids of each condition."""

import json

import pytest

from hostengine.core.documents import Row
from hostengine.modules import policy
from hostengine.modules.policy.stored import Action
from hostengine.store.rows import OWN_TABLES, decode
from tests.core.bench import TEMP, Bench, uuid

LINK_ERRORS = {"name": "nvlink_errors", "fields": [409, 419], "above": None, "below": None}
TOO_COLD = {"name": "threshold", "fields": [TEMP], "above": None, "below": 10.0}
HOOK = {"type": "webhook", "target": "http://127.0.0.1/"}


def policy_row(*conditions):
    return Row("policy", '"0"', 1, json.dumps({"conditions": conditions, "actions": [HOOK], "clear_after_s": 5.0}))


def episode_row(condition):
    return Row("policy_episode", "0", 1, json.dumps({"group": 0, "uuid": uuid(1), "condition": condition, "xid": None}))


def load(*rows):
    return decode(rows, (), (*OWN_TABLES, *policy.TABLES)).contents.definitions


def start(*rows):
    bench = Bench(2, definitions=load(*rows))
    bench.requests = []
    bench.node.modules = [policy.Policies(bench.node, lambda request, _: bench.requests.append(request), None)]
    return bench.run(3)


@pytest.mark.parametrize(("field", "value"), [(1207, 2), (1208, 2), (1212, 2), (1220, 2), (TEMP, 9)])
def test_a_named_condition_gains_its_new_fields_and_a_threshold_keeps_its_own(field, value):
    bench = start(policy_row(LINK_ERRORS, TOO_COLD))
    assert bench.notices("policy_violation") == []
    bench.cards[1].values[field] = value
    assert len(bench.run(2).notices("policy_violation")) == 1


def test_an_open_episode_does_not_fire_again_and_its_webhook_is_given_the_end():
    bench = start(policy_row(LINK_ERRORS), episode_row(LINK_ERRORS))
    bench.cards[1].values[1207] = 2
    assert bench.run(50).requests == []
    assert [request.actions for request in bench.run(15).requests] == [(Action(**HOOK),)]
    assert (bench.notices("policy_violation"), len(bench.notices("policy_cleared"))) == ([], 1)


def test_the_rows_of_a_threshold_on_an_unknown_field_are_kept_until_the_policy_is_set_again():
    unknown = TOO_COLD | {"fields": [64_000]}
    bench = start(policy_row(unknown), episode_row(unknown))
    assert [each.row.kind for each in bench.node.definitions.unreadable] == ["policy", "policy_episode"]
    assert all("field 64000" in each.reason for each in bench.node.definitions.unreadable)
    assert "policy" not in [each.row.kind for each in bench.change(policy.set_policy, 0, None).unreadable]
