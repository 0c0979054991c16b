import inspect
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from hostengine.collectors.ports import tracking
from hostengine.core import scans
from hostengine.core.definitions import Definitions
from hostengine.core.inventory import Inventory
from hostengine.core.node import Node
from hostengine.core.reconciler import Reconciler
from hostengine.core.supervisor import Supervisor
from hostengine.dcgm.connection import DcgmConnection
from hostengine.modules.devices.holders import Holders
from hostengine.modules.repair import decisions, waiting
from hostengine.modules.repair.repairs import Repairs
from hostengine.modules.reservations import Reservations, queue
from hostengine.services import ownership
from hostengine.workflows.runner import Runner
from tests.model.runs import Run
from tests.model.stand_ins import scripted_host

SEEDS = range(60)

# Each has a function, some of its text, and what stands there instead.
BUGS = {
    "an id is used again": (Inventory._enrol, "bus_id, self._given)", "bus_id, len(self.attached))"),
    "a member outlasts a rebind": (Reconciler._gone_members, "{gpu.uuid for gpu in departed}", "set()"),
    "a rebind between two polls is missed": (
        Supervisor.step,
        "host != self._host",
        "host._replace(bound=()) != self._host._replace(bound=())",
    ),
    "a restart loses the latch": (Node.__init__, "= definitions", "= definitions.with_latch(None)"),
    "a stale value is served": (Node.latest, " and now < series.expires", ""),
    "a reboot forgets ports and switches": (Definitions.with_new_boot, "boot=Boot(", "remembered={}, boot=Boot("),
    "what has vanished is not missed": (scans.with_missing, "if row.must_stay", "if False"),
    "a port that never had a cable must stay": (tracking._found, "reading.values[STATE] == ACTIVE", "True"),
    "a GPU is reset under a job": (Holders._start, "minors))", "minors)._replace(processes=[]))"),
    "a remedy does not wait for running work": (waiting._let_work_end, "if work:", "if False:"),
    "a remedy is applied under another's drain": (waiting.clearance, "if is_anothers and", "if False and"),
    "a remedy is beyond the level": (decisions.decide, "level.includes(LEVELS[wanted.remedy])", "True"),
    "the budget is not kept": (decisions.is_over_limit, ">= settings.max_repairs", "< 0"),
    "a cancelled repair starts again": (Repairs._start_if_due, "if not is_new or", "if not faults or"),
    "a restart abandons a repair": (Runner.go_on, "self._spawn(workflow.id)", "pass"),
    "a GPU is given twice": (queue.claims_of, "each.is_shared and may_share", "each.is_shared or may_share"),
    "a waiter is overtaken": (Reservations._serve_waiters, "awaited |= delays[number].awaited", "pass"),
    "a hold does not end": (Reservations.drop_ended, "now >= each.deadline", "now >= each.deadline and not each.uuids"),
    "a group outlasts its connection": (DcgmConnection.drop, "self._caller.connection.close()", "pass"),
    "a connection's group is stored": (Definitions.persistent, "thing.connection is not None", "False"),
    "a user may change another's group": (ownership.is_own, "thing.owner == caller.owner", "True"),
}


@pytest.fixture
def host():
    with scripted_host() as host:
        yield host


def plant(monkeypatch, function, sound, broken):
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(sound) == 1, f"{function.__qualname__} has changed: plant this bug anew"
    exec(source.replace(sound, broken), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)


@pytest.mark.parametrize("seed", [int(os.environ["MODEL_SEED"])] if "MODEL_SEED" in os.environ else SEEDS)
def test_the_engine_does_what_the_model_does(host, seed):
    run = Run(host, seed)
    try:
        run.make()
    except Exception as failure:
        run.shrink(failure)
        try:
            run.repeat(run.steps)
        finally:
            print(run.tell())
        raise


def test_the_model_imports_nothing_of_the_engine():
    source = "".join(path.read_text() for path in Path(__file__).with_name("model").glob("*.py"))
    imported = re.findall(r"^ *(?:from (?=\S+ import)|import )(\S+)", source, re.MULTILINE)
    assert {name for name in imported if not name.startswith("tests.model.model.")} <= sys.stdlib_module_names


def test_a_run_that_fails_is_shrunk(host, monkeypatch):
    plant(monkeypatch, *BUGS["a restart loses the latch"])
    with pytest.raises(AssertionError) as failure:
        all((run := Run(host, seed)).make() for seed in SEEDS)
    run.shrink(failure.value)
    assert len(run.steps) <= 4
    with pytest.raises(AssertionError, match="the latch moves"):
        run.repeat(run.steps)
    assert "detach" in run.tell()


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(host, monkeypatch, bug):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises(AssertionError):
        all(Run(host, seed).make() for seed in SEEDS)
