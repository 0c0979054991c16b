from dataclasses import replace

import pytest

from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing, find_field
from hostengine.core.records import CC_READY, LICENSED, LINKS, REPAIRS_PENDING, THERMAL_LIMITS, Link, ThermalLimits
from hostengine.modules import drills, health
from hostengine.modules.health.documents import ACKNOWLEDGEMENTS
from hostengine.rules import RULES, nvlink
from hostengine.rules import gpu as rules
from tests.core.bench import TEMP, bus
from tests.core.health_bench import UP, HealthBench

MARGINS_ALONE = {
    rules.MAX_TEMP: Missing.NOT_SUPPORTED,
    rules.SLOWDOWN_TEMP: Missing.NOT_SUPPORTED,
    THERMAL_LIMITS.id: ThermalLimits(-8, -2, 0, 0),
}


@pytest.fixture
def bench():
    bench = HealthBench().run(3)
    assert (bench.report()["overall"], bench.report()["unchecked"]) == ("healthy", [])
    return bench


# The last values that pass, the first that do not, and what those raise.
CASES = [
    ({rules.REPLAYS: 31}, {rules.REPLAYS: 32}, "pcie_replays", "warning"),
    ({rules.WIDTH: 8}, {rules.UTILISATION: 1}, "pcie_narrowed", "failure"),
    ({rules.CURRENT_GENERATION: 4}, {rules.UTILISATION: 1}, "pcie_slowed", "warning"),
    ({rules.SINGLE_BIT: 999}, {rules.SINGLE_BIT: 1000}, "corrected_ecc", "warning"),
    ({}, {rules.SINGLE_BIT: 60_000}, "corrected_ecc", "failure"),
    ({310: 9}, {rules.DOUBLE_BIT: 1}, "double_bit_ecc", "failure"),
    ({rules.RETIRED_SBE: 60, rules.RETIRED_DBE: 2}, {rules.RETIRED_DBE: 3}, "retired_pages", "failure"),
    ({rules.RETIRED_DBE: 15}, {rules.RETIRED_DBE: 16}, "retired_pages", "failure"),
    ({}, {rules.RETIRING: 1}, "repair_pending", "warning"),
    ({rules.RETIRING: Missing.NOT_SUPPORTED}, {rules.REMAPPING: 1}, "repair_pending", "warning"),
    ({}, {REPAIRS_PENDING.id: (1, 0)}, "repair_pending", "warning"),
    ({}, {REPAIRS_PENDING.id: (0, 1)}, "repair_pending", "warning"),
    ({}, {rules.REMAP_FAILED: 1}, "row_remap_failed", "failure"),
    ({rules.REMAPPED: 511}, {rules.REMAPPED: 512}, "remapped_rows", "warning"),
    ({}, {rules.UNREPAIRABLE: 1}, "unrepairable_memory", "failure"),
    ({}, {rules.SRAM: 1}, "sram_errors", "warning"),
    ({}, {rules.INFOROM: 0}, "inforom_corrupt", "warning"),
    ({TEMP: 87}, {TEMP: 88}, "gpu_hot", "warning"),
    (MARGINS_ALONE | {rules.MARGIN: 0}, {rules.MARGIN: -1}, "gpu_hot", "warning"),
    ({rules.MAX_TEMP: Missing.NOT_SUPPORTED, rules.MARGIN: 0}, {rules.MARGIN: -1}, "gpu_hot", "warning"),
    ({TEMP: 88, rules.MAX_TEMP: 99}, {TEMP: 89}, "gpu_overheated", "failure"),
    ({rules.MEMORY_TEMP: 95}, {rules.MEMORY_TEMP: 96}, "memory_hot", "warning"),
    (
        {240: 10**10, rules.THROTTLED_NS: 29 * 10**8},
        {rules.THROTTLED_NS: 4 * 10**9},
        "thermal_throttling",
        "warning",
    ),
    ({rules.CLOCK_EVENTS: 0x4}, {rules.CLOCK_EVENTS: 0x48}, "thermal_slowdown", "warning"),
    ({rules.CLOCK_EVENTS: 0x4}, {rules.CLOCK_EVENTS: 0x88}, "power_brake", "warning"),
    ({}, {rules.RECOVERY: 2}, "recovery_action", "failure"),
    ({}, {rules.RECOVERY: 3}, "recovery_action", "warning"),
    ({}, {rules.RECOVERY: 99}, "recovery_action", "failure"),
    ({}, {CC_READY.id: False}, "not_ready", "failure"),
    ({}, {LICENSED.id: False}, "unlicensed", "failure"),
    ({}, {rules.UTILISATION: Missing.FAILED, rules.SM_CLOCK: Missing.FAILED}, "unreadable", "failure"),
    ({}, {409: 5999}, "nvlink_crc", "warning"),
    ({}, {419: 6000}, "nvlink_crc", "failure"),
    ({}, {1206: 1}, "nvlink_errors", "failure"),
    ({}, {1211: 1}, "nvlink_recoveries", "warning"),
    (
        {nvlink.EFFECTIVE_BER: 1e-12, nvlink.SYMBOL_BER: Missing.NOT_SUPPORTED},
        {nvlink.EFFECTIVE_BER: 2e-12},
        "nvlink_error_ratio",
        "failure",
    ),
    ({}, {LINKS.id: (*UP[:3], Link(3, False))}, "nvlink_down", "failure"),
    ({nvlink.FABRIC_STATE: 0}, {nvlink.FABRIC_STATE: 2}, "nvlink_fabric", "warning"),
    ({nvlink.FABRIC_HEALTH: 0x1AA}, {nvlink.FABRIC_HEALTH: 0x19A}, "nvlink_fabric", "failure"),
    ({nvlink.FABRIC_HEALTH: 0x1000}, {nvlink.FABRIC_HEALTH: 0x2000}, "nvlink_fabric", "failure"),
    ({nvlink.FABRIC_HEALTH: 0x4000}, {nvlink.FABRIC_HEALTH: 0x8000}, "nvlink_fabric", "warning"),
    ({nvlink.FABRIC_SUMMARY: 1}, {nvlink.FABRIC_SUMMARY: 2}, "nvlink_fabric", "failure"),
    ({nvlink.FABRIC_SUMMARY: 1}, {nvlink.FABRIC_SUMMARY: 3}, "nvlink_fabric", "warning"),
]


@pytest.mark.parametrize(("passing", "failing", "rule", "severity"), CASES)
def test_each_rule_at_its_limit(bench, passing, failing, rule, severity):
    assert bench.set(passing).run(2).found == {}
    assert bench.set(failing).run(2).found == {f"1:{rule}": severity}
    (incident,) = bench.report()["incidents"]
    assert all(incident[key] for key in ("evidence", "action", "clears"))
    assert bench.now - 4 <= incident["since"] <= bench.now


def test_every_rule_has_a_case():
    assert {rule.name for rule in RULES.values() if rule.kind == "gpu"} == {rule for _, _, rule, _ in CASES}


def test_a_fault_older_than_the_watch_counts_and_an_old_link_error_does_not():
    bench = HealthBench(systems=()).set({rules.DOUBLE_BIT: 1, 429: 7}).run(2)
    bench.xid(0, 79)
    bench.change(health.set_watch, 0, ["memory", "nvlink"], 1)
    assert bench.run(2).found == {"0:xid_79": "failure", "1:double_bit_ecc": "failure"}


def test_a_burst_of_link_errors_is_held_and_then_clears_by_itself(bench):
    assert bench.set({409: 6000}).run(61).set({409: 6001}).found == {"1:nvlink_crc": "failure"}
    assert 600 < bench.time_until(lambda: not bench.found, 1000) < 665
    assert [notice.data["reason"] for notice in bench.notices("health_cleared")] == ["cleared"]


def test_a_counter_that_is_reset_is_no_error():
    bench = HealthBench().set({429: 50}).run(2)
    assert bench.set({429: 0}).found == {}


@pytest.mark.parametrize("reason", [Missing.FAILED, Missing.OUT_OF_RANGE])
def test_missing_data_is_not_healthy_and_clears_nothing(bench, reason):
    assert bench.set({rules.POWER: reason}).found == {"1:no_power_data": "warning"}
    bench.set({rules.POWER: 1.0, rules.DOUBLE_BIT: 1}).set({rules.DOUBLE_BIT: reason})
    assert bench.found == {"1:double_bit_ecc": "failure", "1:no_memory_data": "warning"}


def test_a_rule_that_cannot_apply_is_listed_and_is_not_missing_data():
    report = HealthBench(["inforom"]).set({rules.INFOROM: Missing.NOT_SUPPORTED}).run(2).report()
    assert (report["overall"], [each["reason"] for each in report["unchecked"]]) == ("healthy", ["not_supported"])


def test_a_check_that_needs_root_is_listed_and_clears_nothing(bench):
    report = bench.set({rules.INFOROM: Missing.NO_PERMISSION}).report()
    assert report["overall"] == "healthy"
    assert report["unchecked"] == [
        {"gpu": 1, "system": "inforom", "rule": "inforom_corrupt", "reason": "no_permission"}
    ]
    bench.set({rules.DOUBLE_BIT: 1}).set({rules.DOUBLE_BIT: Missing.NO_PERMISSION})
    assert bench.found == {"1:double_bit_ecc": "failure"}


def test_a_margin_is_judged_against_the_slowdown_and_a_drill_still_works(bench):
    assert bench.set(MARGINS_ALONE | {rules.MARGIN: -2}).found["1:gpu_overheated"] == "failure"
    bench.set({rules.MARGIN: 47})
    drills.inject(bench.node, bench.gpus[1], find_field(TEMP), 88, 10, bench.now)
    assert bench.run(1).found == {"1:gpu_hot:injected": "warning"}


def test_one_sample_of_software_slowdown_or_of_errors_is_no_incident(bench):
    failing = dict.fromkeys((rules.UTILISATION, rules.SM_CLOCK), Missing.FAILED)
    bench.cards[1].values |= {rules.CLOCK_EVENTS: 0x20} | failing
    bench.run(1).set({rules.CLOCK_EVENTS: 0} | dict.fromkeys(failing, 0))
    assert bench.notices("health_incident") == []
    assert bench.set({rules.CLOCK_EVENTS: 0x20}).run(60).found == {"1:thermal_slowdown": "warning"}


@pytest.mark.parametrize(("events", "rule"), [(0x80, "power_brake"), (0x8, "power_brake"), (0x48, "thermal_slowdown")])
def test_a_slowdown_by_the_hardware_fails_once_it_has_lasted(bench, events, rule):
    for _ in range(3):
        bench.set({rules.CLOCK_EVENTS: events}).run(20).set({rules.CLOCK_EVENTS: 0})
    assert bench.found == {f"1:{rule}": "warning"}
    assert bench.set({rules.CLOCK_EVENTS: events}).run(31).found == {f"1:{rule}": "failure"}
    assert bench.set({rules.CLOCK_EVENTS: 0}).run(61).found == {}


@pytest.mark.parametrize(
    "values",
    [
        {rules.CLOCK_EVENTS: 0x80},
        dict.fromkeys(rules.VITALS, Missing.FAILED),
        {CC_READY.id: False},
        {LICENSED.id: False},
    ],
)
def test_a_gpu_that_cannot_work_is_not_chosen_also_with_no_watch(values):
    bench = HealthBench(systems=()).run(2)
    assert bench.objections() == set()
    assert len(bench.set(values).objections()) == 1


@pytest.mark.parametrize(
    ("values", "rule", "still_counts"),
    [
        ({CC_READY.id: False}, "not_ready", True),
        ({nvlink.FABRIC_STATE: 1}, "nvlink_fabric", True),
        ({nvlink.FABRIC_STATE: 2}, "nvlink_fabric", True),
        ({nvlink.FABRIC_STATE: 4}, "nvlink_fabric", True),
        ({nvlink.FABRIC_SUMMARY: 2}, "nvlink_fabric", False),
        ({rules.DOUBLE_BIT: 1}, "double_bit_ecc", False),
    ],
)
def test_an_acknowledged_gpu_is_chosen_unless_no_program_can_start_on_it(bench, values, rule, still_counts):
    assert bench.set(values).objections() == {rule}
    bench.acknowledge(f"1:{rule}")
    assert bench.objections() == ({rule} if still_counts else set())


def test_the_total_of_an_earlier_ecc_storm_shows_on_an_idle_gpu():
    assert HealthBench(gpus=1, values={rules.SINGLE_BIT: 999_999}).run(3).found == {}
    assert HealthBench(gpus=1, values={rules.SINGLE_BIT: 10**6}).run(3).found == {"0:corrected_ecc": "warning"}


def test_a_slot_that_has_always_been_narrow_is_sound():
    assert HealthBench(values={rules.WIDTH: 8, rules.UTILISATION: 100}).run(9).restart().found == {}


def test_a_narrowed_link_is_remembered_and_stays_a_failure_when_the_job_ends(bench):
    bench.latch().set({rules.WIDTH: 4, rules.UTILISATION: 100}).restart().latch(None)
    assert bench.run(4).set({rules.UTILISATION: 0}).found == {"1:pcie_narrowed": "failure"}
    assert bench.health.forget_baseline(bus(0)) is None
    bench.change(lambda node: bench.health.forget_baseline(bus(1)))
    assert bench.set({rules.UTILISATION: 100}).run(3).found == {}


def test_a_pause_of_the_engine_is_one_event_and_no_incident(bench):
    bench.xid(0, 13, "kernel_log")
    bench.now += 15
    bench.step()
    assert bench.report()["overall"] == "healthy"
    assert not bench.node.has_read(bench.node.present, [TEMP], bench.now)
    bench.xid(0, 13, "nvml")
    assert [notice.kind for notice in bench.run(10).node.notices[-2:]] == ["xid", "engine_paused"]
    assert bench.node.xids.counts == {(bench.gpus[0], 13): 1}


def test_values_that_stay_away_after_a_pause_are_still_missed(bench):
    bench.now += 15
    bench.silent.add(bench.supervisor.main)
    assert "1:no_thermal_data" in bench.run(6).found


def test_a_slow_watch_does_not_blunt_a_fast_one(bench):
    bench.change(health.set_watch, bench.group(1), ["all"], 3600)
    assert bench.set({409: 6000}).found == {"1:nvlink_crc": "failure"}


def test_a_fault_that_returns_after_two_resets_escalates(bench):
    def advice():
        bench.xid(1, 119)
        bench.xid(1, 119)
        return bench.report()["incidents"][0]["action"]

    assert "inspect" not in advice()
    bench.rebind()
    assert "inspect" not in advice()
    bench.rebind().restart()
    assert "inspect the hardware" in advice()


def test_a_value_that_never_cleared_has_not_returned(bench):
    bench.set({rules.DOUBLE_BIT: 1})
    for _ in range(3):
        bench.latch().latch(None).run(3).rebind()
    assert "inspect" not in bench.report()["incidents"][0]["action"]
    for _ in range(2):
        bench.set({rules.DOUBLE_BIT: 0}).set({rules.DOUBLE_BIT: 1})
    assert "inspect the hardware" in bench.report()["incidents"][0]["action"]


def test_an_acknowledgement_lasts_through_a_restart_until_a_new_fault(bench):
    bench.set({rules.DOUBLE_BIT: 1}).acknowledge("1:double_bit_ecc")
    report = bench.restart().report()
    assert (report["overall"], report["acknowledged"][0]["acknowledged"]["note"]) == ("healthy", "known")
    announced = len(bench.notices("health_incident"))
    assert bench.set({rules.DOUBLE_BIT: 2}).found == {"1:double_bit_ecc": "failure"}
    assert (len(bench.notices("health_incident")), bench.node.definitions.rows(ACKNOWLEDGEMENTS)) == (announced + 1, {})


def test_an_acknowledgement_ends_with_its_incident(bench):
    bench.set({TEMP: 88}).acknowledge("1:gpu_hot")
    assert bench.found == {}
    assert bench.set({TEMP: 40}).set({TEMP: 88}).found == {"1:gpu_hot": "warning"}


def test_a_missing_gpu_fails_the_node_until_that_is_acknowledged_and_again_when_it_gets_worse():
    bench = HealthBench(expected=3).run(3)
    assert [(i["gpu"], i["id"]) for i in bench.report()["incidents"]] == [(None, "node:too_few_gpus")]
    bench.acknowledge("node:too_few_gpus")
    assert bench.latch().latch(None).run(3).restart().report()["overall"] == "healthy"
    del bench.cards[1]
    bench.node.supervisor.main.stop(bench.now)
    assert bench.run(3).found.keys() == {"node:too_few_gpus", f"node:slot_empty:{bus(1)}"}


@pytest.mark.parametrize("fault", ["lost", "hang"])
def test_a_sick_gpu_fails_under_any_watch_until_it_recovers(fault):
    bench = HealthBench(["pcie"]).run(3)
    bench.cards[1].fault = fault
    assert bench.run(6).found == {"1:no_answer": "failure"}
    bench.cards[1].fault = None
    assert bench.run(20).found == {}


def test_an_unbind_takes_the_incidents_and_a_bind_brings_the_all_gpus_watch(bench):
    group = bench.group(0, 1)
    bench.change(health.set_watch, group, ["memory"], 1)
    bench.set({rules.REMAP_FAILED: 1}).xid(1, 79)
    bench.acknowledge("1:row_remap_failed")
    bench.unbind(1)
    assert (bench.run(2).report()["overall"], bench.health.incidents) == ("healthy", {})
    assert {notice.data["reason"] for notice in bench.notices("health_cleared")} == {"detached"}
    bench.bind(1)
    assert bench.run(3).found == {"1:row_remap_failed": "failure"}
    assert [incident["id"] for incident in bench.report(group)["incidents"]] == [f"1:left_group:{group}"]


def test_a_driver_detach_hides_the_incidents_and_repairs_none():
    bench = HealthBench(systems=()).run(3)
    bench.change(health.set_watch, group := bench.group(1), ["memory"], 1)
    bench.set({rules.REMAP_FAILED: 1}).xid(1, 79)
    report = bench.latch().report(group)
    assert (report["overall"], report["incidents"]) == ("warning", [])
    assert report["unchecked"][0]["reason"] == "no_attached_gpu"
    found = {each["id"]: each["severity"] for each in bench.latch(None).run(3).report(group)["incidents"]}
    assert found == {"1:row_remap_failed": "failure", "1:xid_79": "failure"}


def test_clearing_the_watch_ends_its_sampling(bench):
    assert rules.DOUBLE_BIT in bench.node.orders(bench.supervisor.main)[bus(0)]
    bench.change(health.set_watch, 0, [], 1)
    assert rules.DOUBLE_BIT not in bench.node.orders(bench.supervisor.main)[bus(0)]
    with pytest.raises(Refusal, match="Health watches not enabled"):
        bench.report()


def test_a_drill_is_marked_expires_and_hides_no_real_fault(bench):
    bench.set({rules.DOUBLE_BIT: 1})
    stored = replace(bench.node.definitions)
    for gpu, field, value in ((1, rules.DOUBLE_BIT, 0), (0, 230, 79), (0, rules.REPLAYS, 500)):
        drills.inject(bench.node, bench.gpus[gpu], find_field(field), value, 10, bench.now)
    assert bench.run(1).found.keys() == {"1:double_bit_ecc", "0:xid_79:injected", "0:pcie_replays:injected"}
    assert (bench.node.definitions, bench.node.xids.counts) == (stored, {})
    assert bench.run(10).found.keys() == {"1:double_bit_ecc"}


def test_what_the_driver_asks_for_counts_under_any_watch():
    assert HealthBench(["pcie"]).set({rules.RECOVERY: 1}).run(1).found == {"1:recovery_action": "failure"}


def test_an_acknowledgement_outlasts_a_narrower_watch(bench):
    bench.set({rules.DOUBLE_BIT: 1}).acknowledge("1:double_bit_ecc")
    for systems in (["pcie"], [], ["all"]):
        bench.change(health.set_watch, 0, systems, 1)
        bench.run(2)
    assert (bench.found, len(bench.report()["acknowledged"])) == ({}, 1)


def test_an_xid_that_waits_for_an_attach_is_not_blamed_on_the_next_card_in_the_slot(bench):
    bench.init_error = "mismatch"
    bench.restart().xid(1, 79, "kernel_log")
    bench.plug(1, 50)
    bench.init_error = None
    assert bench.run(10).found == {}
    assert [gpu.reason for gpu, _ in bench.node.xids.counts] == ["replaced"]
    assert [notice.data["pci_bus_id"] for notice in bench.notices("xid")] == [bus(1)]


def test_an_attach_that_fails_half_way_does_not_clear_an_xid(bench):
    bench.set({rules.RECOVERY: Missing.NOT_SUPPORTED}).latch().xid(1, 119, "kernel_log")
    bench.cards[0].fault, bench.node.is_attaching = "hang", True
    assert bench.run(1).states == {0: "detached", 1: "ok"}
    bench.cards[0].fault, bench.node.is_attaching = None, False
    assert bench.run(1).latch(None).run(3).found == {"1:xid_119": "failure"}


def test_a_sound_gpu_is_judged_once_in_an_interval_and_a_fault_within_one(bench):
    bench.change(health.set_watch, 0, ["all"], 5)
    rounds = []
    look_at = bench.run(2).health._evaluator._look_at
    bench.health._evaluator._look_at = lambda *given: rounds.append(given[0]) or look_at(*given)
    assert bench.run(20).found == {}
    assert rounds.count(bench.gpus[1].entity) == 4
    bench.cards[1].values[rules.DOUBLE_BIT] = 1
    assert bench.time_until(lambda: bench.found) <= 5.25
