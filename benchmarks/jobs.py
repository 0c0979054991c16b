"""What 256 running jobs on 8 scripted GPUs cost the event loop: `python -m benchmarks.jobs`."""

import time
from unittest.mock import patch

from benchmarks.measures import print_head, print_row
from hostengine.modules.jobs import records
from tests.core.job_bench import JobsBench

JOBS = 256
SECONDS = records.STORE_S  # So that each run has one store.


def cpu_ms_each_second(jobs):
    bench = JobsBench(gpus=8).start(*map(str, range(jobs))).seconds(3)
    began = time.process_time()
    bench.seconds(SECONDS)
    return 1000 * (time.process_time() - began) / SECONDS


def main():
    shared = cpu_ms_each_second(JOBS)
    with patch.object(records, "settle"), patch.object(records, "SPARE_TALLIES", JOBS):
        unshared = cpu_ms_each_second(JOBS)
    print_head("value", "reference")
    print_row("CPU ms a second, against adding up for each job", shared, unshared)
    print_row("CPU ms a second, against one job", shared, cpu_ms_each_second(1))


if __name__ == "__main__":
    main()
