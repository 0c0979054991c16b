"""When rules are run, and that leaving some out changes no verdict."""

import random

import pytest

from hostengine.collectors import pci
from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, XID, Missing
from hostengine.core.messages import Readings
from hostengine.core.records import LINKS, Link
from hostengine.core.registry import Found
from hostengine.modules.health import evaluator, schedule, watches
from hostengine.rules import RULES, gpu
from tests.core.bench import bus
from tests.core.health_bench import SOUND, SOUND_LINK, UP, HealthBench

DEVICE = Entity(pci.PCI, "0000:f0:00.0")


def scan(bench):
    bench.node.on_scan(pci.PCI, [Found(DEVICE)], bench.now, {DEVICE: {pci.FATAL: 0}})
    return bench.run(1)


@pytest.fixture
def runs(monkeypatch):
    times = []
    counting = RULES["pcie_fatal_errors"]._replace(check=lambda e: times.append(e.now))
    monkeypatch.setitem(RULES, counting.name, counting)
    return times


def test_they_run_for_each_scan_and_seldom_without_one(runs):
    bench = scan(HealthBench().run(3))
    runs.clear()
    scan(bench).run(3)
    assert len(runs) == 1
    bench.run(4)
    assert len(runs) == 2


def test_a_drill_does_not_wait_for_a_scan():
    bench = scan(HealthBench().run(3))
    bench.node.injections[DEVICE] = {pci.FATAL: (1, bench.now + 1.5)}
    assert f"{DEVICE.path}:pcie_fatal_errors:injected" in bench.run(1).found
    assert f"{DEVICE.path}:pcie_fatal_errors:injected" not in bench.run(2).found


def test_a_scan_that_comes_after_a_stall_is_judged_though_it_brings_the_same_values():
    bench = HealthBench().run(3)
    for is_stalled in (False, True, False):
        bench.node.on_scan(pci.PCI, [Found(DEVICE)], bench.now, {DEVICE: SOUND_LINK})
        assert bool(bench.run(12 if is_stalled else 1.25).found) is is_stalled


@pytest.fixture
def names_run(monkeypatch):
    names = set()
    run_rule = evaluator.run_rule
    monkeypatch.setattr(evaluator, "run_rule", lambda rule, *given: names.add(rule.name) or run_rule(rule, *given))
    return names


def test_only_the_rules_whose_values_have_changed_run_even_beside_an_incident(names_run):
    bench = HealthBench().run(3).set({gpu.DOUBLE_BIT: 1}).run(2)
    names_run.clear()
    assert bench.run(30).found == {"1:double_bit_ecc": "failure"}
    assert not names_run
    bench.set({gpu.POWER: 310.0})
    assert names_run == {"power_brake"}


def test_a_new_threshold_applies_to_values_that_have_not_changed():
    bench = HealthBench(values={gpu.REMAPPED: 5}, gpus=1).run(3)
    bench.node.thresholds = {"remapped_rows": {"rows": 5}}
    assert bench.run(2).found == {"0:remapped_rows": "warning"}


def some_value(rng, field, sound):
    if rng.random() < 0.2:
        return rng.choice([Missing.FAILED, Missing.NOT_SUPPORTED, Missing.NO_PERMISSION])
    if field == LINKS.id:
        return rng.choice([(), UP[:2], (Link(0, False), *UP[1:])])
    return rng.choice([1, 2, 8, 0x20, 0x40, 0x80, 99, 10**10]) if FIELDS[field].is_numeric else sound


def verdicts(seed, is_thorough=False):
    """Of a GPU and a PCIe link, in each second, while some of their values go wrong and most come right again."""
    rng = random.Random(seed)
    bench = HealthBench().run(3)
    link = dict(SOUND_LINK)
    fields = sorted(watches.fields_of(rule for rule in RULES.values() if rule.kind == "gpu"))
    for second in range(400):
        values, sound = (link, SOUND_LINK) if rng.random() < 0.2 else (bench.cards[1].values, SOUND)
        if rng.random() < 0.3:
            field = rng.choice(list(link) if values is link else fields)
            values[field] = some_value(rng, field, sound.get(field, 0))
        elif rng.random() < 0.05:
            values |= {field: sound.get(field, 0) for field in values}
        if second % 2 == 0:
            bench.node.on_scan(pci.PCI, [Found(DEVICE)], bench.now, {DEVICE: dict(link)})
        bench.health._had_any |= is_thorough
        bench.tick(1)
        yield bench.report(), [notice.message for notice in bench.node.take_notices(bench.now)]


@pytest.mark.parametrize("seed", range(2))
def test_the_verdicts_are_those_of_running_every_rule_each_time(seed, monkeypatch):
    sparing = list(verdicts(seed))
    assert len({incident["id"] for report, _ in sparing for incident in report["incidents"]}) > 10
    monkeypatch.setattr(schedule.Schedule, "note", lambda *given: None)  # No rule is ever settled.
    for expected, found in zip(verdicts(seed, is_thorough=True), sparing, strict=True):
        assert found == expected


def test_the_short_ways_to_the_newest_values_give_what_the_long_one_does():
    bench = HealthBench(gpus=4).run(3)
    bench.watch(0, XID.id)
    bench.xid(0, 79)
    bench.cards[1].fault = "lost"
    bench.unbind(2)
    node = bench.run(3).node
    node.paused_fields = {gpu.POWER}
    for entity in (each.entity for each in node.known):
        for now in (bench.now, bench.now + 60):
            expected = {field: node._latest(entity, field, now) for field in FIELDS}
            assert {field: node.latest(entity, field, now) for field in FIELDS} == expected
            assert node.latest_of(entity, FIELDS, now) == expected


@pytest.mark.parametrize(("lag_s", "is_judged"), [(0.3, True), (0.01, False)], ids=["due before", "due after"])
def test_a_reading_that_was_due_before_the_last_round_is_judged_before_the_next(lag_s, is_judged):
    """On a slow driver, a GPU's turn can come after the heartbeat."""
    bench = HealthBench().run(3).set({gpu.DOUBLE_BIT: 1}).run(0.25)
    bench.now += 0.05
    bench.say(bench.supervisor.main, Readings(bus(1), bench.now, lag_s, {gpu.DOUBLE_BIT: 0}))
    bench.step()
    assert (bench.found == {}) is is_judged
