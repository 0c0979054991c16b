"""What health tells other modules and the journal, and how it counts faults over time."""

from dataclasses import replace

import pytest

from hostengine.core.errors import Refusal
from hostengine.core.fields import Missing, find_field
from hostengine.core.records import LINKS, Link
from hostengine.modules import drills, health
from hostengine.modules.health import checks, faults
from hostengine.modules.health.documents import ACKNOWLEDGEMENTS, FAULTS
from hostengine.rules import gpu as rules
from tests.core.bench import TEMP, bus
from tests.core.health_bench import HealthBench
from tests.core.test_health_entities import ERRORS, DeviceBench

DAY_S = 86_400


@pytest.fixture
def bench():
    return HealthBench().run(3)


def only_incident(bench):
    (incident,) = bench.report()["incidents"]
    return incident


def ends(bench):
    return [(notice.data["incident"], notice.data["reason"]) for notice in bench.notices("health_cleared")]


def stop(bench, monkeypatch):
    monkeypatch.setattr(checks, "monotonic", lambda: bench.now)
    bench.health.on_stop()
    return bench


def test_the_range_of_a_watchs_interval(bench):
    for interval_s in (1, 3600):
        bench.change(health.set_watch, 0, ["all"], interval_s)
    for interval_s in (0.5, 3601):
        with pytest.raises(Refusal, match="from 1 to 3600"):
            bench.change(health.set_watch, 0, ["all"], interval_s)


def test_the_nodes_verdict_waits_only_for_what_is_watched_on_every_gpu():
    bench = HealthBench(systems=()).run(2)
    assert bench.health.node_watch().fields == ()
    bench.change(health.set_watch, 0, ["memory"], 1)
    assert {rules.DOUBLE_BIT, rules.INFOROM} & set(bench.health.node_watch().fields) == {rules.DOUBLE_BIT}
    bench.health.watch_all("a flag", True)
    assert rules.INFOROM in bench.health.node_watch().fields


def test_a_job_is_told_the_worst_real_incident_of_each_system(bench):
    gpu = bench.gpus[1]
    drills.inject(bench.node, gpu, find_field(TEMP), 99, 60, bench.now)
    bench.set({rules.DOUBLE_BIT: 1, rules.SRAM: 1, rules.INFOROM: 0})
    assert bench.health.worst_by_system(gpu.entity) == {"memory": "failure", "inforom": "warning"}
    assert bench.health.worst_by_system(bench.gpus[0].entity) == {}
    bench.change(health.set_watch, 0, [], 1)
    assert bench.health.worst_by_system(gpu.entity) is None


def test_the_journal_tells_an_incident_that_is_over_from_one_that_is_no_longer_watched(bench):
    bench.set({rules.INFOROM: 0, rules.RECOVERY: 2, rules.MEMORY_TEMP: 96})
    bench.change(health.set_watch, 0, ["thermal"], 1)
    bench.set({rules.RECOVERY: 0}).set({rules.MEMORY_TEMP: 50})
    assert ends(bench) == [
        ("1:inforom_corrupt", "unwatched"),
        ("1:recovery_action", "cleared"),
        ("1:memory_hot", "cleared"),
    ]


def test_with_the_last_watch_the_incidents_of_the_node_and_of_the_driver_are_unwatched():
    bench = HealthBench(expected=3).run(3).set({rules.RECOVERY: 2})
    bench.change(health.set_watch, 0, [], 1)
    assert sorted(ends(bench)) == [("1:recovery_action", "unwatched"), ("node:too_few_gpus", "unwatched")]


def test_a_problem_of_the_node_says_how_many_gpus_are_missing_and_clears_with_its_repair():
    bench = HealthBench(expected=3).run(3)
    assert only_incident(bench)["evidence"] == {"missing_gpus": 1}
    bench.plug(2, 2)
    assert ends(bench.run(5)) == [("node:too_few_gpus", "cleared")]


def test_a_lost_gpu_needs_a_reset(bench):
    bench.cards[1].fault = "lost"
    assert only_incident(bench.run(5))["remedy"] == "reset"


def test_a_system_has_a_verdict_if_it_was_judged_or_its_data_is_missing():
    bench = HealthBench(["inforom"]).run(3)
    for value, has_verdict in ((1, True), (Missing.FAILED, True), (Missing.NOT_SUPPORTED, False)):
        checked = bench.set({rules.INFOROM: value}).health.results(bench.gpus[1].entity).checked
        assert ("inforom" in checked) == has_verdict


def test_an_idle_gpu_with_a_narrow_link_is_chosen_unless_that_was_seen_under_load(bench):
    def examined():
        fresh = {field: bench.cards[1].read(field) for field in bench.health.examiner.fields}
        return [each.name for each in bench.health.examiner.examine(bench.gpus[1].entity, fresh, bench.now).incidents]

    bench.set({rules.WIDTH: 8})
    assert examined() == []
    bench.set({rules.UTILISATION: 50}).run(2).set({rules.UTILISATION: 0})
    assert examined() == ["pcie_narrowed"]


def test_repeats_of_an_xid_are_counted_and_keep_its_first_time(bench):
    bench.xid(1, 48)
    first = only_incident(bench.run(5))
    assert (first["evidence"]["count"], "times" in first["message"]) == (1, False)
    bench.xid(1, 48)
    second = only_incident(bench.run(5))
    assert (second["evidence"]["count"], second["since"]) == (2, first["since"])
    assert second["message"].endswith("2 times")


@pytest.mark.parametrize(("days", "remedy"), [(29.9, "service"), (30.1, "reset")])
def test_a_fault_has_returned_only_within_30_days(bench, days, remedy):
    for _ in range(2):
        bench.xid(1, 48)
        bench.run(2).rebind()
    bench.node.clock_offset += days * DAY_S
    bench.xid(1, 48)
    assert only_incident(bench.run(2))["remedy"] == remedy


@pytest.mark.parametrize(("stopped_s", "found"), [(590, {"1:nvlink_errors": "failure"}), (601, {})])
def test_errors_between_two_engines_count_if_the_stop_was_shorter_than_their_hold(bench, monkeypatch, stopped_s, found):
    stop(bench, monkeypatch).cards[1].values[429] = 1000
    bench.now += stopped_s
    assert bench.restart().found == found


def test_the_counters_of_a_stop_do_not_serve_a_new_binding(bench, monkeypatch):
    stop(bench, monkeypatch).cards[1].values[429] = 1000
    bench.bind(1)
    assert bench.restart().found == {}


def test_a_group_that_nothing_watches_may_lose_a_member(bench):
    bench.group(1)
    assert bench.rebind().health.incidents == {}


@pytest.mark.parametrize(("far_end", "found"), [(bus(0), {"1:nvlink_down": "failure"}), ("00000000:EE:00.0", {})])
def test_an_absent_gpu_excuses_a_link_only_if_that_may_lead_to_it(far_end, found):
    def pair(is_up):
        return {LINKS.id: (Link(0, is_up, far_end), Link(1, is_up, far_end))}

    bench = HealthBench(["nvlink"], gpus=3, values={LINKS.id: Missing.NOT_SUPPORTED}).set(pair(True))
    bench.unbind(2)
    assert bench.run(3).set(pair(False)).found == found


def test_a_narrow_watch_counts_from_other_systems_only_a_failure_that_stops_the_gpu(bench):
    group = bench.group(1)
    bench.change(health.set_watch, group, ["thermal"], 1)
    bench.set({rules.DOUBLE_BIT: 1}).xid(1, 63)
    bench.xid(1, 48)
    assert [incident["id"] for incident in bench.run(2).report(group)["incidents"]] == ["1:xid_48"]


def test_silent_firmware_and_its_xid_are_one_incident(bench):
    bench.log("NVRM: Rate limiting GSP RPC error prints for GPU at PCI:{1} (printing 1 of every 30).").xid(1, 119)
    assert bench.run(2).found == {"1:xid_119": "failure"}


def test_too_many_faults_cost_only_the_oldest_warning(bench, monkeypatch):
    monkeypatch.setattr(faults, "MAX_FAULTS", 3)
    for code in (48, 63, 92, 94):
        bench.run(1).xid(1, code)
    assert sorted(bench.run(2).found) == ["1:xid_48", "1:xid_92", "1:xid_94"]


def test_a_stored_warning_without_a_monotonic_time_ends_by_the_calendar(bench):
    bench.xid(1, 63)
    stored = bench.run(2).node.definitions
    rows = {number: replace(fault, heard_at=None) for number, fault in stored.rows(FAULTS).items()}
    bench.node.definitions = stored.with_rows(FAULTS, rows)
    bench.restart().node.clock_offset += 3590
    assert bench.run(2).found == {"1:xid_63": "warning"}
    assert bench.run(5).found == {}


def test_a_held_incident_of_the_only_gpu_returns_after_a_requested_detach():
    bench = HealthBench(gpus=1).run(3).set({429: 5}, slot=0)
    assert bench.latch().run(3).latch(None).run(3).found == {"0:nvlink_errors": "failure"}


def test_a_round_that_finds_nothing_new_does_not_make_a_scrape_stale(bench):
    revision = bench.set({rules.SRAM: 1}).node.revision
    bench.health.evaluate(bench.now)
    assert bench.node.revision == revision


def test_the_acknowledgement_of_another_entitys_incident_ends_with_that():
    bench = DeviceBench(systems=()).run(3)
    bench.with_errors(1).acknowledge(ERRORS)
    for _ in range(700):
        bench.tick(1)
    assert bench.node.definitions.rows(ACKNOWLEDGEMENTS) == {}


def test_an_incident_that_stands_through_a_reset_has_not_returned(bench):
    bench.set({rules.DOUBLE_BIT: 1}).node.is_in_reset = True
    assert only_incident(bench.set({rules.DOUBLE_BIT: 0}).run(10))["remedy"] == "reset"
    bench.node.is_in_reset = False
    assert bench.run(3).found == {}
    assert only_incident(bench.set({rules.DOUBLE_BIT: 1}))["remedy"] == "reset"
