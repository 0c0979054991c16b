"""Conditions on incidents, and on some XIDs."""

import pytest

from hostengine.collectors import pci
from hostengine.core.entity import Entity
from hostengine.core.errors import Refusal
from hostengine.core.fields import XID, Missing
from hostengine.core.records import LINKS, Link
from hostengine.core.registry import Found
from hostengine.modules import health, policy
from hostengine.rules import gpu as rules
from hostengine.services.policies import parse_policy
from tests.core.bench import TEMP, bus
from tests.core.health_bench import SOUND, SOUND_LINK, UP
from tests.core.policy_bench import DRAIN, HOOK, RESET, ActionBench

FAILURES = {"health": "failure"}
ADAPTER = Entity(pci.PCI, "0000:c1:00.0")


class HealthPolicyBench(ActionBench):
    """Nothing but the policy has health watched."""

    adapter = None  # Its values, while there is one.

    def start(self):
        self.health = health.Health(self.node, self.now)
        super().start().node.modules.insert(0, self.health)
        return self

    def plug(self, slot, number):
        super().plug(slot, number)
        self.cards[slot].values = dict(SOUND)

    def tick(self, *seconds):
        if self.adapter:
            self.node.on_scan(pci.PCI, [Found(ADAPTER)], self.now, {ADAPTER: self.adapter})
        super().tick(*seconds)

    def set(self, values):
        self.cards[1].values |= values
        return self.run(12)

    @property
    def fired(self):
        return [notice.data.get("incident", notice.data["xid"]) for notice in self.notices("policy_violation")]

    @property
    def ends(self):
        return [(notice.data["rule"], notice.data["reason"]) for notice in self.notices("policy_cleared")]


@pytest.fixture
def bench(monkeypatch):
    return HealthPolicyBench(monkeypatch).recover()


def fail_a_remap(bench):
    bench.set({rules.REMAP_FAILED: 1})


def lose_the_links(bench):
    bench.set({LINKS.id: tuple(Link(link.number, False, is_switched=True) for link in UP)})


def hang(bench):
    bench.cards[1].fault = "hang"


def empty_a_slot(bench):
    del bench.cards[1]


def break_an_adapter(bench):
    bench.adapter = dict(SOUND_LINK)
    bench.run(10).adapter = SOUND_LINK | {pci.FATAL: 1}


def raise_a_fatal_xid(bench):
    bench.xid(1, 79)


FAULTS = {
    fail_a_remap: "1",
    lose_the_links: "1",
    hang: "1",
    raise_a_fatal_xid: "1",
    empty_a_slot: "node",
    break_an_adapter: ADAPTER.path,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_drains_once_also_across_restarts(bench, fault):
    fault(bench.arm(FAILURES, DRAIN).run(10))
    (incident,) = bench.run(40).fired
    assert incident.startswith(f"{FAULTS[fault]}:")
    bench.init_s = 12  # Longer than an episode takes to clear.
    for seconds in (2, 70):
        bench.restart().run(seconds)
        assert (bench.fired, bench.ends) == ([], [])
    assert len(bench.tries) == 1


def test_an_applications_xid_a_warning_missing_data_and_a_requested_detach_drain_nothing(bench):
    bench.arm(FAILURES, DRAIN).xid(1, 13)
    bench.xid(1, 63)
    bench.set({rules.REMAP_FAILED: Missing.TIMED_OUT}).run(30)
    assert len(bench.health.incidents) == 2
    assert bench.latch().run(30).fired == []


def test_an_episode_ends_with_its_incident_and_not_for_lack_of_data(bench):
    fail_a_remap(bench.arm(FAILURES, HOOK))
    assert bench.set({rules.REMAP_FAILED: Missing.TIMED_OUT}).run(60).ends == []
    bench.set({rules.REMAP_FAILED: 0})
    assert bench.delivered == [("violation", 1), ("cleared", 1)]


def test_an_incident_of_the_node_that_was_mended_while_no_engine_ran_ends(bench):
    empty_a_slot(bench.arm(FAILURES))
    bench.run(5).restart().plug(1, 1)
    assert bench.run(70).ends == [(f"slot_empty:{bus(1)}", "cleared")]


def test_an_acknowledgement_ends_the_episode(bench):
    raise_a_fatal_xid(bench.arm(FAILURES))
    bench.change(lambda node: bench.health.acknowledge(bench.health.find("1:xid_79"), "known", bench.now))
    assert bench.run(10).ends == [("xid_79", "cleared")]


def test_a_warning_that_grows_into_a_failure_fires_again(bench):
    bench.arm({"health": "warning"}, HOOK).xid(1, 145)
    bench.run(2).xid(1, 145, "kernel_log", line="NVRM: Xid (PCI:0000:11:00): 145, RLW_REMAP Fatal XC0 i0 Link 00")
    bench.run(2).restart().run(30)
    assert [each.data["severity"] for each in bench.tries] == ["warning", "failure"]


@pytest.mark.parametrize(
    ("wanted", "fired"),
    [
        ({"system": "memory"}, ["1:xid_63", "1:xid_48"]),
        ({"system": "memory", "severity": "failure"}, ["1:xid_48"]),
        ({"rule": "xid_74"}, ["1:xid_74"]),
        ({"rule": "xid", "severity": "failure"}, ["1:xid_48", "1:xid_74"]),
        ({"rule": "gpu_hot"}, []),
    ],
)
def test_incidents_are_chosen_by_system_or_rule(bench, wanted, fired):
    bench.arm({"incidents": [wanted]})
    for code in (63, 48, 74, 13):
        bench.xid(1, code)
    assert bench.fired == fired


def test_a_group_hears_of_its_own_gpus_and_of_the_node(bench):
    raise_a_fatal_xid(bench.arm(FAILURES, group=bench.group(0)))
    bench.xid(0, 48)
    empty_a_slot(bench)
    assert bench.run(5).fired == ["0:xid_48", f"node:slot_empty:{bus(1)}"]


def test_a_drill_is_marked_runs_no_program_and_hides_nothing(bench):
    bench.arm(FAILURES, HOOK, DRAIN).node.injections[bench.gpus[1].entity] = {XID.id: (79, bench.now + 60)}
    (drill,) = bench.run(3).tries
    assert (drill.data["injected"], drill.message.count("(injected)")) == (True, 1)
    assert "skipped" in bench.outcomes
    raise_a_fatal_xid(bench)
    assert [each.data["injected"] for each in bench.run(3).tries] == [True, False, False]


def test_a_reset_is_only_for_an_incident_that_it_mends(bench):
    bench.arm({"health": "warning"}, RESET).set({TEMP: 88})
    assert (bench.outcomes, bench.tries) == (["skipped"], [])
    bench.xid(1, 48)
    assert bench.run(2).tries == [bus(1)]


def test_a_pending_drain_outlasts_a_restart(bench):
    bench.failure = policy.failure.ActionFailed("it is down")
    empty_a_slot(bench.arm(FAILURES, DRAIN))
    assert bench.run(5).restart().recover().run(20).delivered == [("violation", None)]


def test_health_is_watched_only_while_a_policy_needs_it(bench):
    gpu = bench.gpus[1].entity
    assert bench.arm(FAILURES).health.watched_systems(gpu)
    assert not bench.arm({"xid": True}).health.watched_systems(gpu)


@pytest.mark.parametrize(
    ("conditions", "fired"),
    [
        ({"xid": True}, [13, 63, 79, 14]),
        ({"xid": True, "xid_numbers": [63, 14]}, [63, 14]),
        ({"xid_classes": ["failure"]}, [79]),
        ({"xid_classes": ["application"], "xid_numbers": [79]}, [13, 79]),
    ],
)
def test_xids_are_chosen_by_number_or_class(bench, conditions, fired):
    bench.arm(conditions)
    for code in (13, 63, 79, 14):
        bench.xid(1, code)
    assert bench.fired == fired


def test_the_kernels_line_can_make_an_xid_a_failure(bench):
    bench.arm({"xid_classes": ["failure"]}).xid(1, 145)
    assert bench.fired == []
    bench.xid(1, 145, "kernel_log", line="NVRM: Xid (PCI:0000:11:00): 145, RLW_REMAP Fatal XC0 i0 Link 00")
    assert bench.run(2).fired == [145]


@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        ({"incidents": [{}]}, "either a system or a rule"),
        ({"incidents": [{"system": "memory", "rule": "gpu_hot"}]}, "either a system or a rule"),
        ({"incidents": [{"system": "ram"}]}, "not a system"),
        ({"incidents": [{"rule": "gpu_hott"}]}, "did you mean gpu_hot"),
        ({"incidents": [{"rule": "xid_13"}]}, "raises no incident"),
        ({"xid": True, "xid_numbers": []}, "name no XID"),
        ({"xid": False, "xid_numbers": [79]}, "do not go with"),
        ({"xid_numbers": [0]}, "an XID's number"),
    ],
)
def test_a_condition_that_could_never_fire_is_refused(conditions, words):
    with pytest.raises(Refusal, match=words):
        parse_policy(conditions, [], 5)
