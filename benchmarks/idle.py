"""The CPU of the engine's own process, beside the least that its bounds allow: `python -m benchmarks.idle`."""

import asyncio
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvloop

from benchmarks.host import engine_on_h100_node
from benchmarks.measures import cpu_ms_each_second, own_cpu_s, print_head, print_row
from hostengine.sim import machine

GPUS = 8
SECONDS = 60
READINGS = pickle.dumps([(gpu, {field: 1000.0 * field for field in range(22)}) for gpu in range(GPUS)])


def repeat(period_s, look):
    def serve():
        while True:
            time.sleep(period_s)
            look()

    threading.Thread(target=serve, daemon=True).start()


def listing(folder):
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries}


async def floor(root):
    """Only the wake-ups and the calls that the bounds ask for. It parses, judges and records nothing."""
    log = os.open(root / "dev/kmsg", os.O_RDONLY)
    links = str(root / "sys/bus/pci/drivers/nvidia")
    bus = str(root / "sys/bus/pci/devices")
    stored = [str(root), links, bus]  # For the state folder and its two databases.
    names = ("aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal")
    files = [str(path) for name in names for path in Path(bus).glob(f"*/{name}")]
    cache = {gpu: {} for gpu in range(GPUS)}

    def read_files():
        for path in files:
            file = os.open(path, os.O_RDONLY)
            os.read(file, 4096)
            os.close(file)

    def take_readings():
        for gpu, values in pickle.loads(os.read(0, len(READINGS))):
            cache[gpu].update(values)

    repeat(0.5, lambda: (listing(links), os.read(log, 8192)))
    repeat(1, lambda: [os.stat(path) for path in stored])
    repeat(2, lambda: listing(bus))
    repeat(5, read_files)
    asyncio.get_running_loop().add_reader(0, take_readings)
    await asyncio.Event().wait()


@contextmanager
def floor_on_h100_node(folder):
    _, root = machine.prepare(folder, "h100")
    with subprocess.Popen([sys.executable, "-m", "benchmarks.idle", root], stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            yield process
        finally:
            process.kill()


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        steady = stack.enter_context(engine_on_h100_node(Path(folder, "steady"), are_values_changing=False))
        changing = stack.enter_context(engine_on_h100_node(Path(folder, "changing"), are_values_changing=True))
        bare = stack.enter_context(floor_on_h100_node(Path(folder, "floor")))
        processes = (steady.process, changing.process, bare)
        time.sleep(10)  # For the work of starting to end.
        ms = cpu_ms_each_second(processes, SECONDS, lambda: bare.stdin.write(READINGS), lambda one: own_cpu_s(one.pid))
        print("incidents:", [incident["id"] for engine in (steady, changing) for incident in engine.client.incidents()])
        print_head("engine", "floor")
        print_row("CPU with steady values, ms a second", ms[0], ms[2])
        print_row("CPU with changing values, ms a second", ms[1], ms[2])


if __name__ == "__main__":
    if sys.argv[1:]:
        with suppress(KeyboardInterrupt):
            uvloop.run(floor(Path(sys.argv[1])))
    else:
        main()
