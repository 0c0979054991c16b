"""The groups, watches and policies of the configuration file."""

import pytest

from hostengine.collectors.checks.rules import STATUS
from hostengine.core import changes
from hostengine.core.entity import Entity
from hostengine.core.errors import Refusal
from hostengine.core.registry import Found
from hostengine.core.site import Ignored
from hostengine.modules import health, policy
from hostengine.modules.config_warnings import ConfigWarnings
from hostengine.modules.declared_groups import DeclaredGroups
from hostengine.modules.health.watches import DEFAULT_WATCH
from hostengine.services.declarations import Declarations, DeclaredWatch, redeclare, with_declarations
from tests.core.bench import TEMP, bus
from tests.core.health_bench import HealthBench

POLICY = policy.parse_policy({"xid": True}, [], 5)
TEAM = 2
FILE = Declarations(
    "/etc/node.yaml",
    groups={"team": ("0", bus(1), "gpu:7")},
    watches=[DeclaredWatch("team", (TEMP,), 1, 60)],
    health_watches={"team": DEFAULT_WATCH},
    policies={"team": POLICY, "all": POLICY},
)


class DeclaredBench(HealthBench):
    def start(self, systems):
        super().start(systems)
        self.node.modules = [DeclaredGroups(self.node), ConfigWarnings(self.node, self.now, list), self.health]

    def declare(self, wanted):
        self.change(lambda node: with_declarations(node.definitions, wanted))
        return self.run(1)


@pytest.fixture
def bench():
    return DeclaredBench(gpus=3).declare(FILE).run(3)


def test_a_group_takes_its_members_again_with_its_watch_and_no_warning(bench):
    assert bench.members(TEAM) == [0, 1]
    bench.unbind(1)
    assert bench.run(2).members(TEAM) == [0]
    bench.bind(1)
    assert bench.run(4).members(TEAM) == [0, 1]
    assert bench.samples(1, TEMP)
    assert bench.notices("health_incident") == []


def test_a_new_card_in_a_named_slot_joins(bench):
    bench.unbind(1)
    bench.run(2).plug(1, 50)
    assert [gpu.entity.key for gpu in bench.run(4).node.members(TEAM)] == [bus(0), bus(1)]
    assert bench.report(TEAM)["overall"] == "healthy"


def test_ids_outlast_a_reboot_and_a_change_of_the_file(bench):
    clients = bench.group(2)
    bench.restart("next boot").declare(FILE._replace(groups={"new": ("gpu:*",), "team": ("2",)}))
    groups = bench.node.definitions.groups
    assert {group.name: group.id for group in groups.values() if group.id != clients} == {"team": TEAM, "new": 4}
    assert (bench.members(TEAM), bench.members(4), list(bench.node.definitions.watches)) == ([2], [0, 1, 2], [1])


def test_what_leaves_the_file_goes_and_what_clients_made_stays(bench):
    group = bench.group(2)
    watch = bench.watch(group, TEMP)
    bench.change(policy.set_policy, group, POLICY)
    definitions = bench.declare(Declarations()).node.definitions
    assert (list(definitions.groups), list(definitions.watches)) == ([group], [watch])
    assert (list(definitions.rows(policy.POLICIES)), list(definitions.rows(health.WATCHES))) == ([group], [0])
    bench.change(policy.set_policy, 0, POLICY)


@pytest.mark.parametrize(
    "change",
    [
        (changes.delete_group, TEAM),
        (changes.add_members, TEAM, [2]),
        (changes.remove_members, TEAM, [0]),
        (changes.delete_watch, 1),
        (policy.set_policy, TEAM, None),
        (policy.set_policy, 0, POLICY),
    ],
)
def test_clients_cannot_change_it(bench, change):
    with pytest.raises(Refusal, match=r"declared in /etc/node\.yaml"):
        bench.change(*change)


def scan(bench, *entities):
    bench.node.on_scan("things", [Found(entity) for entity in entities], bench.now, {})
    return bench.run(1)


@pytest.mark.parametrize("group", ["all", "new"])
def test_history_over_the_budget_refuses_a_reload_and_is_a_warning_at_a_start(bench, caplog, group):
    costly = Declarations("/etc/node.yaml", {"new": ("gpu:*",)}, [DeclaredWatch(group, (TEMP,), 0.01, 86_400)])
    with pytest.raises(Refusal, match="over the budget"):
        bench.change(redeclare, costly)
    bench.change(redeclare, costly._replace(watches=[DeclaredWatch(group, (TEMP,), 1, 86_400)]))
    bench.run(12)
    assert "budget" not in caplog.text
    bench.restart().declare(costly).run(12)
    assert caplog.text.count("over the budget") == 1


def test_a_watch_on_all_reaches_a_check(bench):
    check = Entity("check", "a")
    scan(bench.declare(Declarations(watches=[DeclaredWatch("all", (STATUS,), 0.5, 60)])), check)
    assert bench.node.intervals(check)[STATUS] == 0.5


def test_names_are_taken_as_people_write_them(bench):
    entities = [Entity("check", "d%C3%ADsk"), Entity("check", "a%20b"), Entity("pci", "0000:1a:00.0")]
    scan(bench.declare(Declarations(groups={"team": ("check:dísk", "check:a%20b", "pci:1A:00.0")})), *entities)
    assert bench.node.entities(TEAM) == entities


def test_names_that_match_nothing_are_logged_once_the_collectors_have_had_their_time(bench, caplog):
    bench.node.ignored = (Ignored("check_failed", ("check:late", "check:absent")),)
    scan(bench.run(1), Entity("check", "late")).run(12)
    scan(bench, Entity("check", "late"), Entity("check", "other"))
    assert caplog.messages == [
        "/etc/node.yaml: these names in the group team match nothing now: gpu:7",
        "/etc/node.yaml: these names in the ignored rule check_failed match nothing now: check:absent",
    ]
