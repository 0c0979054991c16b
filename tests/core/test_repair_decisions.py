"""What calls for a repair, and what a repair does next."""

from dataclasses import replace

import pytest

from hostengine.core.entity import GPU, Entity
from hostengine.core.remedy import Remedy
from hostengine.modules.diagnostics.findings import finding
from hostengine.modules.repair import decisions, faults
from hostengine.modules.repair.decisions import DAY_S, Apply, Diagnose, Fail, Hold, Observation, Resume
from hostengine.modules.repair.returning import objection_to
from hostengine.modules.repair.settings import Level, RepairSettings
from hostengine.modules.repair.stored import WHOLE_NODE, Attempt, Cure, Fault, Hindrance, Repair
from hostengine.rules import FAILURE, WARNING, Extent, Incident
from hostengine.schedulers.scheduler import Cluster, DrainedBy, NodeState
from hostengine.workflows.stored import Workflow

SETTINGS = RepairSettings()
LONG = SETTINGS.recovery_timeout_s
A = Entity(GPU, "00000000:1A:00.0")
B = Entity(GPU, "00000000:2B:00.0")
C = Entity(GPU, "00000000:3C:00.0")


def incident(remedy, entity=A, name="rule", severity=FAILURE, system="driver", **more):
    texts = {"message": name, "action": "", "clears": ""}
    extent = Extent(severity, {})
    return Incident(
        entity=entity,
        name=name,
        system=system,
        severity=severity,
        remedy=remedy,
        evidence={},
        extent=extent,
        **texts,
        **more,
    )


def fault(remedy, entity=A, service=None, is_effect=False, **more):
    found = incident(remedy, entity, **more)
    return Fault(
        "id", entity, found.rule, faults.cure_of(found, service), found.message, faults.is_check(found), is_effect
    )


RESET = fault(Remedy.RESET)
REBOOT = fault(Remedy.REBOOT, B, name="off the bus")
MANAGER = fault(Remedy.RESTART_SERVICE, Entity("service", "fabric-manager"), "fabric-manager")
PORT = fault(Remedy.SERVICE, Entity("port", "mlx5_0/1"), name="port down")
CHECK = fault(Remedy.REBOOT, Entity("check", "disk"))


def tried(*treated, **more):
    cures = tuple(each.cure for each in treated)
    return Attempt(cures[0].remedy, (cures[0].target,), cures, "boot", **{"is_over": True} | more)


def decide(*standing, met=(RESET,), level=Level.REBOOT, steady_s=60, doubt=None, pause=None, **repair):
    seen = Observation(standing, doubt, pause, steady_s)
    return decisions.decide(Repair(False, met, **repair), seen, level, SETTINGS)


@pytest.mark.parametrize(
    ("given", "by_default", "with_warnings"),
    [
        (incident(Remedy.RESET), True, True),
        (incident(Remedy.SERVICE, None, "slot_empty"), True, True),
        (incident(Remedy.NONE, Entity("check", "disk")), True, True),
        (incident(Remedy.RESET, severity=WARNING), False, True),
        (incident(Remedy.SERVICE, severity=WARNING), False, False),
        (incident(Remedy.NONE, name="no_memory_data", severity=WARNING), False, False),
        (incident(Remedy.SERVICE, None, "host_unreadable"), False, False),
        (incident(Remedy.REBOOT, is_injected=True), False, False),
        (incident(Remedy.RESET, group=2), False, False),
    ],
)
def test_which_incidents_call_for_a_repair(given, by_default, with_warnings):
    assert faults.calls_for_repair(given, repair_warnings=False) == by_default
    assert faults.calls_for_repair(given, repair_warnings=True) == with_warnings


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        (RESET, Cure(Remedy.RESET, A.key)),
        (fault(Remedy.RESET, Entity("nvswitch", "0000:c1:00.0")), Cure(Remedy.RESET, WHOLE_NODE)),
        (fault(Remedy.REBOOT, Entity("memory", "mc0")), Cure(Remedy.REBOOT, WHOLE_NODE)),
        (MANAGER, Cure(Remedy.RESTART_SERVICE, "fabric-manager")),
        (fault(Remedy.RESTART_SERVICE, name="recovery_action"), Cure(Remedy.RESTART_SERVICE, "imex")),
        (fault(Remedy.RESTART_SERVICE, name="unlicensed"), Cure(Remedy.SERVICE, WHOLE_NODE)),
        (CHECK, Cure(Remedy.NONE, WHOLE_NODE)),
        (fault(Remedy.REBOOT, None, system="checks"), Cure(Remedy.NONE, WHOLE_NODE)),
    ],
)
def test_what_each_needs(given, cure):
    assert given.cure == cure


def test_only_another_device_or_a_greater_need_is_news():
    known = [RESET.signature, fault(Remedy.REBOOT, None).signature]
    assert faults.is_covered(fault(Remedy.RESET, name="its echo"), known)
    news = [fault(Remedy.REBOOT), fault(Remedy.RESET, B), fault(Remedy.REBOOT, None, name="another")]
    assert not any(faults.is_covered(each, known) for each in news)


def test_the_least_remedy_that_covers_all_is_chosen():
    assert decide(MANAGER).remedy is Remedy.RESTART_SERVICE
    assert decide(RESET, fault(Remedy.RESET, B), CHECK)[:2] == (Remedy.RESET, (A.key, B.key))
    assert decide(RESET, REBOOT)[:2] == (Remedy.REBOOT, (WHOLE_NODE,))
    assert decide(RESET, replace(REBOOT, is_effect=True), replace(PORT, is_effect=True)).remedy is Remedy.RESET


@pytest.mark.parametrize(
    ("level", "applied"),
    [(Level.DRAIN, []), (Level.RESET, [MANAGER, RESET]), (Level.REBOOT, [MANAGER, RESET, REBOOT])],
)
def test_no_remedy_goes_beyond_the_level(level, applied):
    for each in (MANAGER, RESET, REBOOT):
        found = decide(each, level=level)
        assert isinstance(found, Apply) if each in applied else found.hindrance is Hindrance.LEVEL


def test_nothing_is_applied_while_a_person_has_to_mend_something():
    assert decide(RESET, PORT, steady_s=LONG).hindrance is Hindrance.SERVICE


def test_a_remedy_is_not_repeated_nor_raised_but_a_worse_fault_gets_its_own():
    after = {"attempts": (tried(RESET),)}
    assert isinstance(decide(RESET, **after), Hold)
    assert decide(RESET, steady_s=LONG, **after) == Fail("a reset has not cured this: rule")
    assert decide(RESET, REBOOT, **after).remedy is Remedy.REBOOT
    assert isinstance(decide(RESET, REBOOT, steady_s=1, **after), Hold)
    assert decide(fault(Remedy.RESET, B), **after).targets == (B.key,)


def test_there_is_one_reboot_at_most():
    after = {"attempts": (tried(REBOOT, RESET),), "steady_s": LONG}
    assert isinstance(decide(fault(Remedy.REBOOT, None, name="another"), **after), Fail)
    assert isinstance(decide(RESET, **after), Fail)


def test_a_failed_remedy_fails_the_repair_even_if_the_incident_has_gone():
    failed = tried(RESET, error="it refused")
    assert decide(attempts=(failed,)) == Fail("a reset has failed: it refused")
    assert isinstance(decide(REBOOT, level=Level.RESET, attempts=(failed,)), Fail)
    assert isinstance(decide(attempts=(failed, tried(REBOOT))), Diagnose)


def test_a_reset_that_was_cut_short_is_repeated_but_not_for_ever():
    half = tried(RESET, is_over=False)
    assert decide(attempts=(half,)).remedy is Remedy.RESET
    assert isinstance(decide(attempts=(half, tried(RESET))), Diagnose)
    assert isinstance(decide(attempts=(half,) * decisions.MOST_ATTEMPTS), Fail)


def test_a_node_returns_only_when_it_is_known_to_be_well_and_tested():
    assert decide() == Diagnose(2)
    assert isinstance(decide(is_tested=True), Resume)
    for unproven in ({"doubt": "unread"}, {"pause": "detached"}, {"steady_s": 1}):
        assert isinstance(decide(is_tested=True, **unproven), Hold)
    assert isinstance(decide(doubt="unread", steady_s=LONG), Hold)
    assert isinstance(decide(doubt="unread", steady_s=LONG, attempts=(tried(RESET),)), Fail)
    assert isinstance(decide(RESET, pause="detached", steady_s=LONG, attempts=(tried(RESET),)), Hold)
    assert isinstance(decide(tests=decisions.MOST_TESTS), Fail)


def test_a_check_causes_a_drain_at_most_and_a_port_no_load():
    held = decide(CHECK, met=(CHECK,), steady_s=LONG)
    assert isinstance(held, Hold)
    assert not decisions.should_evict(Repair(False, (CHECK,), out_since=0), held, RepairSettings(evict_after_s=0), 9)
    assert isinstance(decide(met=(CHECK,)), Resume)
    assert decide(met=(PORT,)) == Diagnose(1)


def test_eviction_needs_the_sites_word_and_its_delay():
    repair = Repair(False, (RESET,), out_since=100)
    settings = RepairSettings(evict_after_s=50)
    assert not decisions.should_evict(repair, decide(RESET), SETTINGS, 1e9)
    assert not decisions.should_evict(repair, decide(RESET), settings, 149)
    assert decisions.should_evict(repair, decide(RESET), settings, 150)
    assert not decisions.should_evict(repair, decide(), settings, 150)
    assert not decisions.should_evict(repair, decide(RESET, is_over_limit=True), settings, 150)


def test_a_reboot_also_waits_for_work_without_gpus():
    state = NodeState(DrainedBy.ENGINE, "", ["gpu"], ["cpu"])
    assert decisions.work_in_the_way(decide(REBOOT), state) == ["gpu", "cpu"]
    assert decisions.work_in_the_way(decide(RESET), state) == decisions.work_in_the_way(Diagnose(2), state) == ["gpu"]
    assert not decisions.work_in_the_way(Diagnose(1), state)


def test_the_third_repair_in_a_week_goes_to_a_person():
    def is_over(*days, is_dry_run=False):
        since = [None if day is None else day * DAY_S for day in days]
        earlier = [Workflow(1, Repair(is_dry_run, (), out_since=time), 0, ()) for time in since]
        return decisions.is_over_limit(earlier, False, SETTINGS, now=10 * DAY_S)

    assert is_over(3.1, 9)
    assert not any([is_over(9), is_over(2.9, 9), is_over(None, 9), is_over(8, 9, is_dry_run=True)])
    assert decide(RESET, is_over_limit=True).hindrance is Hindrance.LIMIT
    assert decide(is_over_limit=True, is_tested=True).hindrance is Hindrance.LIMIT
    assert isinstance(decide(RESET, is_over_limit=True, approved=frozenset({Hindrance.LIMIT})), Apply)


@pytest.mark.parametrize(
    ("nodes", "percent", "allowed"), [(1, 25, 1), (3, 0, 1), (4, 25, 1), (8, 25, 2), (10, 25, 3), (4, 100, 4)]
)
def test_the_breaker_lets_the_same_nodes_go_before_and_after_their_drain(nodes, percent, allowed):
    settings = RepairSettings(breaker_percent=percent)
    names = [f"n{number}" for number in range(nodes)]
    in_turn = [decisions.breaker_objection(Cluster(nodes, names[:at]), name, settings) for at, name in enumerate(names)]
    at_once = [decisions.breaker_objection(Cluster(nodes, names), name, settings) for name in names]
    assert in_turn == at_once
    assert [objection is None for objection in at_once] == [at < allowed for at in range(nodes)]


def test_when_a_gpu_goes_out_alone():
    def can(*standing, slots=(), gpus=8, level=Level.REBOOT, is_on=True):
        return decisions.can_isolate(standing, slots, gpus, level, RepairSettings(isolate_gpus=is_on))

    assert all([can(RESET), can(RESET, slots=[B.key]), can(fault(Remedy.SERVICE)), can(REBOOT, level=Level.RESET)])
    assert not any([can(RESET, is_on=False), can(RESET, gpus=1), can(RESET, slots=[B.key, C.key])])
    assert not any([can(REBOOT), can(RESET, PORT), can(MANAGER)])


def test_a_diagnostic_that_could_not_run_is_no_pass():
    def objection(kind=None, status="pass", stopped_by=None, acknowledged=()):
        findings = [finding(kind, "why")] if kind else []
        result = {"gpu": 0, "test": "memory", "status": status, "findings": findings, "info": []}
        return objection_to({"stopped_by": stopped_by, "reason": "enough", "results": [result]}, acknowledged)

    assert objection() is None
    assert "diagnostic_level: 1" in objection("no_cuda", "not_run")
    assert "could not run" in objection(status="not_run")
    assert "stopped" in objection(stopped_by="request")
    assert "has failed" in objection("xid_54", "fail")
    assert objection("xid_54", "fail", acknowledged={"xid_54"}) is None
