from dataclasses import replace

import pytest

from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing, find_field
from hostengine.core.records import LINKS, Link
from hostengine.modules import drills, health
from hostengine.modules.health import rules
from tests.core.bench import TEMP, Bench, bus

UP = tuple(Link(number, True, is_switched=True) for number in range(4))
SOUND = {
    "others": 0,
    TEMP: 40,
    rules.MAX_TEMP: 87,
    rules.SLOWDOWN_TEMP: 89,
    rules.MAX_MEMORY_TEMP: 95,
    rules.INFOROM: 1,
    rules.GENERATION: 5,
    rules.WIDTH: 16,
    rules.POWER: 300.0,
    rules.FABRIC_STATE: 3,
    LINKS.id: UP,
}


class HealthBench(Bench):
    def __init__(self, systems=("all",), **options):
        super().__init__(gpus=2, **options)
        self.start(systems)

    def start(self, systems):
        self.health = health.Health(self.node, self.now)
        self.node.modules = [self.health]
        if systems:
            self.change(health.set_watch, 0, systems, 1)

    def plug(self, slot, number):
        super().plug(slot, number)
        self.cards[slot].values = dict(SOUND)

    def restart(self):
        self.node = type(self.node)(self.node.definitions, self.node.expected_gpus)
        self.start(())
        return self.run(3)

    def set(self, values, slot=1):
        self.cards[slot].values |= values
        return self.run(2)

    def rebind(self, slot=1):
        self.unbind(slot)
        self.run(2).bind(slot)
        return self.run(3)

    def acknowledge(self, incident):
        self.change(lambda node: self.health.acknowledge(self.health.find(incident), "known", self.now))

    def report(self, group=0):
        return health.report(self.node, self.health, group)

    @property
    def found(self):
        return {incident["id"]: incident["severity"] for incident in self.report()["incidents"]}


@pytest.fixture
def bench():
    bench = HealthBench().run(3)
    assert (bench.report()["overall"], bench.report()["unchecked"]) == ("healthy", [])
    return bench


# The last values that pass, the first that do not, and what those raise.
CASES = [
    ({rules.REPLAYS: 31}, {rules.REPLAYS: 32}, "pcie_replays", "warning"),
    ({310: 9}, {rules.DOUBLE_BIT: 1}, "double_bit_ecc", "failure"),
    ({rules.RETIRED_SBE: 60, rules.RETIRED_DBE: 2}, {rules.RETIRED_DBE: 3}, "retired_pages", "failure"),
    ({rules.RETIRED_DBE: 15}, {rules.RETIRED_DBE: 16}, "retired_pages", "failure"),
    ({}, {rules.RETIRING: 1}, "repair_pending", "warning"),
    ({rules.RETIRING: Missing.NOT_SUPPORTED}, {rules.REMAPPING: 1}, "repair_pending", "warning"),
    ({}, {rules.REMAP_FAILED: 1}, "row_remap_failed", "failure"),
    ({rules.REMAPPED: 511}, {rules.REMAPPED: 512}, "remapped_rows", "warning"),
    ({}, {rules.UNREPAIRABLE: 1}, "unrepairable_memory", "failure"),
    ({}, {rules.SRAM: 1}, "sram_errors", "warning"),
    ({}, {rules.INFOROM: 0}, "inforom_corrupt", "warning"),
    ({TEMP: 87}, {TEMP: 88}, "gpu_hot", "warning"),
    ({rules.MAX_TEMP: Missing.NOT_SUPPORTED}, {rules.MARGIN: -1}, "gpu_hot", "warning"),
    ({TEMP: 88, rules.MAX_TEMP: 99}, {TEMP: 89}, "gpu_overheated", "failure"),
    ({rules.MEMORY_TEMP: 95}, {rules.MEMORY_TEMP: 96}, "memory_hot", "warning"),
    ({240: 10**9}, {rules.THROTTLED_NS: 1}, "thermal_throttling", "warning"),
    ({rules.CLOCK_EVENTS: 0x4}, {rules.CLOCK_EVENTS: 0x48}, "thermal_slowdown", "warning"),
    ({rules.CLOCK_EVENTS: 0x4}, {rules.CLOCK_EVENTS: 0x88}, "power_brake", "warning"),
    ({}, {rules.RECOVERY: 2}, "recovery_action", "failure"),
    ({}, {rules.RECOVERY: 3}, "recovery_action", "warning"),
    ({}, {rules.RECOVERY: 99}, "recovery_action", "failure"),
    ({}, {409: 5999}, "nvlink_crc", "warning"),
    ({}, {419: 6000}, "nvlink_crc", "failure"),
    ({}, {1206: 1}, "nvlink_errors", "failure"),
    ({}, {1211: 1}, "nvlink_recoveries", "warning"),
    (
        {rules.EFFECTIVE_BER: 1e-12, rules.SYMBOL_BER: Missing.NOT_SUPPORTED},
        {rules.EFFECTIVE_BER: 2e-12},
        "nvlink_error_ratio",
        "failure",
    ),
    ({}, {LINKS.id: (*UP[:3], Link(3, False))}, "nvlink_down", "failure"),
    ({rules.FABRIC_STATE: 0}, {rules.FABRIC_STATE: 2}, "nvlink_fabric", "warning"),
    ({rules.FABRIC_HEALTH: 0x1AA}, {rules.FABRIC_HEALTH: 0x19A}, "nvlink_fabric", "failure"),
]


@pytest.mark.parametrize(("passing", "failing", "rule", "severity"), CASES)
def test_each_rule_at_its_limit(bench, passing, failing, rule, severity):
    assert bench.set(passing).found == {}
    assert bench.set(failing).found == {f"1:{rule}": severity}
    (incident,) = bench.report()["incidents"]
    assert all(incident[key] for key in ("evidence", "action", "clears"))
    assert bench.now - 2 <= incident["since"] <= bench.now


def test_every_rule_has_a_case():
    assert {rule.name for rule in rules.RULES} == {rule for _, _, rule, _ in CASES}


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


def test_links_that_are_all_down_fail_only_where_they_should_be_up(bench):
    down = {LINKS.id: tuple(Link(number, False) for number in range(4))}
    assert bench.set(down).restart().found == {"1:nvlink_down": "failure"}
    assert bench.set({rules.MIG: 1}).found == {}
    report = bench.set({rules.MIG: 0}).set(down, slot=0).restart().report()
    assert (report["incidents"], [each["rule"] for each in report["unchecked"]]) == ([], ["nvlink_down"] * 2)


@pytest.mark.parametrize("reason", [Missing.FAILED, Missing.NO_PERMISSION, Missing.OUT_OF_RANGE])
def test_missing_data_is_not_healthy_and_clears_nothing(bench, reason):
    assert bench.set({rules.POWER: reason}).found == {"1:no_power_data": "warning"}
    bench.set({rules.POWER: 1.0, rules.DOUBLE_BIT: 1}).set({rules.DOUBLE_BIT: reason})
    assert bench.found == {"1:double_bit_ecc": "failure", "1:no_memory_data": "warning"}


def test_a_gpu_on_which_no_watched_rule_can_be_judged_is_not_healthy():
    report = HealthBench(["inforom"]).set({rules.INFOROM: Missing.NOT_SUPPORTED}).run(2).report()
    assert (report["overall"], report["incidents"], len(report["unchecked"])) == ("warning", [], 1)


def test_an_applications_xid_raises_nothing_and_a_warning_lasts_an_hour(bench):
    for code in (13, 31, 43, 45, 63, 9999):
        bench.xid(0, code)
    assert bench.found == {"0:xid_63": "warning", "0:xid_9999": "warning"}
    bench.now += 3590
    assert len(bench.run(5).found) == 2
    assert (bench.run(10).found, bench.node.definitions.faults) == ({}, ())


def test_an_nvlink_5_xid_is_as_bad_as_its_line_says(bench):
    bench.xid(0, 149, "kernel_log")
    bench.xid(1, 149, "kernel_log", is_fatal=True)
    assert bench.found == {"0:xid_149": "warning", "1:xid_149": "failure"}


def test_a_fatal_xid_outlasts_a_restart_until_the_driver_withdraws_its_call_for_a_recovery(bench):
    bench.xid(1, 95)
    assert bench.run(1).restart().found == {"1:xid_95": "failure"}
    assert bench.set({rules.RECOVERY: 1}).restart().set({rules.RECOVERY: 0}).found == {"1:xid_95": "warning"}
    bench.bind(1)  # Rebound while no engine ran.
    assert bench.restart().found == {}


def test_an_xid_during_a_requested_detach_shows_at_the_attach(bench):
    bench.set({rules.RECOVERY: Missing.NOT_SUPPORTED}).latch().restart().xid(1, 119, "kernel_log")
    assert bench.run(1).found == {}
    assert bench.latch(None).run(3).found == {"1:xid_119": "failure"}


def test_an_xid_and_its_acknowledgement_stay_with_a_gpu_that_has_no_uuid_for_a_while(bench):
    bench.cards[1].fault = "lost"
    bench.restart().xid(1, 119, "kernel_log")
    bench.acknowledge("1:xid_119")
    bench.cards[1].fault = None
    assert [incident["id"] for incident in bench.run(15).report()["acknowledged"]] == ["1:xid_119"]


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
    assert (len(bench.notices("health_incident")), bench.node.definitions.acknowledgements) == (announced + 1, {})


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
    assert bench.report(group)["overall"] == "healthy"


def test_a_driver_detach_takes_the_incidents_and_an_attach_restores_every_watch():
    bench = HealthBench(systems=()).run(3)
    bench.change(health.set_watch, group := bench.group(1), ["memory"], 1)
    bench.set({rules.REMAP_FAILED: 1}).xid(1, 79)
    report = bench.latch().report(group)
    assert (report["overall"], report["incidents"], report["unchecked"][0]["reason"]) == (
        "warning",
        [],
        "no_attached_gpu",
    )
    assert [each["id"] for each in bench.latch(None).run(3).report(group)["incidents"]] == ["1:row_remap_failed"]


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
    assert (bench.run(10).found, bench.node.xids.counts) == ({}, {})
    assert [notice.data["pci_bus_id"] for notice in bench.notices("xid")] == [bus(1)]


def test_an_attach_that_fails_half_way_does_not_clear_an_xid(bench):
    bench.set({rules.RECOVERY: Missing.NOT_SUPPORTED}).latch().xid(1, 119, "kernel_log")
    bench.cards[0].fault, bench.node.is_attaching = "hang", True
    assert bench.run(1).states == {0: "detached", 1: "ok"}
    bench.cards[0].fault, bench.node.is_attaching = None, False
    assert bench.run(1).latch(None).run(3).found == {"1:xid_119": "failure"}
