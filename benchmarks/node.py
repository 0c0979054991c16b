"""What the rest of the node adds to the cost of its GPUs: `python -m benchmarks.node`."""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.host import engine_on_h100_node
from benchmarks.measures import cpu_ms_each_second, memory_mib, print_head, print_row, series_in

SECONDS = 60
NVML_ALONE = """
from hostengine import main
from hostengine.collectors.nvml import NvmlCollector

def add_nvml(engine, sysfs, driver, *others):
    engine.add_collector("nvml", lambda: NvmlCollector(engine, sysfs, driver))

main.add_collectors = add_nvml
main.main()
"""


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        whole = stack.enter_context(engine_on_h100_node(Path(folder, "whole")))
        gpus_alone = stack.enter_context(engine_on_h100_node(Path(folder, "gpus"), program=NVML_ALONE))
        engines = (whole, gpus_alone)
        processes = [engine.process for engine in engines]
        time.sleep(10)  # For the work of starting to end.
        print(dict(Counter(entity["kind"] for entity in whole.client.entities())))
        print("incidents:", [incident["id"] for incident in whole.client.incidents()])
        print_head("whole node", "GPUs alone")
        print_row("series", *(series_in(engine.scrape()) for engine in engines))
        print_row("CPU, ms a second", *cpu_ms_each_second(processes, SECONDS))
        print_row("memory, MiB resident", *map(memory_mib, processes))


if __name__ == "__main__":
    main()
