"""What neither a restart nor a detach ends."""

import pytest

from hostengine.core.tenant import Tenant
from hostengine.modules.health.documents import AFFECTED, INCIDENTS
from hostengine.rules import gpu as rules
from hostengine.rules import nvlink
from tests.core.health_bench import HealthBench

INTERRUPTIONS = [HealthBench.restart, lambda bench: bench.latch().run(3).latch(None).run(3)]


@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ({rules.SINGLE_BIT: 100_000}, {"1:corrected_ecc": "failure"}),
        ({nvlink.LINK_ERRORS[0]: 5}, {"1:nvlink_errors": "failure"}),
        ({rules.REPLAYS: 500}, {"1:pcie_replays": "warning"}),
    ],
)
def test_a_held_incident_lasts_its_time(interrupt, values, wanted):
    bench = HealthBench().run(3).set(values)
    (before,) = bench.report()["incidents"]
    assert interrupt(bench).found == wanted
    assert bench.report()["incidents"][0]["since"] == before["since"]
    bench.now += 700
    assert (bench.run(10).found, bench.node.definitions.rows(INCIDENTS)) == ({}, {})


@pytest.mark.parametrize("interrupt", INTERRUPTIONS)
def test_a_narrowed_link_stays_a_failure_once_the_gpu_is_idle(interrupt):
    bench = HealthBench().run(3).set({rules.WIDTH: 8, rules.UTILISATION: 90}).run(3).set({rules.UTILISATION: 0})
    assert interrupt(bench).found == {"1:pcie_narrowed": "failure"}
    assert bench.set({rules.WIDTH: 16}).found == {}


@pytest.mark.parametrize("repair", [HealthBench.rebind, lambda bench: bench.restart(boot_id="next")])
def test_a_rebind_or_a_reboot_ends_it(repair):
    bench = HealthBench().run(3).set({nvlink.LINK_ERRORS[0]: 5})
    assert (repair(bench).found, bench.node.definitions.rows(INCIDENTS)) == ({}, {})


def test_a_fault_that_returns_does_not_name_the_tenants_of_one_that_ended_in_a_restart():
    bench = HealthBench().run(3)
    bench.health.affected._tenants_at = lambda *given: (Tenant(job="7"),)
    bench.set({rules.DOUBLE_BIT: 1})
    assert bench.node.definitions.rows(AFFECTED)
    bench.cards[1].values[rules.DOUBLE_BIT] = 0
    assert bench.restart().run(5).found == {}
    (incident,) = bench.set({rules.DOUBLE_BIT: 1}).health.incidents.values()
    assert bench.health.affected.of(incident) == ()
