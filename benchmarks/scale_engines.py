"""For `benchmarks.scale`: whole engines side by side, which differ in the amount of one kind of work."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import host
from benchmarks.measures import cpu_ms_each_second, cpu_s, median_ms, memory_mib, series_in
from dcgmi_py import Client
from hostengine.core.fields import PUBLIC_FIELDS, Kind
from hostengine.sim.host import CONTROLLERS, CPUS
from hostengine.sim.pcie import Place
from hostengine.sim.ports import CONNECTX_7, SimulatedPort
from hostengine.sim.tree import Tree
from tests.harness import TEMP, until

GPUS = 8
THREADS = 112  # Of a socket.
SETTLE_S = 6
SECONDS = 15
BATCHED = [field for field in PUBLIC_FIELDS if field.kind is Kind.POLLED and field.source.startswith("NVML_FI_")]

IDLE = "CPU, ms a second"
SCRAPED = "when scraped each second"
MEMORY = "memory, MiB resident"
STEADY = (IDLE, SCRAPED, MEMORY)


class Load(NamedTuple):
    unit: str
    usual: int
    start: Callable  # Given a folder and a count, it is the context of a running engine.

    def compare(self, factors):
        counts = [self.usual * factor for factor in factors]
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            engines = [stack.enter_context(self.start(Path(folder, str(count)), count)) for count in counts]
            clients = [engine.client for engine in engines]
            processes = [engine.process for engine in engines]
            time.sleep(SETTLE_S)
            yield self.unit, *counts
            yield "series", *(series_in(engine.scrape()) for engine in engines)
            yield IDLE, *cpu_ms_each_second(processes, SECONDS)
            scrape = lambda: [engine.scrape() for engine in engines]  # noqa: E731
            yield SCRAPED, *cpu_ms_each_second(processes, SECONDS, scrape)
            yield MEMORY, *map(memory_mib, processes)
            yield "the node's health, CPU ms", *(cpu_ms_of(engine, Client.node_health) for engine in engines)
            yield "a watch is made and deleted, CPU ms", *(cpu_ms_of(engine, change) for engine in engines)
            yield "a detach and an attach, ms", *median_ms([partial(reattach, each) for each in clients], 3)


def cpu_ms_of(engine, action, runs=7):
    """The median of what the engine spends on it."""
    spent = []
    for _ in range(runs):
        before = cpu_s(engine.process)
        action(engine.client)
        spent.append(1000 * (cpu_s(engine.process) - before))
    return statistics.median(spent)


def watch(client, number=0):
    """Each has an interval of its own, since watches with the same one share a history."""
    return client.create_watch(0, [TEMP], interval_s=1 + number / 1000, max_age_s=60)["id"]


def change(client):
    client.delete_watch(watch(client))


def reattach(client):
    client.detach_driver()
    client.attach_driver()


def require_entities(engine, kind, count):
    until(lambda: sum(each["kind"] == kind for each in engine.client.entities()), count)


def with_gpus(folder, count):
    return host.engine_on(folder, count, is_hgx=True)


def add_ports(folder, count):
    """Each is behind a PCIe switch of its own, and so has two PCIe links."""
    ports = [SimulatedPort(Tree(folder / "host"), number) for number in range(count)]
    for number, port in enumerate(ports, 1):
        bridges = tuple(f"{number:04x}:0{bus}:00.0" for bus in range(3))
        port.add(CONNECTX_7, Place(f"{number:04x}:03:00.0", bridges, 0))
    return ports


def add_sockets(folder, count):
    """Each has a memory controller."""
    tree = Tree(folder / "host")
    tree.write(f"{CPUS}/online", f"0-{count * THREADS - 1}")
    for cpu in range(count * THREADS):
        tree.write(f"{CPUS}/cpu{cpu}/topology/physical_package_id", str(cpu // THREADS))
        for name in ("package_throttle_count", "package_throttle_total_time_ms"):
            tree.write(f"{CPUS}/cpu{cpu}/thermal_throttle/{name}", "0")
    for socket in range(count):
        for name, text in {"mc_name": f"Socket#{socket}", "size_mb": "1024", "ce_count": "0", "ue_count": "0"}.items():
            tree.write(f"{CONTROLLERS}/mc{socket}/{name}", text)


def add_policy(engine, number, gpus):
    """It is on a group of its own, which has a health watch."""
    group = engine.client.create_group(str(number), list(range(gpus)))["id"]
    conditions = {"health": "failure", "xid": True, "max_temperature_c": 60 + number / 10}
    engine.send("PUT", f"/v1/groups/{group}/health", json={"systems": ["all"]}).raise_for_status()
    engine.send("PUT", f"/v1/groups/{group}/policy", json={"conditions": conditions}).raise_for_status()


@contextmanager
def with_ports(folder, count):
    add_ports(folder, count)
    with host.engine_on(folder, GPUS) as engine:
        require_entities(engine, "port", count)
        require_entities(engine, "pci", 2 * count + GPUS)
        yield engine


@contextmanager
def with_sockets(folder, count):
    add_sockets(folder, count)
    with host.engine_on(folder, GPUS) as engine:
        require_entities(engine, "cpu", count)
        yield engine


@contextmanager
def with_sick_node(folder, count):
    """All kinds of entity grow together, under a policy, and each port has an incident."""
    ports = add_ports(folder, count)
    add_sockets(folder, count // 4)
    with with_gpus(folder, count) as engine:
        add_policy(engine, 0, count)
        for port in ports:
            port.down()
        incidents = engine.client.incidents
        until(lambda: sum(each["rule"] == "port_down" for each in incidents()), count, seconds=120, pause_s=1)
        yield engine


def with_fields(folder, count):
    counters = folder.with_suffix(".csv")
    counters.write_text("".join(f"{field.name}, gauge\n" for field in BATCHED[:count]))
    return host.engine_on(folder, GPUS, "-f", counters)


@contextmanager
def with_watches(folder, count):
    with host.engine_on(folder, GPUS) as engine:
        for number in range(count):
            watch(engine.client, number)
        yield engine


@contextmanager
def with_policies(folder, count):
    with host.engine_on(folder, GPUS) as engine:
        with ThreadPoolExecutor(10) as threads:  # Each waits for its first samples.
            list(threads.map(partial(add_policy, engine, gpus=GPUS), range(count)))
        yield engine


@contextmanager
def with_checks(folder, count):
    """Each has run once. What the engine does for them between their runs is measured."""
    checks = folder / "checks"
    for number in range(count):
        Tree(folder).install(f"checks/{number}", "echo fine")
    flags = ("--checks-dir", checks, "--checks-interval", 3600, "--checks-user", os.geteuid())
    with host.engine_on(folder, GPUS, *flags) as engine:
        until(lambda: len(engine.series("hostengine_check_status")), count, seconds=120, pause_s=1)
        yield engine


@contextmanager
def with_jobs(folder, count):
    """Each has a user of its own, and all GPUs."""
    with host.engine_on(folder, GPUS) as engine:
        for number in range(count):
            engine.send("POST", "/v1/jobs", json={"id": str(number), "user": 20_000 + number}).raise_for_status()
        yield engine


LOADS = {
    "gpus": Load("GPUs, with 18 NVLinks each", GPUS, with_gpus),
    "ports": Load("InfiniBand ports, with 2 PCIe links each", 8, with_ports),
    "cpus": Load(f"sockets, with {THREADS} threads each", 2, with_sockets),
    "node": Load("GPUs, and as many ports that are down", GPUS, with_sick_node),
    "fields": Load("exported fields", 8, with_fields),
    "watches": Load("watches", 100, with_watches),
    "policies": Load("policies and health watches", 10, with_policies),
    "checks": Load("checks", 10, with_checks),
    "jobs": Load("running jobs", 25, with_jobs),
}
