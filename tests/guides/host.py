"""A host to install on: this process's own mounts, network, name and pids. What it writes ends with it."""

import fcntl
import os
import shlex
import socket
import struct
import sys
from pathlib import Path

from hostengine.sim import machine
from tests.harness import PROJECT, command, run
from tests.namespaces import mounts_for_other_users, raise_loopback

NAMESPACES = ("--mount", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
WRITTEN = ("/etc", "/opt", "/usr/local/bin", "/var/lib", "/var/log")
STATE = Path("/var/lib/hostengine")
ADMIN = 61_001
USER = 61_002
SIOCSIFADDR = 0x8916

# It stands in for Python in scripts/install. The environment that it makes has this checkout, and needs no pip.
PYTHON = f"""
[ "$1" = -m ] || exit 0
mkdir -p "$3/bin"
ln -s {shlex.join([command("hostengine"), command("dcgmi_py")])} "$3/bin"
ln -s /bin/true "$3/bin/pip"
"""


def enter(folder):
    """Call it under `unshare` with NAMESPACES."""
    assert os.getpid() == 1, "these mounts and files must not reach the real host"
    run(["mount", "-t", "tmpfs", "none", folder])
    for number, path in enumerate(WRITTEN):
        upper = folder / f"upper{number}"
        work = folder / f"work{number}"
        upper.mkdir(0o755)
        work.mkdir()
        run(["mount", "-t", "overlay", "-o", f"lowerdir={path},upperdir={upper},workdir={work}", "none", path])
    run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run"])
    run(["sh", "-ec", "; ".join(mounts_for_other_users())])
    raise_loopback()
    add_second_address()
    socket.sethostname("n1")
    Path("/etc/hosts").write_text("127.0.0.1 localhost n1\n")
    for name, uid in (("ada", ADMIN), ("bob", USER)):
        with open("/etc/passwd", "a") as accounts:
            accounts.write(f"{name}:x:{uid}:{uid}::/run/{uid}:/bin/sh\n")
        os.mkdir(f"/run/{uid}")
        os.chown(f"/run/{uid}", uid, uid)
    add_program("sudo", 'exec setpriv --reuid=0 --regid=0 --clear-groups "$@"')
    add_program("systemctl", f'exec {shlex.join([sys.executable, str(PROJECT / "tests/guides/systemctl.py")])} "$@"')
    add_program("venv-python", PYTHON)
    os.environ["PYTHON"] = "venv-python"
    root = machine.prepare(STATE, "h100")[1]
    Path("/etc/hostengine").mkdir()
    run(["mount", "--mkdir", "--bind", "/etc/hostengine", root / "etc/hostengine"])


def add_second_address():
    """Slurm resolves no name on a host that has only 127.0.0.1."""
    with socket.socket() as link:
        fcntl.ioctl(link, SIOCSIFADDR, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, bytes([127, 0, 0, 2])))


def add_program(name, text):
    path = Path("/usr/local/bin", name)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def add_service(name, words):
    Path(f"/etc/systemd/system/{name}.service").write_text(f"ExecStart={shlex.join(map(str, words))}\n")
    run(["/usr/local/bin/systemctl", "enable", "--now", name])


def as_user(uid):
    """The words before a command. The admin keeps the two capabilities that `sudo` needs, and no others."""
    may_sudo = ["--inh-caps=+setuid,+setgid", "--ambient-caps=+setuid,+setgid"] if uid == ADMIN else []
    path = f"PATH=/usr/local/bin:/usr/bin:{os.environ['PATH']}"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *may_sudo, "env", path, f"HOME=/run/{uid}"]
