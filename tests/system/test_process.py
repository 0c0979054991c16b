"""Starting, stopping and restarting, and what survives."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from dcgmi_py import Client, Refused
from hostengine.options import parse
from tests.harness import POWER_LIMIT, TEMP, can_unshare, command, fill_disk, free_address, run, until


def test_kill_9_leaves_no_holder_and_loses_no_definition(engine):
    client = engine.client
    group = client.create_group("team", [1, 2])
    fields = client.create_field_group("limits", ["DCGM_FI_DEV_POWER_MGMT_LIMIT"])
    watch = client.create_watch(group["id"], field_group=fields["id"], interval_s=0.1, max_age_s=60)
    events = client.events()
    os.kill(*engine.children, signal.SIGSTOP)
    engine.kill()
    until(engine.machine.is_held, False)
    engine.sim("unbind", 0)
    until(engine.start().reporting, [1, 2])
    assert client.group(group["id"])["entities"] == ["gpu:1", "gpu:2"]
    assert (client.field_groups(), client.watches(), client.events()[: len(events)]) == ([fields], [watch], events)
    until(lambda: client.samples(1, POWER_LIMIT))
    assert client.create_group("next")["id"] == group["id"] + 1


def test_a_detach_survives_a_restart_and_not_a_reboot(engine):
    group = engine.client.create_group("team", [1])["id"]
    engine.client.detach_driver()
    engine.kill()
    assert (engine.start().client.driver()["state"], engine.children) == ("detached", [])
    assert engine.client.group(group)["pending"] == ["gpu:1"]
    engine.stop()
    engine.machine.set_boot_id()
    until(engine.start().reporting, [0, 1, 2])
    assert engine.client.group(group)["entities"] == ["gpu:1"]


def test_a_slot_that_emptied_while_the_engine_was_down_is_missed_until_acknowledged(engine):
    engine.stop()
    engine.sim("remove", 2)
    assert engine.start().value("hostengine_missing_gpus") == 1
    engine.cli("set", "--forget-slot", "0000:26:00.0")
    engine.kill()
    assert engine.start().value("hostengine_missing_gpus") == 0


def test_sigterm_ends_it_with_a_hung_gpu_and_open_streams(engine):
    streams = [engine.client.stream_samples([TEMP]), engine.client.stream_events(since=0)]
    assert all(next(stream) for stream in streams)
    engine.sim("hang", 0)
    until(lambda: engine.states()[0], "hung")
    assert engine.stop() == 0
    assert not engine.machine.is_held()
    assert "Traceback" not in engine.log


def test_a_log_that_nobody_reads_stops_nothing(prepare):
    engine = prepare()
    reading, writing = os.pipe2(os.O_NONBLOCK)
    os.write(writing, b"x" * 2**20)
    os.set_blocking(writing, True)
    until(engine.start(stderr=writing).reporting, [0, 1, 2])
    assert engine.stop() == 0
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize(
    ("shared", "words"), [("folder", "another engine is using"), ("--listen", "DCGM"), ("--metrics-listen", "DCGM")]
)
def test_a_second_engine_says_why_it_cannot_run_and_harms_nothing(engine, tmp_path, shared, words):
    flags = {"--listen": free_address(), "--metrics-listen": free_address(), "--state-dir": tmp_path / "second"}
    flags |= {
        "folder": {"--state-dir": engine.state_dir},
        "--listen": {"--listen": engine.address},
        "--metrics-listen": {"--metrics-listen": engine.metrics_address},
    }[shared]
    token = engine.token
    assert words in run([command("hostengine"), "--simulate", *sum(flags.items(), ())], exits=1).stderr
    assert not (tmp_path / "second").exists()
    assert (engine.token, engine.reporting(), len(engine.events("engine_started"))) == (token, [0, 1, 2], 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:5555"], "--unsafe-no-tls"),
        (["--listen", "localhost:99999"], "1 to 65535"),
        (["--simulate", "--metrics-listen", ":9400"], "loopback only"),
        (["--simulate", "--host-root", "/"], "cannot take --host-root"),
        (["--simulate", "h200"], "workstation"),
        (["--tls-cert", "cert.pem"], "go together"),
        (["--host-root", "/no/such/folder"], "not a folder"),
        (["-c", "nan"], "whole number"),
        (["--expect-gpus", "-1"], "from 0 to"),
    ],
)
def test_bad_flags(flags, cause, capsys):
    with pytest.raises(SystemExit):
        parse(flags)
    assert cause in capsys.readouterr().err


def test_a_damaged_database_is_set_aside_and_reported(engine):
    path = engine.state_dir / "simulated/workstation/state.db"
    group = engine.client.create_group("team", [0])
    path.write_bytes(b"damaged while it ran" * 100)
    engine.client.create_group("second")
    engine.kill()
    assert engine.start().client.group(group["id"])["name"] == "team"
    engine.stop()
    path.write_bytes(b"damaged while it was down" * 100)
    until(engine.start().reporting, [0, 1, 2])
    files = engine.client.node()["damaged_files"]
    assert [Path(file).read_bytes()[:20] for file in files] == [b"damaged while it ran", b"damaged while it was"]
    assert (len(engine.events("store_damaged")), engine.value("hostengine_store_damaged_files")) == (2, 2)


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a private mount namespace")
def test_a_full_disk_refuses_changes_and_monitoring_goes_on(prepare, tmp_path):
    # The simulated machine gets a second file system, so that it can still be changed.
    folder = tmp_path / "state/simulated/workstation"
    mount = 'mount --bind "$0/host" "$0/../keep" && mount -t tmpfs -o size=1m none "$0" && mkdir "$0/host"'
    script = f'{mount} && mount --bind "$0/../keep" "$0/host" && exec "$@"'
    engine = prepare(wrapper=["unshare", "-rm", "sh", "-c", script, folder])
    machine = engine.machine
    (folder.parent / "keep").mkdir()
    until(engine.start().reporting, [0, 1, 2])
    client = engine.client
    group = client.create_group("team", [0, 1])["id"]
    filler = fill_disk(engine, folder)

    for change in (lambda: client.create_group("more"), lambda: client.delete_group(group), client.detach_driver):
        with pytest.raises(Refused, match="disk is full") as refusal:
            change()
        assert refusal.value.status == 507
    assert (len(client.groups()), client.driver()["state"]) == (2, "attached")
    machine.unbind(1, 30)
    assert (engine.reporting(), client.group(group)["entities"]) == ([0, 2], ["gpu:0"])
    assert (len(engine.events("gpu_detached")), engine.value("hostengine_store_failing")) == (1, 1)
    filler.unlink()
    until(lambda: client.node()["storage_error"], None)
    assert client.create_group("more")["id"] == group + 1


def test_a_real_engine_without_a_driver_waits_and_does_not_simulate(prepare, tmp_path):
    engine = prepare("--host-root", tmp_path, preset=None).start()
    assert engine.client.driver() == {
        "state": "waiting",
        "version": None,
        "reason": "the nvidia kernel module is not loaded",
    }
    assert (engine.client.node()["simulated"], engine.children) == (False, [])
    assert "simulated" not in engine.log + engine.cli("discovery", "-l").stderr


def test_the_simulator_says_so_everywhere_and_keeps_its_state_apart(engine):
    assert all("simulated" in line for line in engine.log.splitlines())
    assert engine.client.node()["simulated"]
    assert "simulated" in engine.cli("group", "-l").stderr
    assert engine.series("hostengine_info")[0].labels["simulated"] == "true"
    assert all("simulated" in sample.labels["modelName"] for sample in engine.series("DCGM_FI_DEV_GPU_TEMP"))
    assert not (engine.state_dir / "state.db").exists()


@pytest.mark.skipif(not can_unshare("--map-user=1000"), reason="needs a user namespace")
@pytest.mark.parametrize(("simulated", "folder"), [(True, "hostengine-simulated"), (False, "hostengine")])
def test_a_user_needs_no_flag_for_the_state_or_the_token(spawn, tmp_path, simulated, folder):
    as_user, address, env = ["unshare", "--map-user=1000"], free_address(), {"HOME": str(tmp_path), "PATH": os.defpath}
    flags = ["--simulate"] if simulated else ["--host-root", tmp_path]
    words = [*as_user, command("hostengine"), *flags, "--listen", address, "--metrics-listen", free_address()]
    engine = spawn(words, env=env, stderr=subprocess.PIPE)
    assert any("REST API on" in line for line in engine.stderr)
    run([*as_user, command("dcgmi_py"), "group", "--host", address, "-c", "team"], env=env)
    assert [path.name for path in (tmp_path / ".local/state").iterdir()] == [folder]
    assert Client(address).group(2)["name"] == "team"


def test_it_runs_without_libudev(prepare, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import ctypes.util\nctypes.util.find_library = lambda name: None\n")
    engine = prepare().start(env=os.environ | {"PYTHONPATH": str(tmp_path)})
    until(engine.reporting, [0, 1, 2])
    engine.sim("unbind", 0)
    assert engine.states()[0] == "detached"
    assert "polling alone" in engine.log


def test_a_kill_during_an_attach_leaves_the_driver_detached(engine, spawn):
    engine.client.detach_driver()
    engine.sim("init", "hang")
    spawn(engine.cli_command("set", "--attach-driver", "--token-file", engine.state_dir / "token"))
    until(lambda: engine.children)
    engine.kill()
    assert engine.start().client.driver()["state"] == "detached"
