"""What the node should have, the site's thresholds, and ignored rules."""

import pytest

from hostengine.core.entity import Entity, State
from hostengine.core.fields import FIELDS, Missing, named
from hostengine.core.registry import Found
from hostengine.core.site import Expected, Ignored
from hostengine.rules import AT_LEAST, expect_count, expect_field, gpu
from hostengine.rules.expectable import EXPECTABLE
from tests.core.bench import TEMP, bus
from tests.core.health_bench import HealthBench
from tests.stored.round_trip import as_next_engine_reads

VBIOS = named("VBIOS_VERSION")
UP = 99_001
RATE = 99_002


@pytest.fixture
def bench(monkeypatch):
    for number in (UP, RATE):
        monkeypatch.setitem(FIELDS, number, FIELDS[gpu.REPLAYS]._replace(id=number, kinds=("cable",)))
    monkeypatch.setitem(EXPECTABLE, "cable", None)
    expect_count("cable", "live cables", counts=lambda e: e[UP] == 1, reads=[UP])
    expect_field("rate", RATE, AT_LEAST)
    return HealthBench(values={VBIOS: "96.00.aa"}).run(3)


def expect(bench, kind="gpu", count=0, named=(), **values):
    bench.node.expected = {kind: Expected(count, values, dict(named))}
    bench.node.refresh()
    return bench.run(2)


def cables(bench, **values):
    """Each has whether it is up, and its rate."""
    read = {Entity("cable", key): {UP: up, RATE: rate} for key, (up, rate) in values.items()}
    bench.node.on_scan("cables", [Found(entity) for entity in read], bench.now, read)
    return bench.run(1)


def test_a_node_that_has_what_is_declared_or_more_is_healthy(bench):
    values = {"vbios_version": ("95", "96.00.AA"), "pcie_width": 8, "pcie_generation": 5}
    assert expect(bench, count=2, named={bus(1): {}}, **values).report()["overall"] == "healthy"


def test_too_few_gpus_is_a_warning_after_a_boot_then_a_failure_and_nothing_in_a_detach(bench):
    bench.node.booted_at = bench.now - 290
    assert expect(bench, count=3).found == {"node:too_few:gpu": "warning"}
    assert bench.run(10).found == {"node:too_few:gpu": "failure"}
    assert bench.latch().found == {}


def test_a_detach_hides_no_shortfall_that_needs_no_driver(bench):
    expect(bench, "cable", count=2, rate=400)
    short = {"node:too_few:cable": "failure", "cable:a:unexpected:rate": "failure"}
    assert cables(bench, a=(1, 200)).found == short
    assert cables(bench.latch(), a=(1, 200)).found == short


def test_the_flag_wins_over_the_count_and_a_card_in_a_virtual_machine_counts(bench):
    bench.unbind(1, to="vfio-pci")
    assert expect(bench, count=2).found == {}
    bench.node.expected_gpus = 2
    assert expect(bench, count=3).found == {}


def test_a_named_gpu_must_be_there(bench):
    assert expect(bench, named={bus(5): {}}).found == {f"node:expected_absent:gpu:{bus(5)}": "failure"}


def test_another_version_fails_at_once_and_counts_against_the_gpu(bench):
    bench.node.booted_at = bench.now
    expect(bench, vbios_version=("96.00.aa",), named={bus(1): {"vbios_version": ("97",)}})
    assert bench.found == {"1:unexpected:vbios_version": "failure"}
    assert (bench.objections(0), bench.objections(1)) == (set(), {"unexpected:vbios_version"})
    values = {field: bench.cards[1].read(field) for field in bench.health.examiner.fields}
    examination = bench.health.examiner.examine(bench.gpus[1].entity, values, bench.now)
    assert [incident.rule for incident in examination.incidents] == ["unexpected:vbios_version"]


def test_a_link_that_was_always_narrow_is_unchecked_while_idle_and_fails_under_load():
    bench = expect(HealthBench(gpus=1, values={gpu.WIDTH: 4}).run(3), pcie_width=16).run(10)
    assert bench.found == {}
    assert ("unexpected:pcie_width", "not_under_load") in [
        (u["rule"], u["reason"]) for u in bench.report()["unchecked"]
    ]
    assert bench.set({gpu.UTILISATION: 90}, slot=0).found == {}
    assert bench.run(7).found == {"0:unexpected:pcie_width": "failure"}
    assert bench.set({gpu.UTILISATION: 0}, slot=0).found == {"0:unexpected:pcie_width": "failure"}
    assert bench.set({gpu.WIDTH: 16}, slot=0).found == {}


def test_only_those_that_count_are_counted_and_held_to_the_values(bench):
    expect(bench, "cable", count=2, rate=400)
    assert cables(bench, a=(1, 400), b=(1, 400), spare=(0, 10)).found == {}
    assert cables(bench, a=(1, 200), b=(0, 10)).found == {
        "node:too_few:cable": "failure",
        "cable:a:unexpected:rate": "failure",
    }
    assert "1 of the 2 live cables" in bench.health.find("node:too_few:cable").message
    assert "cable:b" in bench.health.find("node:too_few:cable").message


def test_an_entitys_own_incident_decides_how_bad_its_loss_is(bench):
    expect(bench, "cable", count=1, named={"a": {}})
    bench.node.on_scan("cables", [Found(Entity("cable", "a"), State.HUNG)], bench.now, {})
    assert bench.run(1).found == {
        "cable:a:no_answer": "failure",
        "node:too_few:cable": "warning",
        "node:expected_absent:cable:a": "warning",
    }


def test_an_unreadable_value_is_no_pass_and_clears_nothing(bench):
    expect(bench, "cable", count=1, rate=400)
    assert cables(bench, a=(1, Missing.NOT_SUPPORTED)).found == {"cable:a:expected_unread:rate": "warning"}
    assert cables(bench, a=(Missing.FAILED, 400)).found["node:expected_unread:cable"] == "warning"
    cables(bench, a=(1, 200))
    assert cables(bench, a=(1, Missing.FAILED)).found == {"cable:a:unexpected:rate": "failure"}


def test_one_that_counts_by_having_a_value_is_not_left_out_before_its_first_sample(bench):
    expect_count("cable", "cables", counts=lambda e: e.get(RATE) is not None, reads=[RATE])
    expect(bench, "cable", count=1)
    assert cables(bench, a=(1, Missing.NO_SAMPLE)).found == {"node:expected_unread:cable": "warning"}
    assert cables(bench, a=(1, Missing.NOT_SUPPORTED)).found == {"node:too_few:cable": "failure"}


def test_a_kind_that_is_never_found_fails_once_its_collector_has_had_time(bench):
    expect(bench, "cable", count=1, named={"a": {}})
    assert set(bench.found.values()) == {"warning"}
    assert bench.run(10).found == {"node:too_few:cable": "failure", "node:expected_absent:cable:a": "failure"}


def test_a_collector_that_has_never_answered_has_not_shown_that_there_are_none(bench):
    bench.node.parts.fail("collector/cables", "it has stalled")
    assert set(expect(bench, "cable", count=1).run(20).found.values()) == {"warning"}
    assert cables(bench).found["node:too_few:cable"] == "failure"


def test_a_restart_does_not_end_a_failure(bench):
    expect(bench, "cable", count=2)
    found = cables(bench, a=(1, 400)).found
    bench.node = type(bench.node)(as_next_engine_reads(bench.node.definitions))
    bench.start(())
    assert expect(bench, "cable", count=2).found == found == {"node:too_few:cable": "failure"}


@pytest.mark.parametrize(
    ("rule", "limit", "field"),
    [
        ("retired_pages", "pages", gpu.RETIRED_SBE),
        ("retired_pages", "uncorrected_pages", gpu.RETIRED_DBE),
        ("remapped_rows", "rows", gpu.REMAPPED),
        ("corrected_ecc", "warning_total", gpu.SINGLE_BIT),
        ("corrected_ecc", "warning_per_minute", gpu.SINGLE_BIT),
        ("corrected_ecc", "failure_per_minute", gpu.SINGLE_BIT),
    ],
)
def test_a_threshold_moves_its_rule(bench, rule, limit, field):
    assert bench.set({field: 5}).found == {}
    bench.node.thresholds = {rule: {limit: 5}}
    assert list(bench.run(1).found) == [f"1:{rule}"]


def test_an_ignored_incident_is_shown_apart_and_counts_nowhere(bench):
    bench.node.ignored = (Ignored("double_bit_ecc", ("gpu:1",)),)
    report = bench.set({gpu.DOUBLE_BIT: 1}).report()
    assert (report["overall"], [each["id"] for each in report["ignored"]]) == ("healthy", ["1:double_bit_ecc"])
    assert (bench.objections(), bench.notices("health_incident"), bench.health.incidents) == (set(), [], {})
    values = {field: bench.cards[1].read(field) for field in bench.health.examiner.fields}
    assert bench.health.examiner.examine(bench.gpus[1].entity, values, bench.now).incidents == []

    assert bench.set({gpu.DOUBLE_BIT: 1}, slot=0).found == {"0:double_bit_ecc": "failure"}
    bench.node.ignored = ()
    assert len(bench.run(1).found) == 2


def test_ignoring_everywhere_takes_one_rule_or_one_xid_and_no_other(bench):
    bench.node.ignored = (Ignored("gpu_hot"), Ignored("xid_48"))
    bench.xid(0, 48)
    bench.xid(0, 95)
    assert set(bench.set_all({TEMP: 95}).found) == {"0:xid_95", "0:gpu_overheated", "1:gpu_overheated"}
