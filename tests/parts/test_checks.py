"""A site's checks: one run of each kind of program, and the schedule."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from hostengine.collectors.checks import CheckCollector, CheckSettings, collector, results
from hostengine.collectors.checks.rules import MESSAGE, STATUS
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing
from hostengine.core.plan import LiveWatch
from hostengine.engine import About, Engine
from hostengine.hotplug.sysfs import Sysfs
from hostengine.modules import TABLES
from hostengine.options import parse
from hostengine.programs.check_runner import Outcome, Request
from hostengine.store.database import Database

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")


@pytest.fixture
def folder():
    """One that another user can reach, which tmp_path is not."""
    with tempfile.TemporaryDirectory() as path:
        Path(path).chmod(0o755)
        yield Path(path)


def install(folder, body, name="one", mode=0o755):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(mode)


def run_once(folder, timeout_s=30, user=None, **options):
    request = Request(os.getpid(), str(folder), "one", timeout_s, user, None)
    line = subprocess.check_output([*collector.RUNNER, json.dumps(request)], **options)
    return results.of_outcome(Outcome(*json.loads(line)), 0)[:2]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("echo 'DISK OK | /=5MB;;'; echo more", 0, "DISK OK"),
        ("echo noise >&2; printf low; exit 1", 1, "low"),
        ("echo gone >&2; exit 2", 2, "gone"),
        ("exit 2", 2, "it exited with 2, and wrote nothing"),
        (r"printf 'a\033[2Jb\377\r\n'; exit 2", 2, "a [2Jb\ufffd"),
        ("head -c 9999999 /dev/zero | tr '\\0' x; exit 1", 1, "x" * 300),
        ("echo; echo usage; exit 3", Missing.FAILED, "it exited with 3: usage"),
        ("exit 127", Missing.FAILED, "it exited with 127"),
        ("kill -TERM $$", Missing.FAILED, "it died of signal 15"),
    ],
    ids=range(9),
)
def test_the_exit_code_decides_and_the_first_line_is_the_message(folder, body, status, message):
    install(folder, body)
    assert run_once(folder) == (status, message)


@pytest.mark.parametrize(("rest", "timeout_s", "status"), [("sleep 600", 2, Missing.TIMED_OUT), ("exit 0", 600, 0)])
def test_nothing_that_a_check_starts_outlives_it(folder, rest, timeout_s, status):
    install(folder, f"setsid sleep 600 &\necho $!\n{rest}")
    result, message = run_once(folder, timeout_s)
    assert result == status
    assert not Path("/proc", message.split()[-1]).exists()


@pytest.mark.parametrize(
    ("mode", "folder_mode", "words"),
    [(0o757, 0o755, "owner alone"), (0o755, 0o1777, "owner alone"), (0o644, 0o755, "not an executable")],
)
def test_one_that_is_unsafe_or_cannot_run_is_no_pass(folder, mode, folder_mode, words):
    install(folder, "exit 0", mode=mode)
    folder.chmod(folder_mode)
    status, message = run_once(folder)
    assert status is Missing.FAILED
    assert words in message


def test_it_inherits_no_variable_and_no_descriptor(folder):
    install(folder, 'echo "[$SECRET]" $(ls /proc/self/fd)')
    with open(os.devnull) as file:
        said = run_once(folder, env=os.environ | {"SECRET": "1"}, pass_fds=[file.fileno()])
    assert said == (0, "[] 0 1 2 3")  # The last is the folder that ls reads.


@as_root
@pytest.mark.parametrize(("user", "ids"), [(None, "65534 65534"), ("1234:99", "1234 99"), ("root", "0 0 4")])
def test_it_has_none_of_roots_rights_unless_the_site_says_so(folder, user, ids):
    install(folder, "echo $(id -u) $(id -G)")
    assert run_once(folder, user=user, extra_groups=[0, 4]) == (0, ids)


@as_root
def test_a_script_that_its_user_cannot_read_is_no_failure_and_a_binary_need_not_be_read(folder):
    install(folder, "exit 0", mode=0o711)
    status, message = run_once(folder)
    assert (status, "must be readable" in message) == (Missing.FAILED, True)
    (folder / "one").write_bytes(Path("/bin/true").read_bytes())
    assert run_once(folder)[0] == 0


@as_root
def test_a_user_that_does_not_exist_or_may_not_run_it_is_named(folder):
    install(folder, "exit 0", mode=0o700)
    assert "user 65534 cannot run it: Permission denied" in run_once(folder)[1]
    assert "there is no user no-such-user" in run_once(folder, user="no-such-user")[1]


@pytest.mark.parametrize("user", ["a b", "root:root", "4294967295", "1:"])
def test_a_bad_user_is_refused_at_the_start(user, capsys):
    with pytest.raises(SystemExit):
        parse(["--checks-user", user])
    assert repr(user) in capsys.readouterr().err


@pytest.fixture
def run(tmp_path, folder):
    async def beside_engine(scenario):
        engine = Engine(About("node", 0, False), Database(tmp_path, TABLES), Sysfs(tmp_path), 0)
        settings = CheckSettings(folder, interval_s=0.1, timeout_s=2, sees_host=False)
        engine.collectors.append(CheckCollector(engine, tmp_path, settings))
        engine.node.live = [LiveWatch((STATUS, MESSAGE), 0.5)]
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            await scenario(engine)
            await engine.stop()
            running.cancel()

    return lambda scenario: asyncio.run(beside_engine(scenario))


async def until(engine, condition):
    assert await engine.until(condition, 60)


def latest(engine, key, field=STATUS):
    return engine.node.latest(Entity("check", key), field, time.monotonic())


def test_the_checks_follow_the_folder_and_leftovers_are_none(run, folder):
    (folder / "..2026").mkdir(mode=0o755)
    (folder / "lib").mkdir()
    install(folder / "..2026", "exit 1", "linked")
    (folder / "..data").symlink_to("..2026")
    (folder / "linked").symlink_to("..data/linked")
    for name in ("a, b", "one~", ".one.swp", "#one#", "one.dpkg-old", "one.rpmnew", "README", "_common.sh"):
        install(folder, "exit 2", name)

    async def scenario(engine):
        await until(engine, lambda: (latest(engine, "linked"), latest(engine, "a%2C%20b")) == (1, 2))
        (folder / "a, b").unlink()
        await until(engine, lambda: engine.node.present == [Entity("check", "linked")])

    run(scenario)


def test_a_folder_that_goes_is_a_failed_part_and_its_checks_stay(run, folder):
    install(folder, "exit 2")

    async def scenario(engine):
        await until(engine, lambda: latest(engine, "one") == 2)
        gone = folder.rename(f"{folder}-gone")  # At once, or a scan could find it empty.
        await until(engine, lambda: "collector/checks" in engine.node.parts.failures)
        assert engine.node.present == [Entity("check", "one")]
        gone.rename(folder)

    run(scenario)


# Stands in for a runner whose check outlives SIGKILL, which takes a dead file server.
STUCK_RUNNER = """
import json, os, sys, time
_, folder, name, *_ = json.loads(sys.argv[1])
with open(f"{folder}/.{name}", "a") as starts:
    starts.write("x")
print(json.dumps(["exited", 0, ""]), flush=True)
while name == "stuck" and not os.path.exists(f"{folder}/.freed"):
    time.sleep(0.1)
"""


def test_a_stuck_check_is_no_pass_is_not_started_again_and_holds_up_no_other(run, folder, monkeypatch):
    monkeypatch.setattr(collector, "RUNNER", (sys.executable, "-S", "-c", STUCK_RUNNER))
    monkeypatch.setattr(collector, "GRACE_S", 0)
    install(folder, "", "stuck")
    install(folder, "", "other")

    async def scenario(engine):
        await until(engine, lambda: "is stuck" in latest(engine, "stuck", MESSAGE) and (folder / ".other").exists())
        runs = len((folder / ".other").read_text())
        await until(engine, lambda: len((folder / ".other").read_text()) > runs + 1)
        assert (latest(engine, "stuck"), (folder / ".stuck").read_text()) == (Missing.TIMED_OUT, "x")
        (folder / ".freed").touch()
        await until(engine, lambda: latest(engine, "stuck") == 0)

    run(scenario)
