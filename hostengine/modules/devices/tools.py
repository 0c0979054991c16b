"""Runs the host's systemctl and nvidia-smi. Their arguments are fixed words, units of our own list, and bus ids."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from dcgmi_py import memfd
from dcgmi_py.fabric import DRIVER_ROOTS
from hostengine.core.errors import Code, Refusal

OUTPUT_BYTES = 2**20
NVIDIA_SMI = "nvidia-smi"
SYSTEMCTL = "systemctl"
POLL_S = 0.05


class Installed(NamedTuple):
    folder: str  # The root that it runs in, below the host's.
    path: str
    may_run: bool  # Both programs need root for what they are asked.

    @property
    def is_in_container(self) -> bool:
        return self.folder != "."


class Tools:
    def __init__(self, root: Path, lock: Path) -> None:
        self._root = root
        self._lock = lock

    def find(self, name: str) -> Installed | None:
        """Only below the host's root, so never this machine's own for a simulated host. This can block."""
        for folder in DRIVER_ROOTS if name == NVIDIA_SMI else (".",):
            for path in (f"usr/bin/{name}", f"bin/{name}"):
                try:
                    owner = os.lstat(self._root / folder / path).st_uid  # A link leads elsewhere from a container.
                except OSError:
                    continue
                return Installed(folder, path, os.geteuid() in (0, owner))
        return None

    async def run(self, name: str, *arguments: str, deadline: float) -> None:
        code, output = await self.ask(name, *arguments, deadline=deadline)
        if code:
            raise Refusal(Code.NO_ANSWER, f"`{name} {' '.join(arguments)}` exited with {code}: {output}")

    async def ask(self, name: str, *arguments: str, deadline: float) -> tuple[int, str]:
        """The exit code, and the start of the output. At the deadline the program is left to finish."""
        program = await asyncio.to_thread(self.find, name)
        if not program:
            raise Refusal(Code.NOT_SUPPORTED, f"the host has no {name} in /usr/bin or /bin")
        command = [sys.executable, "-P", "-m", "hostengine.programs.host_tool", str(self._root), str(os.getpid())]
        command += [str(self._lock), program.folder, program.path, *arguments]
        try:
            # A pipe would end the program with the engine.
            with open(memfd.create_fixed(name, OUTPUT_BYTES), "rb") as output:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
                while process.poll() is None:
                    if time.monotonic() > deadline:
                        raise Refusal(Code.NO_ANSWER, f"the time is up, and `{name} {' '.join(arguments)}` still runs")
                    await asyncio.sleep(POLL_S)
                start = os.pread(output.fileno(), 400, 0).rstrip(b"\0")
                return process.returncode, " ".join(start.decode(errors="replace").split())
        except OSError as error:
            raise Refusal(Code.NO_ANSWER, f"cannot start {name}: {error}") from None
