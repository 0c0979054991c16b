"""Stands in for systemctl. It runs a unit's ExecStart with its EnvironmentFile, and has none of its sandbox."""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

UNITS = Path("/etc/systemd/system")
SIMULATED = ("--simulate", "h100", "--state-dir", "/var/lib/hostengine", "--node-name", "n1")


def assignments(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines() if "=" in line)


def start(name):
    unit = assignments(UNITS / f"{name}.service")
    environment = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"}
    if "EnvironmentFile" in unit:
        environment |= assignments(Path(unit["EnvironmentFile"].lstrip("-")))
    words = shlex.split(unit["ExecStart"].replace("$HOSTENGINE_FLAGS", environment.get("HOSTENGINE_FLAGS", "")))
    if name == "hostengine":
        words = [word.replace(":9401", "127.0.0.1:9401") for word in words]  # A simulated engine keeps to loopback.
        words += SIMULATED
        Path("/run/hostengine").mkdir(0o755, exist_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ready, open(f"/var/log/{name}.log", "a") as log:
        ready.bind("")
        ready.settimeout(90)
        environment["NOTIFY_SOCKET"] = f"@{ready.getsockname()[1:].decode()}"
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(words, env=environment, cwd="/", umask=int(unit.get("UMask", "22"), 8), **streams)
        Path(f"/run/{name}.pid").write_text(str(process.pid))
        if unit.get("Type") == "notify":
            ready.recv(100)


def stop(name):
    pid_file = Path(f"/run/{name}.pid")
    process = os.pidfd_open(int(pid_file.read_text()))
    signal.pidfd_send_signal(process, signal.SIGTERM)
    assert select.select([process], [], [], 30)[0], f"{name} does not stop"
    pid_file.unlink()


def try_restart(name):
    if Path(f"/run/{name}.pid").exists():
        stop(name)
        start(name)


ACTIONS = {"enable": [start], "disable": [stop], "restart": [stop, start], "try-restart": [try_restart]}

if __name__ == "__main__":
    assert os.geteuid() == 0, "systemctl needs root"
    verb, *names = (word for word in sys.argv[1:] if word != "--now")
    for name in names:
        for action in ACTIONS[verb]:
            action(name)
