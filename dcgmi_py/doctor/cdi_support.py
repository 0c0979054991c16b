"""The CDI versions that a runtime takes, read from its program.

Its release would not tell, since distributions build it with their own copy of the CDI library. A Go program keeps the
names of its functions even when stripped, and that library has one function for each version that it knows.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from dcgmi_py.doctor.cdi_format import OLDEST, Version
from dcgmi_py.doctor.host import HostFiles

PROGRAM_BYTES = 256 * 2**20
NO_CDI = (0, 0, 0)
NAMES = {"dockerd": "Docker", "podman": "Podman", "crio": "CRI-O"}
# What the first release with CDI took. Podman's had a draft of the library, which knew no versions.
FIRST = {"dockerd": (0, 6, 0), "containerd": (0, 5, 0), "k3s": (0, 5, 0), "nvidia-container-runtime": (0, 5, 0)}
GO_PROGRAM = b"\xff Go buildinf:"
LIBRARY = b"container-device-interface/"


class Support(NamedTuple):
    runtime: str
    at_least: Version
    at_most: Version | None

    def takes(self, version: Version) -> bool | None:
        if version <= self.at_least:
            return True
        if self.at_most and version > self.at_most:
            return False
        return None


def of_program(host: HostFiles, program: str) -> Support:
    runtime = NAMES.get(program, program)
    path = host.program(program)
    code = b""
    # k3s only unpacks its runtime, and a link under another name leads to a launcher, such as snap.
    if path and path.name == program and program != "k3s":
        with suppress(OSError):
            if path.stat().st_size <= PROGRAM_BYTES:
                code = path.read_bytes()
    checks = re.findall(LIBRARY + rb"(?:pkg/cdi|specs-go)\.requiresV([0-9])([0-9]{1,2})([0-9])", code)
    if checks:
        newest = max(tuple(map(int, digits)) for digits in checks)
        return Support(runtime, newest, newest)
    # Those functions came with the library's release 0.5.4, and this method with 0.5.0.
    if LIBRARY + b"pkg/cdi.(*DeviceNode).fillMissingInfo" in code:
        return Support(runtime, (0, 5, 0), (0, 5, 0))
    if LIBRARY + b"pkg/cdi." in code:
        return Support(runtime, OLDEST, (0, 4, 0))
    if GO_PROGRAM in code and LIBRARY not in code:
        return Support(runtime, NO_CDI, NO_CDI)
    return Support(runtime, FIRST.get(program, NO_CDI), None)
