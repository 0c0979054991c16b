"""A host whose GPUs never change, with a compiled NVML: the simulator's own Python would outweigh what is measured."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pynvml

from tests.harness import Engine, until


def build(root, gpus):
    """Returns the environment in which a program sees these GPUs."""
    files = {"sys/module/nvidia/initstate": "live", "sys/module/nvidia/version": "580.95.05", "dev/kmsg": ""}
    for address in (f"0000:{bus:02x}:00.0" for bus in range(1, gpus + 1)):
        files[f"sys/bus/pci/devices/{address}/vendor"] = "0x10de"
        files[f"sys/bus/pci/devices/{address}/class"] = "0x030200"
        files[f"sys/bus/pci/drivers/nvidia/{address}"] = files[f"proc/driver/nvidia/gpus/{address}"] = ""
    symbols = set(re.findall(r'GetFunctionPointer\("(\w+)"', Path(pynvml.__file__).read_text()))
    files["others.c"] = "".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in symbols)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    sources = Path(__file__).with_name("nvml.c"), root / "others.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DGPUS={gpus}", *sources, "-o", root / "libnvidia-ml.so.1"], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(root)}


@contextmanager
def engine_on(folder, gpus, *flags):
    """An engine that samples each second, once every GPU reports."""
    env = build(folder / "host", gpus)
    engine = Engine(folder, "--host-root", folder / "host", "-c", 1000, *flags, preset=None).start(env=env)
    try:
        until(engine.states, dict.fromkeys(range(gpus), "ok"))
        yield engine
    finally:
        engine.stop()
