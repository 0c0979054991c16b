"""Whether `diag` and `mndiag` have what they need. Nothing is imported, since CuPy would load the driver."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec

from dcgmi_py.doctor import driver
from dcgmi_py.doctor.findings import Finding, Verdict, all_of
from dcgmi_py.doctor.host import Host


def check(host: Host) -> Iterator[Finding]:
    if host.is_simulated:
        cuda = nccl = Verdict(True, "CUDA is simulated")
    else:
        cuda = all_of(driver.library(host, "libcuda.so.1"), _package("cupy", "diag"))
        nccl = Verdict(True, "NCCL is installed") if host.library("libnccl.so.2") else _package("nvidia.nccl", "mndiag")
    launchers = (os.environ.get("DCGM_MNDIAG_MPIRUN_PATH", "mpirun"), "srun")
    launcher = Verdict(True, "a launcher is on PATH")
    if not any(map(shutil.which, launchers)):
        launcher = Verdict(False, f"neither {' nor '.join(launchers)} is on PATH", "Install Open MPI")
    many = all_of(cuda, nccl, _package("mpi4py", "mndiag"), launcher)
    for command, verdict, parts in (
        ("diag", cuda, "libcuda and CuPy"),
        ("mndiag", many, "NCCL, mpi4py and a launcher"),
    ):
        if verdict.answer:
            yield Finding("diagnostics", "ok", f"{command} has {parts}" + " (CUDA is simulated)" * host.is_simulated)
        else:
            yield verdict.finding("diagnostics", f"for {command}, ", "warning")


def _package(name: str, extra: str) -> Verdict:
    parent = name.partition(".")[0]
    if find_spec(parent) and find_spec(name):
        return Verdict(True, f"{name} is installed")
    return Verdict(False, f"this Python has no {name}", f"Install hostengine with its extra `{extra}`")
