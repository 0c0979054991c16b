"""The engine beside nvitop-exporter, on the same 8 GPUs, each sampled every second: `python -m benchmarks.cost`."""

import compileall
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from benchmarks import host
from benchmarks.measures import cpu_ms_each_second, median_ms, memory_mib, print_head, print_row, series_in
from tests import namespaces
from tests.harness import PROJECT, command, free_address, run, until

GPUS = 8
SECONDS = 60


def scrape(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, headers={"Accept-Encoding": "identity"}, trust_env=False).text
    return ""


def scrapes_each_second(url):
    report = run(["wrk", "--threads=1", "--connections=8", "--duration=5", url]).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec: +([\d.]+)", report)[1])


@contextmanager
def peer_on(folder, is_hgx=False, pids=(), interval_s=1):
    address, _, port = free_address().partition(":")
    words = [command("nvitop-exporter"), "--bind-address", address, "--port", port, "--interval", str(interval_s)]
    url = f"http://{address}:{port}/metrics"
    with subprocess.Popen(words, env=host.build(folder, GPUS, is_hgx, pids), stderr=subprocess.DEVNULL) as peer:
        try:
            until(lambda: len(re.findall(r"^gpu_temperature_C\{.* 34", scrape(url), re.MULTILINE)), GPUS)
            yield peer, url
        finally:
            peer.kill()


def compare(engine, peer, peer_url):
    processes = (engine.process, peer)
    urls = (f"{engine.metrics_url}/metrics", peer_url)
    print_head("engine", "peer")
    print_row("series", *(series_in(scrape(url)) for url in urls))
    time.sleep(5)  # For the work of starting to end.
    print_row("CPU, ms a second", *cpu_ms_each_second(processes, SECONDS))
    scrape_both = lambda: [scrape(url) for url in urls]  # noqa: E731
    print_row("CPU when scraped each second", *cpu_ms_each_second(processes, SECONDS // 3, scrape_both))
    print_row("memory, MiB resident", *map(memory_mib, processes))
    print_row("scrapes a second", *map(scrapes_each_second, urls))
    commands = engine.cli_command("discovery", "-l"), [sys.executable, "-c", "import argparse, http.client, json"]
    print_row("discovery -l beside a bare Python, ms", *median_ms([partial(run, words) for words in commands], 51))


def main():
    for package in ("hostengine", "dcgmi_py"):  # As pip does, or PYTHONDONTWRITEBYTECODE would slow each start.
        compileall.compile_dir(PROJECT / package, quiet=1)
    namespaces.enter()  # The peer probes the network at its start, so it gets one that has only loopback.
    with (
        tempfile.TemporaryDirectory() as folder,
        host.engine_on(Path(folder, "engine"), GPUS) as engine,
        peer_on(Path(folder, "peer")) as peer,
    ):
        compare(engine, *peer)


if __name__ == "__main__":
    main()
