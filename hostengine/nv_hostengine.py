"""The engine under DCGM's name and flags, for scripts that start and end it. `dcgmi_py shims` installs this."""

import argparse
import fcntl
import os
import select
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

from dcgmi_py.locations import API_PORT, SOCKET, is_loopback, is_served, join_address
from dcgmi_py.version import dcgm_release, dcgm_version
from hostengine import main as engine
from hostengine.options.exporter import METRICS_PORT

START_S = 60
END_S = 15


def main() -> None:
    given = _parser().parse_args()
    try:
        if given.term:
            return _terminate(given.pid)
        sys.argv[1:] = _engine_flags(given)
        # The engine holds the lock while it runs, so a stale pid file never gets another process killed.
        lock = os.open(f"{given.pid}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        pid_file = os.open(given.pid, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        if not _lock(lock):
            _refuse(f"Host engine already running with pid {os.read(pid_file, 20).decode().strip()}")
        os.ftruncate(pid_file, 0)
        if not given.no_daemon:
            _daemonize(given.log_filename, given.port)
        os.write(pid_file, f"{os.getpid()}\n".encode())
    except (OSError, ValueError) as error:
        sys.exit(f"nv-hostengine: {error}")
    try:
        return engine.main()
    finally:
        os.ftruncate(pid_file, 0)


def _refuse(message: str) -> NoReturn:
    """On stdout, where scripts look for DCGM's words."""
    print(message)
    sys.exit(1)


def _engine_flags(given: argparse.Namespace) -> list[str]:
    own_flags = shlex.split(os.environ.get("HOSTENGINE_FLAGS", ""))
    metrics = f"127.0.0.1:{_metrics_port()}"  # DCGM's engine opens no port to the network either.
    flags = [*_listening_flags(given, own_flags), "--metrics-listen", metrics]
    if given.domain_socket or (os.geteuid() == 0 and not is_served(SOCKET)):
        flags += ["--socket", given.domain_socket or SOCKET]
    if given.log_level in ("DEBUG", "VERB"):
        flags.append("--debug")
    return [*flags, *own_flags]


def _listening_flags(given: argparse.Namespace, own_flags: list[str]) -> list[str]:
    """`-b` opens DCGM's protocol to the network. REST goes there only if the engine's own flags provide for that."""
    host = given.bind_interface.replace("ALL", "0.0.0.0")
    address = join_address(host, given.port)
    if is_loopback(host) or any(flag.startswith(("--tls-cert", "--unsafe-no-tls")) for flag in own_flags):
        return ["--listen", address]
    return ["--listen", f"127.0.0.1:{given.port}", "--dcgm-listen", address]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nv-hostengine",
        description="Starts hostengine. Its own flags go into $HOSTENGINE_FLAGS.",
        formatter_class=argparse.RawDescriptionHelpFormatter,  # For the lines of the version.
    )
    add = parser.add_argument
    add("--version", action="version", version=dcgm_version("Version "))
    add("-n", "--no-daemon", action="store_true", help="stay in the foreground")
    add("-t", "--term", action="store_true", help="end the engine that this command started")
    add("-p", "--port", type=int, default=API_PORT, help="of DCGM's protocol and REST (default %(default)s)")
    add("-b", "--bind-interface", metavar="ADDRESS", default="127.0.0.1", help="or ALL (default %(default)s)")
    add("-d", "--domain-socket", metavar="PATH", nargs="?", const="/tmp/nv-hostengine", help="besides the port")
    add("--pid", metavar="FILE", default="/var/run/nvhostengine.pid", help="default %(default)s")
    add("-f", "--log-filename", metavar="FILE", default="/var/log/nv-hostengine.log", help="default %(default)s")
    add("--log-level", metavar="LEVEL", type=str.upper, help="DEBUG and VERB log more")
    add("--log-rotate", action="store_true", help="has no effect")
    add("--home-dir", metavar="DIR", help="has no effect")
    add("--service-account", metavar="USER", help="has no effect")
    return parser


def _metrics_port() -> int:
    """The usual one if it is free. No script that was written for DCGM needs it."""
    for port in (METRICS_PORT, 0):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    return METRICS_PORT


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _daemonize(log_path: str, port: int) -> None:
    """Returns in the child. The parent exits once the child says that it is ready, by systemd's protocol."""
    log = os.open(log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o640)
    log_start = os.fstat(log).st_size
    ready = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    ready.bind("")  # Linux picks a free abstract address.
    child = os.fork()
    if child == 0:
        os.environ["NOTIFY_SOCKET"] = f"@{ready.getsockname()[1:].decode()}"
        ready.close()
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        return
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline and not os.waitpid(child, os.WNOHANG)[0]:
        if select.select([ready], [], [], 0.1)[0]:
            print(f"Started host engine version {dcgm_release()} using port number: {port}")
            sys.exit()
    output = os.pread(log, 4000, log_start).decode(errors="replace")
    sys.exit(f"nv-hostengine: the engine did not start:\n{output}")


def _terminate(path: str) -> None:
    with suppress(FileNotFoundError), open(f"{path}.lock") as lock, open(path) as file:
        if not _lock(lock.fileno()):
            os.kill(int(file.read()), signal.SIGTERM)
            deadline = time.monotonic() + END_S
            while not _lock(lock.fileno()):
                if time.monotonic() > deadline:
                    sys.exit(f"nv-hostengine: the engine has not ended in {END_S} s")
                time.sleep(0.1)
            print("Host engine successfully terminated.")
            return
    _refuse("Unable to terminate host engine, it may not be running. A service is ended with systemctl.")
