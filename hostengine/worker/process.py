"""Reads one order from stdin, runs that test, writes a line of JSON for all it finds, and exits."""

import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from hostengine.core.messages import ROOT_FLAG
from hostengine.parent import die_with_parent
from hostengine.worker import TESTS
from hostengine.worker.catalogue import Bench, Faulty, Team
from hostengine.worker.cuda import CannotRun, Cuda
from hostengine.worker.driver_root import load_driver

CUDA_ERRORS = ("CUDARuntimeError", "CUDADriverError", "CUBLASError")
# Uncorrectable ECC and NVLink errors. Any other status that comes before the first result may be the installation's.
HARDWARE_STATUSES = (214, 220)
UNFIT = ("NOT_INITIALIZED", "ARCH_MISMATCH", "NOT_SUPPORTED", "NO_BINARY")  # The libraries do not suit this GPU.


def serve() -> NoReturn:
    die_with_parent()
    order = json.loads(sys.stdin.readline())
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NCCL and CUDA print there.

    lock = threading.Lock()

    def report(**message: object) -> None:
        with lock:
            print(json.dumps(message), file=channel, flush=True)

    if os.getppid() == order["parent"]:  # If not, the engine died before `die_with_parent` took effect.
        _run(order, report)
        report(is_done=True)
    os._exit(0)  # The driver frees everything. A normal exit can hang on a GPU that has just failed.


def _run(order: dict[str, Any], report: Callable[..., None]) -> None:
    has_worked = False
    try:
        # This puts host buffers on the GPU's own NUMA node. One on another node would look like a slow link.
        if cpus := os.sched_getaffinity(0) & set(order["cpus"] or ()):
            os.sched_setaffinity(0, cpus)
        roots = [word.removeprefix(ROOT_FLAG) for word in sys.argv if word.startswith(ROOT_FLAG)]
        if roots:
            load_driver(roots)
        gpu = Cuda(order["uuid"], order["bus_id"], order["peers"], lambda: report(has_loaded=True))
        _try_out(gpu)
        has_worked = True
        report(has_worked=True)
        if load := TESTS[order["test"]].load:
            team = Team(*order["team"]) if order["team"] else None
            load(Bench(gpu, order["settings"], team, report))
        report(is_whole=True)
    except (CannotRun, Faulty) as error:
        report(finding=error.args[0], message=error.args[1])
    except Exception as error:
        report(finding=_kind_of(error, has_worked), message=f"{type(error).__name__}: {str(error).strip()[-300:]}")


def _try_out(gpu: Cuda) -> None:
    """A first kernel shows whether CUDA works here at all: it needs a context, a compiler and an answer."""
    gpu.seconds(lambda: gpu.xp.arange(1024, dtype="uint64"))


def _kind_of(error: Exception, has_worked: bool) -> str:
    name = type(error).__name__
    status = getattr(error, "status", None)
    if isinstance(error, MemoryError) or "ALLOC" in str(error).upper() or "OUT_OF_MEMORY" in str(error):
        return "no_memory"
    if any(word in str(error) for word in UNFIT):
        return "no_cuda"
    if name in CUDA_ERRORS and (has_worked or status in HARDWARE_STATUSES):
        return "cuda_error"
    if name == "NcclError":
        return "team"
    return "worker" if has_worked else "no_cuda"
