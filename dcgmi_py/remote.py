"""Runs `dcgmi_py` on a node through the system's ssh or kubectl, which keep the site's configuration and keys."""

from __future__ import annotations

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from dcgmi_py import locations
from dcgmi_py.errors import ClientError, Unreachable
from dcgmi_py.signals import catching_signals

GREETING = b"dcgmi_py relay is connected\n"
BANNER_BYTES = 65_536  # What a login script may print before the greeting.
REUSE_S = 30  # Well within the time for which the engine keeps an idle connection.
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "ClearAllForwardings=yes")
GOES_ON = "A maintenance under way goes on. To end it early, send SIGTERM to `dcgmi_py maintenance` on its node."

NAME = r"\w[\w.-]*"  # It cannot start as an option does, and a shell finds nothing in it.
_SSH = re.compile(rf"ssh://((?:{NAME}@)?)({NAME}|\[[0-9a-fA-F:.]+\])(?::([0-9]{{1,5}}))?(/[\w./-]+)?/?", re.ASCII)
_KUBECTL = re.compile(rf"kubectl://({NAME})/({NAME})", re.ASCII)


class Remote:
    """A node at ssh://[USER@]HOST[:PORT][/SOCKET] or kubectl://NAMESPACE/POD."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._ssh = _SSH.fullmatch(address)
        self._pod = _KUBECTL.fullmatch(address)
        if not (self._ssh or self._pod):
            forms = "ssh://[USER@]HOST[:PORT][/SOCKET] or kubectl://NAMESPACE/POD"
            raise ClientError(f"{address!r} is not an address: give {forms}")
        self._idle: list[Tunnel] = []

    def command(self, subcommand: str, arguments: Sequence[str] = ()) -> list[str]:
        """What runs a subcommand of `dcgmi_py` there, with each argument as one word."""
        if self._pod:
            namespace, pod = self._pod.groups()
            kubectl = ["kubectl", "exec", "--stdin", f"--namespace={namespace}", "--container=hostengine", pod]
            return [*kubectl, "--", "dcgmi_py", subcommand, *arguments]
        assert self._ssh
        user, host, port, path = self._ssh.groups()
        there = [*remote_program(), subcommand, *([f"--host=unix://{path}"] if path else []), *arguments]
        options = [f"-o{option}" for option in SSH_OPTIONS] + ([f"-p{port}"] if port else [])
        return [*_words_of("DCGMI_SSH", "ssh"), "-T", *options, "--", user + host.strip("[]"), shlex.join(there)]

    def connect(self, timeout_s: float) -> Tunnel:
        """A login is slow, so a tunnel serves one request after another."""
        try:
            while not (tunnel := self._idle.pop()).is_usable():
                tunnel.close()
        except IndexError:
            tunnel = Tunnel(self.command("relay"))
            tunnel.await_greeting(self.address, timeout_s)
        return tunnel

    def keep(self, tunnel: Tunnel) -> None:
        tunnel.last_used = time.monotonic()
        self._idle.append(tunnel)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class Tunnel:
    """A process whose input and output lead to the engine's socket."""

    def __init__(self, words: list[str]) -> None:
        self.link, theirs = socket.socketpair()
        self.last_used = time.monotonic()
        end = theirs.fileno()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own it outlives Ctrl-C, so that a command can still stop what it has started.
            process = subprocess.Popen(words, stdin=end, stdout=end, stderr=self._errors, start_new_session=True)
        except OSError as error:
            raise ClientError(f"cannot run {words[0]}: {error.strerror}") from None
        finally:
            theirs.close()
        self.close = weakref.finalize(self, _end, process, self.link, self._errors)

    def await_greeting(self, address: str, timeout_s: float) -> None:
        self.link.settimeout(timeout_s)
        received = b""
        try:
            while len(received) < BANNER_BYTES and (data := self.link.recv(4096)):
                received += data
                if received.endswith(GREETING):
                    return
            self._errors.seek(0)
            lines = self._errors.read(BANNER_BYTES).decode(errors="replace").strip().splitlines()
            problem = lines[-1].removeprefix("Error: ") if lines else "`dcgmi_py relay` did not start there"
        except OSError as error:
            problem = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
        self.close()
        raise Unreachable(f"cannot reach an engine at {address}: {problem}")

    def is_usable(self) -> bool:
        self.link.settimeout(0)
        try:
            self.link.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and time.monotonic() - self.last_used < REUSE_S
        return False


def run_to_its_end(words: list[str]) -> int:
    """A signal would end only ssh or kubectl. The maintenance would go on unseen, and break at its next output."""
    with catching_signals() as signals, subprocess.Popen(words, start_new_session=True) as process:
        while process.poll() is None:
            if signals:
                signals.clear()
                with suppress(OSError):
                    print(GOES_ON, file=sys.stderr)
            time.sleep(0.2)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def is_remote(address: str) -> bool:
    return address.partition("://")[0] in locations.REMOTE_SCHEMES


def remote_program() -> list[str]:
    return _words_of("DCGMI_REMOTE_COMMAND", "dcgmi_py")


def _words_of(variable: str, default: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, "")) or [default]
    except ValueError as error:
        raise ClientError(f"${variable} is not a command: {error}") from None


def _end(process: subprocess.Popen[bytes], link: socket.socket, errors: IO[bytes]) -> None:
    process.kill()
    process.wait()
    link.close()
    errors.close()
