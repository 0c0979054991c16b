"""Loads CUDA's part of the driver from --driver-root. Whatever asks for these by name afterwards is given them."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress

from hostengine.libraries import NVML, find_library
from hostengine.worker.cuda import CannotRun

CUDA = "libcuda.so.1"
# libcuda opens its compilers by name when it needs them, and NCCL opens NVML. Not every driver has each.
COMPANIONS = (
    "libnvidia-gpucomp.so.{version}",
    "libnvidia-ptxjitcompiler.so.1",
    "libnvidia-nvvm.so.4",
    "libnvidia-nvvm70.so.4",
    NVML,
)


def load_driver(roots: Sequence[str]) -> None:
    """All come from the root that the driver process uses, as libraries of two versions do not work together."""
    root = next((root for root in roots if find_library([root], NVML)), None)
    cuda = find_library([root], CUDA) if root else None
    if not (root and cuda):
        raise CannotRun("no_cuda", f"{CUDA} was not found beside {NVML} under --driver-root {' or '.join(roots)}")
    version = cuda.rpartition(".so.")[2]
    for name in COMPANIONS:
        if path := find_library([root], name.format(version=version)):
            with suppress(OSError):  # Most tests need none of them, and one that does says so.
                ctypes.CDLL(path)
    try:
        ctypes.CDLL(cuda)
    except OSError as error:
        raise CannotRun("no_cuda", f"cannot load {CUDA}: {error}") from None
