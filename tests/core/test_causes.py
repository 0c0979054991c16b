"""Incidents under their cause, and the entities that count against a GPU."""

from unittest.mock import Mock

import pytest

from hostengine.core import changes
from hostengine.core.entity import Entity, State
from hostengine.core.errors import Refusal
from hostengine.core.registry import Found
from hostengine.core.site import Expected
from hostengine.export.findings import findings
from hostengine.modules import health
from hostengine.modules.health import causes as health_causes
from hostengine.rules import causes, declare_cause, declare_needed_by_gpus, expect_count, gpu
from hostengine.rules.declaration import HOLD_S
from hostengine.rules.expectable import EXPECTABLE
from tests.core.bench import TEMP, bus
from tests.core.health_bench import HealthBench

HUB = Entity("hub", "a")
LEAF = Entity("leaf", "a/1", HUB)
OVERHEATED = {TEMP: 95}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(causes, "CAUSES", dict(causes.CAUSES))
    monkeypatch.setattr(causes, "NEEDED_BY_GPUS", {})
    return scan(HealthBench().run(3), HUB, LEAF)


def scan(bench, *entities, hung=()):
    found = [Found(each, State.HUNG if each in hung else State.OK, must_stay=True) for each in entities]
    bench.node.on_scan("hubs", found, bench.now, {})
    return bench.run(1)


def causes_of(bench):
    return {incident["id"]: incident["cause"] for incident in bench.report()["incidents"]}


def paged(bench):
    return {found.entity or found.bus_id for found in findings(bench.node, bench.health)}


def test_an_effect_stays_listed_and_only_the_root_of_a_chain_pages(bench):
    declare_cause("leaf", "missing", ["gpu_overheated", "gpu_hot"], where=lambda node, leaf, gpu: gpu.key == bus(1))
    scan(bench).set_all(OVERHEATED).run(3)
    assert causes_of(bench) == {
        "hub:a:missing": None,
        "leaf:a/1:missing": "hub:a:missing",
        "1:gpu_overheated": "hub:a:missing",
        "1:gpu_hot": "hub:a:missing",
        "0:gpu_overheated": None,
        "0:gpu_hot": None,
    }
    assert paged(bench) == {"hub:a", bus(0)}


def test_what_is_below_an_acknowledged_cause_counts_and_pages(bench):
    scan(bench).acknowledge("hub:a:missing")
    assert causes_of(bench) == {"leaf:a/1:missing": None}
    assert bench.report()["overall"] == "failure"
    assert paged(bench) == {"leaf:a/1"}


def test_a_warning_explains_no_failure(bench):
    declare_cause("gpu", "gpu_hot")
    scan(bench.set(OVERHEATED), HUB)
    assert bench.found["1:gpu_hot"] == "warning"
    assert causes_of(bench)["leaf:a/1:missing"] is None


def test_a_fault_from_long_before_is_not_explained(bench):
    declare_cause("hub", "missing")
    scan(bench.set(OVERHEATED).run(HOLD_S + 10))
    assert causes_of(bench)["1:gpu_overheated"] is None


def test_of_two_that_explain_each_other_the_older_pages(bench):
    declare_cause("hub", "no_answer")
    declare_cause("leaf", "no_answer")
    scan(scan(bench, HUB, LEAF, hung=[LEAF]), HUB, LEAF, hung=[HUB, LEAF])
    assert paged(bench) == {"leaf:a/1"}


@pytest.mark.parametrize("is_needed", [True, False])
def test_an_entity_counts_only_against_the_gpus_that_need_it(bench, is_needed):
    declare_needed_by_gpus("hub", lambda node, hub: [bus(1)])
    slot = 1 if is_needed else 0
    group = bench.group(slot)
    bench.change(health.set_watch, group, ["all"], 1)
    scan(bench, HUB, LEAF, hung=[HUB, LEAF]).run(2)
    assert [each["id"] for each in bench.report(group)["incidents"]] == (["hub:a:no_answer"] if is_needed else [])
    assert bench.objections(slot) == ({"no_answer"} if is_needed else set())
    assert list(bench.health.examiner.examine_others([bench.gpus[slot].entity], bench.now)) == (
        [HUB] if is_needed else []
    )


def test_the_acknowledgement_of_a_missing_entity_outlasts_a_reboot_but_not_its_return(bench):
    scan(bench, HUB).acknowledge("leaf:a/1:missing")
    assert scan(bench.restart("next boot").run(15), HUB).found == {}
    assert scan(scan(bench, HUB, LEAF), HUB).found == {"leaf:a/1:missing": "failure"}


def test_a_forgotten_entity_goes_at_once_and_for_good(bench):
    scan(bench, HUB).change(changes.forget_entity, LEAF.path)
    assert LEAF not in bench.node.present
    assert bench.run(1).found == {}
    assert bench.restart().found == {}


@pytest.mark.parametrize(("name", "cause"), [("0", "--forget-slot"), ("hub:b", "there is no"), ("", "does not name")])
def test_only_what_is_remembered_can_be_forgotten(bench, name, cause):
    with pytest.raises(Refusal, match=cause):
        bench.change(changes.forget_entity, name)


def test_an_empty_slot_explains_the_loss_of_its_pci_device(bench):
    device = Entity("pci", bus(1).lower()[4:])
    scan(bench, HUB, LEAF, device).unbind(1)
    del bench.cards[1]
    assert causes_of(scan(bench.run(3), HUB, LEAF))[f"{device.path}:missing"] == f"node:slot_empty:{bus(1)}"


def test_a_missing_entity_explains_that_the_node_has_too_few(bench, monkeypatch):
    monkeypatch.setitem(EXPECTABLE, "leaf", None)
    expect_count("leaf", "leaves")
    bench.node.expected = {"leaf": Expected(1, {}, {})}
    assert causes_of(scan(bench, HUB)) == {"leaf:a/1:missing": None, "node:too_few:leaf": "leaf:a/1:missing"}
    assert [each.rule for each in bench.health.examiner.examine_others(None, bench.now)[None].incidents] == [
        "too_few:leaf"
    ]


def test_a_gpu_off_the_bus_explains_its_request_for_a_reset_but_not_its_worn_memory(bench):
    bench.xid(1, 79)
    found = causes_of(bench.set({gpu.RECOVERY: 1, gpu.REMAP_FAILED: 1}).run(3))
    assert found == {"1:xid_79": None, "1:recovery_action": "1:xid_79", "1:row_remap_failed": None}


def test_many_incidents_of_one_kind_are_not_held_against_each_other(bench, monkeypatch):
    declare_cause("hub", "no_answer", ["no_answer"], where=causes.child)
    leaves = [Entity("leaf", f"a/{number}", HUB) for number in range(50)]
    incidents = list(scan(bench, HUB, *leaves, hung=[HUB, *leaves]).run(2).health.incidents.values())
    is_cause = Mock(wraps=health_causes._is_cause)
    monkeypatch.setattr(health_causes, "_is_cause", is_cause)
    found = health_causes.find_causes(bench.node, incidents, bench.now)
    assert len(found) >= len(leaves)
    assert is_cause.call_count <= 2 * len(incidents)

    monkeypatch.setattr(health_causes, "_may_be_cause", lambda cause, effect: True)
    assert health_causes.find_causes(bench.node, incidents, bench.now) == found
