"""`hostengine-sim fleet`: several simulated engines on loopback, of which one gets a fault."""

import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from dcgmi_py import Client, Unreachable
from dcgmi_py.locations import default_state_dir
from hostengine.parent import die_with_parent
from hostengine.sim import SimulationError
from hostengine.sim.machine import CURRENT, Machine

MOST_NODES = 64
START_S = 300
COOL_C = 55
HOT_C = 82  # Under the limit of heat, so that the XID is the first incident.
FALLEN_OFF_THE_BUS = 79


def run(state_dir: Path, count: int, first_port: int, preset: str, fault_after_s: int) -> None:
    """Until a signal comes. Each start has new machines."""
    if not 1 <= count <= MOST_NODES or not 1024 <= first_port <= 65_536 - 2 * count:
        raise SimulationError(f"--nodes is from 1 to {MOST_NODES}, and each needs two ports between 1024 and 65535")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    token = _shared_token(state_dir)
    ports = range(first_port, first_port + count)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleet-", dir=state_dir)))
        engines: dict[int, subprocess.Popen[bytes]] = {}
        stack.callback(_stop, engines)
        _say(f"starting {count} nodes, whose state folders are {folder}/PORT")
        for port in ports:
            engines[port] = _start(folder / str(port), port, port + count, preset, token)
        for port, engine in engines.items():
            _await_gpus(engine, port, folder / str(port))
        is_default = state_dir == Path(default_state_dir(simulated=True))
        token_flag = "" if is_default else f" --token-file {state_dir / 'token'}"
        _say(f"all are up. Try: dcgmi_py fleet status --hosts '127.0.0.1:[{ports[0]}-{ports[-1]}]'{token_flag}")
        _say(f"a GPU of one node now heats up, and fails in {fault_after_s} s")
        _break_a_gpu(Machine((folder / str(random.choice(ports)) / CURRENT).resolve()), fault_after_s)
        _say("it has failed: find it. Ctrl-C ends the fleet")
        signal.pause()


def _say(text: str) -> None:
    print(f"simulated: {text}", flush=True)


def _shared_token(state_dir: Path) -> str:
    """That of the simulator's state folder, where `dcgmi_py` looks for one."""
    state_dir.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        _write_token(state_dir, secrets.token_urlsafe(32))
    return (state_dir / "token").read_text()


def _write_token(folder: Path, token: str) -> None:
    with open(folder / "token", "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(token)


def _start(folder: Path, port: int, metrics_port: int, preset: str, token: str) -> subprocess.Popen[bytes]:
    folder.mkdir(0o700)
    _write_token(folder, token)
    words = [sys.executable, "-P", "-m", "hostengine", f"--simulate={preset}", f"--state-dir={folder}"]
    words += [f"--listen=127.0.0.1:{port}", f"--metrics-listen=127.0.0.1:{metrics_port}"]
    with (folder / "engine.log").open("w") as log:
        environment = os.environ | {"NODE_NAME": f"node{port}"}
        return subprocess.Popen(words, stderr=log, env=environment, preexec_fn=die_with_parent)


def _await_gpus(engine: subprocess.Popen[bytes], port: int, folder: Path) -> None:
    deadline = time.monotonic() + START_S
    client = Client(f"127.0.0.1:{port}")
    while engine.poll() is None and time.monotonic() < deadline:
        with suppress(Unreachable):
            # An engine makes its machine once it has the port, so this is no answer of another fleet.
            if (folder / CURRENT).exists() and client.driver()["state"] == "attached":
                client.node_health()  # An engine prepares its routes at their first use, which is slow when all do it.
                return
        time.sleep(0.2)
    last_line = (folder / "engine.log").read_text().strip().rpartition("\n")[2]
    raise SimulationError(f"the node on port {port} did not start: {last_line}")


def _break_a_gpu(machine: Machine, after_s: int) -> None:
    slot = random.choice(machine.world.cards).slot
    for second in range(after_s):
        machine.set_value(slot, "temperature", COOL_C + (HOT_C - COOL_C) * (second + 1) // after_s)
        time.sleep(1)
    machine.raise_xid(slot, FALLEN_OFF_THE_BUS)


def _stop(engines: dict[int, subprocess.Popen[bytes]]) -> None:
    for engine in engines.values():
        engine.terminate()
    for engine in engines.values():
        engine.wait()
