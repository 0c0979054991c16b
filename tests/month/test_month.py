"""A few hours of the simulated month, and that it finds planted bugs."""

import subprocess
import sys
from collections import Counter
from random import Random

import pytest

from tests.harness import PROJECT
from tests.month import plan, sizes
from tests.month.faults import FAULTS
from tests.month.harmless import HARMLESS

FULL = sizes.Sizes(14, 1, 100, 50, 30, 35, sizes.EVENTS, sizes.JOBS, 20, 2, 1, 1)


def run(*words):
    command = [sys.executable, "-m", "tests.month", "--days", "0.05", "--nodes", "3", *words]
    return subprocess.run(command, capture_output=True, text=True, cwd=PROJECT)


def test_a_short_run_has_no_mistake():
    done = run("--stories", "application_xids", "uncorrectable_ecc", "engine_is_killed")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Healthy nodes drained: 0 " in done.stdout
    assert "Broken nodes left in service: 0 " in done.stdout


@pytest.mark.parametrize(
    ("bug", "story", "found"),
    [
        ("fatal_application_xids", "application_xids", "1 drained while healthy"),
        ("harmless_fatal_xids", "other_xid_that_needs_reset", "1 not drained within the bound"),
        ("resume_without_repair", "failed_remapping", "1 returned while broken"),
        ("leak_descriptors", "counters_are_reset", "NOT FLAT: descriptors"),
    ],
)
def test_a_planted_bug_is_found(bug, story, found):
    done = run("--bug", bug, "--stories", story)
    assert (done.returncode, found in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize("name", [name for name in sizes.Sizes._fields if name not in ("day", "starts")])
def test_each_size_that_grows_is_named(name):
    assert sizes.growth(FULL, FULL) == []
    grown = FULL._replace(**{name: getattr(FULL, name) + 101})
    assert [problem.split()[0] for problem in sizes.growth(FULL, grown)] == [name]


def test_a_month_has_every_story_more_than_once():
    counts = Counter(name for hand in plan.deal(Random(1), plan.ROLES, 30) for _, name in hand)
    assert all(counts[name] >= 2 for name in (*FAULTS, *HARMLESS))
