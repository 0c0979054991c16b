"""select and run."""

import json
import os
import subprocess

import yaml

from tests.harness import run, until

SHOW = ("sh", "-c", 'echo "<$CUDA_VISIBLE_DEVICES>"; read line')


def test_select_needs_no_token_and_prints_each_form(engine):
    def select(*flags, exits=0):
        done = run(engine.cli_command("select", *flags), exits, env={})
        return done.stderr if exits else done.stdout

    _, first, second = (gpu["uuid"] for gpu in engine.client.gpus())
    newer = ("-n", 2, "--capability", 8.9, "--format")
    assert select(*newer, "env") == f"CUDA_VISIBLE_DEVICES={first},{second}\n"
    assert select(*newer, "docker") == f'--gpus "device={first},{second}"\n'
    assert select("-i", f"{second},1", "--format", "cdi").split() == [f"nvidia.com/gpu={u}" for u in (second, first)]
    (device,) = yaml.safe_load(select(*newer, "compose"))["deploy"]["resources"]["reservations"]["devices"]
    assert device["device_ids"] == [first, second]
    assert "GPU 0: its compute capability is 8.6" in select("-n", 3, "--capability", 8.9, exits=225)
    assert "does not go with" in select("-n", 1, "-i", 0, exits=254)
    engine.unbind(2)
    assert "GPU 2: it is detached" in select("-i", 2, exits=225)
    with engine.machine.job(0):
        assert [gpu["id"] for gpu in json.loads(select("--format", "json"))] == [1]


def test_of_equally_close_gpus_those_with_no_job_are_chosen(server):
    with server.machine.job(0):
        assert server.client.selection(2)["gpus"] == [2, 3]


def test_commands_that_run_at_once_get_different_gpus_for_as_long_as_they_live(engine, spawn):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PATH": os.defpath}}
    commands = [spawn(engine.cli_command("run", "--", *SHOW), **pipes) for _ in range(3)]
    pinned = [each.stdout.readline().strip() for each in commands]
    assert sorted(pinned) == sorted(f"<{gpu['uuid']}>" for gpu in engine.client.gpus())
    engine.restart()
    until(engine.reporting, [0, 1, 2])
    assert "it is reserved" in engine.cli("run", "--", *SHOW, exits=225).stderr
    assert run(engine.cli_command("run", "--optional", "--", *SHOW), input="\n").stdout == "<>\n"
    engine.cli("run", "--optional", "-i", 9, "--", *SHOW, exits=255)
    commands[1].kill()
    commands[1].wait()
    assert run(engine.cli_command("run", "--", *SHOW), exits=1, input="").stdout.strip() == pinned[1]
    engine.stop()
    assert run(engine.cli_command("run", "--optional", "--", *SHOW), input="\n").stdout == "<>\n"


def test_run_shares_a_busy_gpu_only_when_asked(engine, spawn):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PATH": os.defpath}}
    uuids = [f"<{gpu['uuid']}>" for gpu in engine.client.gpus()]
    engine.machine.set_value(1, "memory_leaked_mib", 2000)
    with engine.machine.job(0):
        commands = [spawn(engine.cli_command("run", "--", *SHOW), **pipes) for _ in range(3)]
        assert sorted(each.stdout.readline().strip() for each in commands) == ["", "", uuids[2]]
        report = engine.cli("run", "--", *SHOW, exits=225).stderr
        for words in ("GPU 0: it is busy", "2000 MiB of its memory", "GPU 2: it is reserved", "--share"):
            assert words in report
        sharing = [spawn(engine.cli_command("run", "--share", "-i", 0, "--", *SHOW), **pipes) for _ in range(2)]
        assert [each.stdout.readline().strip() for each in sharing] == [uuids[0]] * 2
    assert "--share" not in engine.cli("run", "-i", 2, "--", *SHOW, exits=225).stderr  # It would not help.
    assert "it is reserved" in engine.cli("run", "-i", 0, "--", *SHOW, exits=225).stderr
    assert "it is reserved" in engine.cli("run", "--share", "-i", 2, "--", *SHOW, exits=225).stderr


def test_a_gpu_that_takes_no_work_is_not_handed_out_and_one_in_a_drill_is(engine):
    engine.cli("config", "--set", "-c", 1, "-i", 0)
    engine.cli("config", "--set", "-c", 2, "-i", "1,2")
    engine.client.inject(2, "DCGM_FI_DEV_COMPUTE_MODE", 1)
    engine.client.inject(2, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 5)
    until(engine.client.incidents)
    with engine.machine.job(1):
        report = engine.cli("run", "--share", "-n", 2, "--", "true", exits=225).stderr
        assert "GPU 0: its compute mode is prohibited. GPU 1: its compute mode is exclusive_process" in report
        assert engine.client.select(1)["gpus"] == [2]
    assert engine.client.select(2)["gpus"] == [1, 2]


def test_run_keeps_to_the_gpus_that_it_was_given(engine):
    given = engine.client.gpu(1)["uuid"]
    environment = {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": given}
    assert run(engine.cli_command("run", "--", *SHOW), input="\n", env=environment).stdout == f"<{given}>\n"
    run(engine.cli_command("select", "-n", 2), env=environment)
    report = run(engine.cli_command("select", "-n", 2), exits=225, env=environment | {"SLURM_JOB_ID": "7"}).stderr
    assert "GPU 0: it is outside" in report


def test_a_selection_can_be_held_and_a_wait_can_be_limited(engine):
    def cli(*words, exits=0):
        return run(engine.cli_command(*words), exits, env={"PATH": os.defpath})

    with engine.machine.job(0):
        assert "it is busy" in cli("select", "--idle", "-i", 0, exits=225).stderr
        first, second = (cli("select", "--hold", "10m", "--format", "docker").stdout for _ in range(2))
        assert first != second
        assert [sample.value for sample in engine.series("hostengine_gpu_reservations")] == [0, 1, 1]
        late = cli("run", "--wait", 1, "--optional", "--", "sh", "-c", 'echo "<$CUDA_VISIBLE_DEVICES>"')
        assert (late.stdout, "place 1" in late.stderr, "time to wait is over" in late.stderr) == ("<>\n", True, True)
        assert cli("select", "--wait", "--min-free-memory", "1.5G").stdout.startswith("GPU 0")
    nested = cli("run", "--", *engine.cli_command("run", "--wait", "--", "true"), exits=225)
    assert "a command that this runs under" in nested.stderr
    assert "not a size" in cli("select", "--min-free-memory", 20, exits=1).stderr
    assert engine.cli("reservations", "--end", 1).stdout.count("reserved by") == 1


def test_two_who_wait_for_a_selection_get_different_gpus(engine):
    first, second = (engine.cli("select", "--wait", "--format", "docker").stdout for _ in range(2))
    assert first != second


def test_with_no_socket_a_reservation_needs_the_token(prepare):
    engine = prepare("--no-socket").start()
    until(engine.reporting, [0, 1, 2])
    report = run(engine.cli_command("run", "--", "/usr/bin/env"), exits=239, env={}).stderr
    assert "has no Unix socket: start the engine with --socket" in report
    assert "CUDA_VISIBLE_DEVICES=GPU-" in engine.cli("run", "--", "/usr/bin/env").stdout


def test_a_waiter_outlasts_a_killed_engine(prepare, spawn):
    engine = prepare().start()
    until(engine.reporting, [0, 1, 2])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"env": {"PATH": os.defpath}}
    first = spawn(engine.cli_command("run", "-n", 3, "--", *SHOW), **pipes)
    assert first.stdout.readline().startswith("<GPU-")
    second = spawn(engine.cli_command("run", "--wait", "--", *SHOW), **pipes)
    assert "place 1" in second.stderr.readline()
    engine.kill()
    assert "your place is kept" in second.stderr.readline()
    first.kill()
    engine.restart()
    assert second.stdout.readline().startswith("<GPU-")
