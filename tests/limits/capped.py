"""Runs a command or a function under caps on memory and CPU time. It is forked, which spares it the imports."""

import multiprocessing
import os
import resource
import sys
from importlib import import_module

import psutil

from dcgmi_py import bounded

MAINS = {"hostengine": "hostengine.main", "dcgmi_py": "dcgmi_py.main"}
MEMORY_BYTES = 256 * 2**20  # Beyond what the imports take.
CPU_S = 20

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *MAINS.values(), "dcgmi_py.commands.doctor", "tests.limits.test_readers"])


def run_capped(work, folder, stdin=os.devnull, pipe_s=bounded.PIPE_S):
    """Its exit code, and all that it printed. Programs in `folder`/bin come before the machine's.

    `work` is a command line, or a function whose exception is printed as a command would print it.
    """
    process = _FORKS.Process(target=_run, args=(work, folder, stdin, pipe_s))
    process.start()
    try:
        process.join(120)
        assert not process.is_alive(), f"{work} hangs"
    finally:
        process.kill()
    return process.exitcode, (folder / "printed").read_text()


def _run(work, folder, stdin, pipe_s):
    printed = os.open(folder / "printed", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(os.open(stdin, os.O_RDONLY | os.O_NONBLOCK), 0)
    os.dup2(printed, 1)
    os.dup2(printed, 2)
    os.chdir(folder)
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    bounded.PIPE_S = pipe_s
    memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    if isinstance(work, str):
        sys.argv = work.split()
        import_module(MAINS[sys.argv[0]]).main()
        return
    try:
        work()
    except Exception as error:
        sys.exit(str(error))
