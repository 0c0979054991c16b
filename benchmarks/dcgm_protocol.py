"""The latest 26 fields of 8 GPUs, over DCGM's protocol and over REST: `python -m benchmarks.dcgm_protocol`."""

import http.client
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import host
from benchmarks.measures import cpu_s, elapsed_s, print_head, print_row
from tests.dcgm.value_client import GPU, ValueClient, entries_in

GPUS = 8
ROUNDS = 10
READS = 20  # In each round.
PAUSE_S = 0.02  # The engine slows down readers that never pause.
# Those from which libdcgm builds a GPU's attributes.
FIELDS = [158, 159, 164, 160, 163, 162, 161, 130, 54, 85, 82, 51, 50, 53, 57, 58, 59, 90, 250, 252, 251, 1, 500]
FIELDS += [66, 67, 74]
QUERY = "fields=" + ",".join(map(str, FIELDS))


def over_dcgm(client, is_live):
    assert client.ask_latest([(GPU, gpu) for gpu in range(GPUS)], FIELDS, is_live) == 0


def live_over_rest(connection):
    for gpu in range(GPUS):
        connection.request("GET", f"/v1/gpus/{gpu}/readings?{QUERY}")
        assert connection.getresponse().read().count(b'"field"') == len(FIELDS)


def cached_over_rest(address):
    """REST gives the cache's latest values as the first round of a stream."""
    connection = http.client.HTTPConnection(address)
    connection.request("GET", f"/v1/samples/stream?{QUERY}")
    first = next(line for line in connection.getresponse() if line.startswith(b"data:"))
    assert first.count(b'"field"') == GPUS * len(FIELDS)
    connection.close()


def compare(name, engine, reads):
    """The two take turns, so that a slow moment falls on both alike. Returns whether DCGM's costs no more."""
    cpu_ms = [0, 0]
    wall_ms = [0, 0]
    for _ in range(ROUNDS):
        for index, read in enumerate(reads):
            before_s = cpu_s(engine.process)
            for _ in range(READS):
                wall_ms[index] += 1000 * elapsed_s(read) / (ROUNDS * READS)
                time.sleep(PAUSE_S)
            cpu_ms[index] += 1000 * (cpu_s(engine.process) - before_s) / (ROUNDS * READS)
    print_row(f"{name}: the engine's CPU, ms a read", *cpu_ms)
    print_row(f"{name}: time until the answer, ms", *wall_ms)
    return cpu_ms[0] <= cpu_ms[1] and wall_ms[0] <= wall_ms[1]


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        host.engine_on(Path(folder), GPUS) as engine,
        ValueClient(engine.address) as client,
    ):
        engine.client.create_watch(0, fields=FIELDS, interval_s=1, max_age_s=1)
        over_dcgm(client, is_live=False)
        entries = entries_in(client.buffer)
        assert [each.status for each in entries] == [0] * GPUS * len(FIELDS)
        print_head("DCGM", "REST")
        cached = partial(over_dcgm, client, False), partial(cached_over_rest, engine.address)
        live = partial(over_dcgm, client, True), partial(live_over_rest, http.client.HTTPConnection(engine.address))
        results = [compare("Cached", engine, cached), compare("Live", engine, live)]
    if not all(results):
        sys.exit("DCGM's protocol costs more than REST")


if __name__ == "__main__":
    main()
