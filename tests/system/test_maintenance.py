"""`dcgmi_py maintenance`, on the simulator and with real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.world import COMMAND_LOG
from tests.harness import command, run, until
from tests.system.test_devices import job_on

# It has no parent, session, environment or descriptor of the command's, and ends when its input does.
DAEMONISE = "exec 3<&0; env -i setsid -f sh -c 'echo; exec cat' <&3 3<&-"


def sim(engine, *words):
    return [command("hostengine-sim"), "--state-dir", engine.state_dir, *words]


def start(engine, spawn, script, *flags):
    """Returns once the script has printed a line."""
    words = engine.cli_command("maintenance", *flags, "--", "sh", "-c", script)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token, "PATH": os.defpath}, **pipes)
    assert maintenance.stdout.readline(), maintenance.stderr.read()
    return maintenance


def driver(engine):
    return engine.client.driver()["state"]


def test_an_upgrade_is_one_line_and_keeps_the_settings(server):
    server.cli("config", "--set", "-P", 400, "-c", 2, "-i", "0,2")
    report = server.cli("maintenance", "--", *sim(server, "upgrade", "595.45.04")).stderr
    assert "Driver 595.45.04 is attached in place of 580.95.05. GPUs that report: 4." in report
    assert [config["current"]["power_limit_w"] for config in server.client.group_config()] == [400, 700, 400, 700]
    assert (server.client.config(0)["target"]["compute_mode"], len(server.client.groups())) == ("exclusive_process", 1)
    report = server.cli("config", "--enforce").stderr
    assert [gpu for gpu in range(4) if f"GPU {gpu} has no target" in report] == [1, 3]

    server.machine.set_value(2, "settings_fail", 1)
    report = server.cli("maintenance", "--", *sim(server, "upgrade", "580.95.05"), exits=253).stderr
    assert "GPU 2 did not get power_limit_w, compute_mode back" in report
    assert "GPU 0 did not" not in report
    assert server.client.config(2)["target"]["power_limit_w"] == 400


def test_maintenance_names_holders_and_attaches_whatever_the_command_did(engine, spawn):
    job = job_on(engine, spawn, 1)
    report = engine.cli("maintenance", "--", *sim(engine, "upgrade", "595.45.04"), exits=1).stderr
    assert f"still held by hostengine-sim (process {job.pid}" in report
    assert "attached as before" in report
    assert "cannot run" in engine.cli("maintenance", "--", "/no/such/program", exits=127).stderr
    assert "GPU 2 at" in engine.cli("maintenance", "--", *sim(engine, "remove", 2), exits=238).stderr
    assert engine.client.driver()["state"] == "attached"
    assert "NOT attached" in engine.cli("maintenance", "--", *sim(engine, "uninstall"), exits=200).stderr
    engine.cli("maintenance", "--", *sim(engine, "install", "580.95.05"))
    engine.cli("maintenance", exits=254)
    run([command("dcgmi_py"), "maintenance", "--host", "elsewhere.invalid", "--", "true"], exits=254)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_maintenance_attaches_after_a_signal(engine, spawn, number):
    words = engine.cli_command("maintenance", "--", "sh", "-c", "echo; exec cat")
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "preexec_fn": lambda: signal.signal(number, signal.SIG_DFL),
    }
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token, "PATH": os.defpath}, **pipes)
    maintenance.stdout.readline()
    assert not engine.machine.is_held()
    maintenance.send_signal(number)
    assert (maintenance.wait(30), engine.client.driver()["state"]) == (128 + number, "attached")


def test_maintenance_waits_for_what_an_interrupted_script_has_started(engine, spawn):
    words = engine.cli_command("maintenance", "--", "sh", "-c", "sh -c 'echo; exec cat'; true")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token, "PATH": os.defpath}, **pipes)
    maintenance.stdout.readline()
    maintenance.terminate()
    assert any("Waiting for what it started" in line for line in maintenance.stderr)
    assert engine.client.driver()["state"] == "detached"
    maintenance.communicate("", timeout=30)
    assert engine.client.driver()["state"] == "attached"


def test_after_a_kill_the_engine_attaches_once_the_last_daemonised_process_has_ended(engine, spawn):
    engine.cli("config", "--set", "-P", 200, "-i", 0)
    maintenance = start(engine, spawn, DAEMONISE)
    assert any("Waiting up to 300 s for what it started" in line for line in maintenance.stderr)
    assert "maintenance 1 is not over" in engine.cli("maintenance", "--", "true", exits=222).stderr
    maintenance.kill()  # It is not reaped, and a zombie does not count.
    engine.restart()
    until(lambda: "these still run: cat" in engine.client.maintenance(1)["note"])
    assert driver(engine) == "detached"
    maintenance.stdin.close()
    until(lambda: engine.client.maintenance(1)["state"], "failed")
    assert (driver(engine), engine.client.config(0)["target"]["power_limit_w"]) == ("attached", 200)


def test_a_command_may_restart_the_engine_and_leave_the_drivers_daemon(engine, spawn, tmp_path):
    (tmp_path / "nvidia-persistenced").symlink_to("/bin/cat")
    script = f"exec 3<&0; setsid -f {tmp_path}/nvidia-persistenced <&3 >/dev/null 2>&1; echo; exec cat {tmp_path}/fifo"
    os.mkfifo(tmp_path / "fifo")
    maintenance = start(engine, spawn, script)
    limit = Path(f"/proc/{maintenance.pid}/limits").read_text().partition("Max file locks")[2].split()[0]
    engine.command = ["prlimit", f"--locks={limit}:", *engine.command]  # As a child of the command would have it.
    engine.restart()
    (tmp_path / "fifo").write_text("")
    assert (maintenance.wait(60), driver(engine)) == (0, "attached")
    assert "Waiting" not in maintenance.stderr.read()


@pytest.fixture
def board(prepare):
    """Two H100s beside switches, with Fabric Manager and nvidia-persistenced under systemd."""
    engine = prepare(preset="h100")
    for card in engine.machine.world.cards[2:]:
        engine.machine.remove(card.slot, 5)
    SimulatedDaemons(engine.machine.root).set_mode("systemd")
    until(engine.start().reporting, [0, 1])
    return engine


def host_commands(engine):
    log = engine.machine.root / COMMAND_LOG
    lines = log.read_text().splitlines() if log.exists() else []
    return [line for line in lines if "is-active" not in line and "-pm" not in line]


def test_the_services_return_after_a_reset_also_for_a_killed_client(board, spawn):
    engine = board
    with engine.machine.job(0):
        report = engine.cli("maintenance", "--services", "--", "true", exits=222).stderr
    assert ("was not run" in report, host_commands(engine), driver(engine)) == (True, [], "attached")

    maintenance = start(engine, spawn, "echo; exec cat", "--services")
    stops = ["systemctl stop nvidia-fabricmanager.service", "systemctl stop nvidia-persistenced.service"]
    assert host_commands(engine) == stops
    maintenance.kill()
    maintenance.stdin.close()
    until(lambda: engine.client.maintenance(2)["phase"], "over")
    starts = [line.replace("stop", "start") for line in reversed(stops)]
    assert [line for line in host_commands(engine) if line not in stops] == ["nvidia-smi -r", *starts]
    assert driver(engine) == "attached"

    assert "GPUs in the NVLink fabric: 2" in engine.cli("maintenance", "--services", "--", "true").stderr


def test_where_the_engine_has_no_systemctl_the_client_keeps_the_same_order(board, tmp_path):
    engine = board
    (engine.machine.root / "usr/bin/systemctl").unlink()
    log = tmp_path / "log"
    scripts = {
        "systemctl": f'[ "$2" = is-active ] && exec test "$3" != "$OFF"\necho "$2 $3" >>{log}',
        "nvidia-smi": f'[ "$1" = -r ] && echo reset >>{log}\necho $JOBS',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    words = engine.cli_command("maintenance", "--services", "--", "/bin/sh", "-c", f"echo work >>{log}")
    environment = {"DCGMI_TOKEN": engine.token, "PATH": f"{tmp_path}:{os.defpath}"}
    assert "runs systemctl itself" in run(words, env=environment).stderr
    assert "only on an idle node" in run(words, exits=222, env=environment | {"JOBS": "7"}).stderr
    run(words, exits=194, env=environment | {"PATH": "/nowhere"})
    engine.machine.set_value(1, "fabric_state", 4)
    assert "GPU 1's registration" in run(words, exits=253, env=environment | {"OFF": "nvidia-fabricmanager"}).stderr
    assert log.read_text().replace("nvidia-", "").splitlines() == [
        *("stop fabricmanager", "stop persistenced", "work"),
        *("stop fabricmanager", "stop persistenced"),  # By this systemctl, the command has started them.
        *("reset", "start persistenced", "start fabricmanager"),
        *("stop persistenced", "work", "start persistenced"),
    ]


DIES_AS_THE_COMMAND_STARTS = """
import os, signal, subprocess
from dcgmi_py.main import main

class Popen(subprocess.Popen):
    def __init__(self, words, **options):
        super().__init__(words, **options)
        if words[0] == "prlimit":
            os.kill(os.getpid(), signal.SIGKILL)

subprocess.Popen = Popen
main()
"""


def test_after_a_kill_the_attach_waits_for_a_command_that_resets_its_limits_as_sudo_does(engine, spawn):
    work = ["prlimit", "--locks=unlimited:", "sh", "-c", "echo; exec cat"]
    words = [sys.executable, "-c", DIES_AS_THE_COMMAND_STARTS, *engine.cli_command("maintenance", "--", *work)[1:]]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    maintenance = spawn(words, env={"DCGMI_TOKEN": engine.token, "PATH": os.defpath}, **pipes)
    assert (maintenance.stdout.readline(), maintenance.wait(30)) == ("\n", -signal.SIGKILL)
    until(lambda: "these still run" in engine.client.maintenance(1)["note"])
    assert driver(engine) == "detached"
    maintenance.stdin.close()
    until(lambda: driver(engine), "attached")
