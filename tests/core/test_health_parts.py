"""A rule that raises an exception, and the health module itself doing so."""

import pytest

from hostengine.core.fields import find_field
from hostengine.core.parts import RECOVERY_S
from hostengine.modules import drills, health
from hostengine.modules.diagnostics import software
from hostengine.modules.diagnostics.plan import TESTS, DiagnosticRequest, Plan
from hostengine.rules import RULES
from hostengine.rules import gpu as rules
from tests.core.health_bench import HealthBench

FAILED_RULE = "node:part_failed:rule/double_bit_ecc"


class ContainingBench(HealthBench):
    """Its node contains exceptions, as a real one does."""

    def start(self, systems):
        self.node.parts.log_exception = lambda part, error: None
        super().start(systems)


@pytest.fixture
def bench():
    return ContainingBench().run(3)


@pytest.fixture
def break_rule(monkeypatch):
    def break_rule(name, when=lambda e: True):
        sound = RULES[name]
        is_broken = [True]

        def check(e):
            if is_broken and when(e):
                raise ZeroDivisionError
            return sound.check(e)

        monkeypatch.setitem(RULES, name, sound._replace(check=check))
        return is_broken.clear

    return break_rule


def run_anew(bench, seconds=2):
    """The rules are looked up when the watches are."""
    bench.node.refresh()
    return bench.run(seconds)


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.kind == "gpu"])
def test_each_rule_fails_alone(bench, break_rule, name):
    break_rule(name)
    other = "inforom_corrupt" if name == "sram_errors" else "sram_errors"
    run_anew(bench).set({rules.INFOROM: 0} if name == "sram_errors" else {rules.SRAM: 1})
    assert bench.found == {f"node:part_failed:rule/{name}": "warning", f"1:{other}": "warning"}
    assert list(bench.node.parts.failures) == [f"rule/{name}"]
    unchecked = [(each["gpu"], each["rule"], each["reason"]) for each in bench.report()["unchecked"]]
    assert unchecked == [(0, name, "failed"), (1, name, "failed")]
    assert RULES[name].system not in bench.health.results(bench.gpus[0].entity).checked


def test_it_clears_none_of_its_incidents_until_it_works_again(bench, break_rule):
    bench.set({rules.DOUBLE_BIT: 1})
    mend = break_rule("double_bit_ecc")
    run_anew(bench).set({rules.DOUBLE_BIT: 0})
    assert bench.found == bench.restart().found == {FAILED_RULE: "warning", "1:double_bit_ecc": "failure"}
    assert bench.objections() == {"double_bit_ecc", "part_failed:rule/double_bit_ecc"}
    mend()
    assert bench.run(RECOVERY_S + 2).report()["overall"] == "healthy"


def test_it_ends_no_acknowledgement(bench, break_rule):
    bench.set({rules.DOUBLE_BIT: 1}).acknowledge("1:double_bit_ecc")
    bench.change(health.set_watch, 0, [], 1)
    mend = break_rule("double_bit_ecc")
    bench.run(2).change(health.set_watch, 0, ["all"], 1)
    assert FAILED_RULE in bench.run(3).found
    mend()
    assert bench.run(RECOVERY_S + 2).found == {}


def test_one_gpu_that_trips_it_costs_no_other_gpu(bench, break_rule):
    break_rule("double_bit_ecc", when=lambda e: e.values[rules.DOUBLE_BIT] == 41)
    run_anew(bench).set({rules.DOUBLE_BIT: 41}, slot=0).set({rules.DOUBLE_BIT: 1})
    assert bench.run(3 * RECOVERY_S).found == {FAILED_RULE: "warning", "1:double_bit_ecc": "failure"}
    assert not bench.notices("health_cleared")


def test_a_drill_that_trips_it_hides_no_real_fault(bench, break_rule):
    break_rule("double_bit_ecc", when=lambda e: not e.is_watched)
    run_anew(bench).set({rules.DOUBLE_BIT: 1})
    drills.inject(bench.node, bench.gpus[1], find_field(rules.DOUBLE_BIT), 5, 60, bench.now)
    assert bench.run(2).found == {FAILED_RULE: "warning", "1:double_bit_ecc": "failure"}


def test_it_is_no_pass_in_a_diagnostic(break_rule):
    bench = ContainingBench(systems=()).run(3).set({rules.REMAP_FAILED: 1})
    break_rule("double_bit_ecc")
    gpu = bench.gpus[1]
    values = {field: bench.cards[1].read(field) for field in software.fields_for(bench.health.examiner)}
    values[software.PERSISTENCE] = 1
    settings = Plan(DiagnosticRequest(level=1)).settings(TESTS["software"], None)
    found, _ = software.check_gpu(bench.health.examiner.examine(gpu.entity, values, bench.now), gpu, values, settings)
    assert [(each["kind"], each["status"]) for each in found] == [
        ("row_remap_failed", "fail"),
        ("rule_failed", "not_run"),
    ]


@pytest.mark.parametrize("hook", ["evaluate", "required_watches"])
@pytest.mark.parametrize(("values", "overall"), [({}, "warning"), ({rules.DOUBLE_BIT: 1}, "failure")])
def test_the_verdict_shows_that_health_itself_has_failed(bench, monkeypatch, hook, values, overall):
    bench.set(values)
    with monkeypatch.context() as patch:
        patch.setattr(bench.health, hook, lambda *_: 1 / 0)
        run_anew(bench)
        for report in (bench.report(), health.node_report(bench.node, bench.health)):
            assert report["overall"] == overall
            assert "node:part_failed:module/health" in [incident["id"] for incident in report["incidents"]]
    assert "node:part_failed:module/health" not in bench.run(RECOVERY_S + 2).found


def test_any_failed_part_is_a_warning_that_can_be_acknowledged(bench):
    bench.node.parts.fail("collector/pci", "it is stuck")
    (incident,) = bench.run(1).report()["incidents"]
    assert (incident["entity"], incident["severity"], incident["remedy"]) == (None, "warning", "none")
    assert incident["evidence"] == {"part": "collector/pci"}
    bench.acknowledge("node:part_failed:collector/pci")
    assert bench.run(1).report()["overall"] == "healthy"
