"""What a client was told outlasts a kill, damage, the loss of the folder, and a step of the clock."""

import resource
import shutil
import sys
import time

import pytest

from tests.harness import refused, until

WITH_SETTABLE_CLOCK = """
import pathlib, runpy, sys, time
now, step = time.time, pathlib.Path(sys.argv[1])
time.time, sys.argv = lambda: now() + int(step.readlink().name), sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
LONG = {"tests": ["targeted_power"], "entities": [0], "parameters": {"targeted_power.test_duration": 600}}


def test_a_killed_engine_with_a_zeroed_database_has_all_that_it_accepted(engine):
    group = engine.client.create_group("team", [0])
    number = engine.send("POST", "/v1/diagnostics", json=LONG).json()["id"]
    engine.kill()
    with open(engine.machine.root.with_name("state.db"), "r+b") as file:
        file.write(bytes(16))
    until(engine.start().reporting, [0, 1, 2])
    client = engine.client
    assert (client.group(group["id"]), client.diagnostic(number)["state"]) == (group, "stopped")
    assert client.start_diagnostic(1)["id"] == number + 1


def test_a_failure_that_a_diagnostic_has_found_outlasts_a_kill(engine):
    engine.sim("fault", 0, "remap_failed", 1)
    until(engine.client.incidents)
    number = engine.send("POST", "/v1/diagnostics", json=LONG).json()["id"]
    until(lambda: engine.client.diagnostic(number)["results"][0]["status"], "fail")
    database = engine.machine.root.with_name("state.db")
    until(lambda: b'"status":"fail"' in database.read_bytes())
    engine.client.create_group("after that write")
    engine.restart()
    report = engine.client.diagnostic(number)
    assert (report["state"], report["verdict"]) == ("stopped", "faulty")


def test_a_full_disk_refuses_a_diagnostic_and_no_seq_is_used_twice(engine):
    client = engine.client
    resource.prlimit(engine.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    with refused(507, "storage"):
        client.start_diagnostic(1)
    assert client.diagnostics() == []
    engine.machine.raise_xid(0, 13)
    seq = until(lambda: engine.events("xid"))[-1]["seq"]
    engine.kill()
    assert engine.start().events("engine_started")[-1]["seq"] > seq
    until(lambda: [incident for incident in client.incidents() if "are lost" in incident["message"]])


def test_a_folder_that_is_taken_away_is_made_again_and_stays_this_engines(prepare, tmp_path):
    engine = prepare("--host-root", tmp_path, preset=None).start()
    group = engine.client.create_group("team")
    token = engine.token
    (tmp_path / "second").mkdir()
    second = prepare("--state-dir", engine.state_dir, folder=tmp_path / "second")
    shutil.rmtree(engine.state_dir.rename(tmp_path / "taken"))  # Or the engine could refill it half way through.
    with pytest.raises(AssertionError, match="another engine"):
        second.start()
    later = engine.client.create_group("later")
    engine.kill()
    assert (engine.start().client.groups()[1:], engine.token) == ([group, later], token)


def test_durations_leave_out_steps_of_the_clock_also_across_a_restart(prepare, tmp_path):
    def set_clock(seconds):
        (tmp_path / "draft").symlink_to(str(seconds))
        (tmp_path / "draft").replace(tmp_path / "step")

    set_clock(0)
    engine = prepare(wrapper=[sys.executable, "-c", WITH_SETTABLE_CLOCK, tmp_path / "step"])
    until(engine.start().reporting, [0, 1, 2])
    client = engine.client
    began = time.monotonic()
    client.start_job("job")
    number = engine.send("POST", "/v1/diagnostics", json=LONG).json()["id"]
    set_clock(-3600)
    diagnostic = client.stop_diagnostic(number)
    assert 0 < diagnostic["ended"] - diagnostic["started"] < time.monotonic() - began
    before = client.job("job")["duration_s"]
    assert before > 0
    engine.kill()
    set_clock(70 * 86_400)
    until(engine.start().reporting, [0, 1, 2])
    client.stop_job("job")
    job = client.job("job")
    assert before < job["duration_s"] < time.monotonic() - began
    assert 0 < job["gpus"][0]["gap_s"] <= job["duration_s"]
