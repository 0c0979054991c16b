"""A host whose GPUs never change, with a compiled NVML: the simulator's own Python would outweigh what is measured."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pynvml

from tests.harness import Engine, until

NVML = Path(__file__).with_name("nvml.c")


def build(root, gpus, is_hgx=False):
    """Returns the environment in which a program sees these GPUs. On an HGX board they have NVLinks and a fabric."""
    files = {"sys/module/nvidia/initstate": "live", "sys/module/nvidia/version": "580.95.05", "dev/kmsg": ""}
    for address in (f"0000:{bus:02x}:00.0" for bus in range(1, gpus + 1)):
        files[f"sys/bus/pci/devices/{address}/vendor"] = "0x10de"
        files[f"sys/bus/pci/devices/{address}/class"] = "0x030200"
        files[f"sys/bus/pci/drivers/nvidia/{address}"] = files[f"proc/driver/nvidia/gpus/{address}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return compile_nvml(root, gpus, is_hgx)


def compile_nvml(folder, gpus, is_hgx, source=NVML):
    """Returns the environment that loads it."""
    symbols = set(re.findall(r'GetFunctionPointer\("(\w+)"', Path(pynvml.__file__).read_text()))
    unsupported = (f"__attribute__((weak)) int {name}(void) {{ spend(__func__, 1); return 3; }}\n" for name in symbols)
    (folder / "others.c").write_text("void spend(const char *function, int times);\n" + "".join(unsupported))
    sources = source, Path(__file__).with_name("latency.c"), folder / "others.c"
    defines = [f"-DGPUS={gpus}", "-DHGX"] if is_hgx else [f"-DGPUS={gpus}"]
    subprocess.run(["cc", "-shared", "-fPIC", *defines, *sources, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@contextmanager
def engine_on(folder, gpus, *flags, is_hgx=False):
    """An engine that samples each second, once every GPU reports."""
    env = build(folder / "host", gpus, is_hgx)
    engine = Engine(folder, "--host-root", folder / "host", "-c", 1000, *flags, preset=None).start(env=env)
    try:
        until(engine.states, dict.fromkeys(range(gpus), "ok"))
        yield engine
    finally:
        engine.stop()
