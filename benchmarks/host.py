"""A host whose GPUs never change, with a compiled NVML: the simulator's own Python would outweigh what is measured."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pynvml

from hostengine.sim import machine
from tests.harness import Engine, until

NVML = Path(__file__).with_name("nvml.c")
H100_GPUS = 8


def build(root, gpus, is_hgx=False, pids=()):
    """Returns the environment in which a program sees these GPUs. On an HGX board they have NVLinks and a fabric.

    The processes of `pids` are spread evenly over them.
    """
    files = {"sys/module/nvidia/initstate": "live", "sys/module/nvidia/version": "580.95.05", "dev/kmsg": ""}
    for address in (f"0000:{bus:02x}:00.0" for bus in range(1, gpus + 1)):
        files[f"sys/bus/pci/devices/{address}/vendor"] = "0x10de"
        files[f"sys/bus/pci/devices/{address}/class"] = "0x030200"
        files[f"sys/bus/pci/drivers/nvidia/{address}"] = files[f"proc/driver/nvidia/gpus/{address}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for pid in pids:
        (root / f"proc/{pid}").symlink_to(f"/proc/{pid}")
    return compile_nvml(root, gpus, is_hgx, pids=pids)


def compile_nvml(folder, gpus, is_hgx, pids=(), are_values_changing=False, source=NVML):
    """Returns the environment that loads it."""
    symbols = set(re.findall(r'GetFunctionPointer\("(\w+)"', Path(pynvml.__file__).read_text()))
    unsupported = (f"__attribute__((weak)) int {name}(void) {{ spend(__func__, 1); return 3; }}\n" for name in symbols)
    (folder / "others.c").write_text("void spend(const char *function, int times);\n" + "".join(unsupported))
    sources = source, Path(__file__).with_name("latency.c"), folder / "others.c"
    defines = [f"-DGPUS={gpus}", "-DHGX"] if is_hgx else [f"-DGPUS={gpus}"]
    if pids:
        defines.append(f"-DPIDS={{{','.join(map(str, pids))}}}")
    if are_values_changing:
        defines.append("-DCHANGING")
    subprocess.run(["cc", "-shared", "-fPIC", *defines, *sources, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def engine_on(folder, gpus, *flags, is_hgx=False, pids=(), program=None):
    env = build(folder / "host", gpus, is_hgx, pids)
    return _running(folder, folder / "host", env, gpus, flags, program)


def engine_on_h100_node(folder, are_values_changing=False, program=None):
    """The simulator's sysfs, with the compiled NVML."""
    _, root = machine.prepare(folder / "machine", "h100")
    env = compile_nvml(folder, H100_GPUS, is_hgx=True, are_values_changing=are_values_changing)
    return _running(folder, root, env, H100_GPUS, (), program)


@contextmanager
def _running(folder, root, env, gpus, flags, program):
    """An engine that samples each second, once every GPU reports. `program` is Python to run in its command's place."""
    engine = Engine(folder, "--host-root", root, "-c", 1000, *flags, preset=None)
    if program:
        engine.command[:1] = [sys.executable, "-c", program]
    engine.start(env=env)
    try:
        until(engine.states, dict.fromkeys(range(gpus), "ok"))
        yield engine
    finally:
        engine.stop()
