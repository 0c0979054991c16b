"""Starts the engine: claims its ports and its folder, puts the parts together, and runs until a signal."""

import asyncio
import errno
import logging
import logging.handlers
import os
import queue
import resource
import signal
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import uvloop

from dcgmi_py.locations import SIMULATED_HEADER, join_address
from hostengine.api.app import create_app
from hostengine.api.server import serve
from hostengine.engine import About, Engine
from hostengine.export.app import Exporter
from hostengine.hotplug.kmsg import KernelLog
from hostengine.hotplug.sysfs import Sysfs
from hostengine.modules import Modules
from hostengine.options import Address, Options, parse
from hostengine.sim import machine
from hostengine.store import StoreError
from hostengine.store.database import Database
from hostengine.store.folder import claim

log = logging.getLogger(__name__)

STOP_S = 4
LOG_BACKLOG = 10_000
PYTHON = (sys.executable, "-P", "-m")  # -P keeps the working folder out of the path of a process that runs as root.


class StartError(Exception):
    pass


def main() -> None:
    options = parse()
    logs = _start_logging(simulated=bool(options.simulate))
    try:
        uvloop.run(_run(options))
    except (StartError, StoreError, machine.SimulationError) as error:
        sys.exit(f"hostengine: {error}")
    finally:
        logs.stop()


async def _run(options: Options) -> None:
    # What can be refused comes first, so that an engine which does not start has written nothing.
    tls = _load_tls(options.tls_cert, options.tls_key) if options.tls_cert else None
    api_socket = _listen(options.listen, "--listen")
    metrics_socket = _listen(options.metrics_listen, "--metrics-listen")
    token = claim(options.state_dir)
    _raise_file_limit()
    stopping = _on_stop_signal()

    engine = _create_engine(options)
    modules = Modules(engine, options.actions_dir)
    exporter, api = Exporter(engine, modules, options.interval_s), create_app(engine, modules, token)
    headers = [(SIMULATED_HEADER.encode(), b"true")] if options.simulate else []
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run())
        await engine.started()
        await serve(api, api_socket, headers, tls)
        await serve(exporter, metrics_socket, headers)
        log.info("REST API on %s://%s", "https" if tls else "http", join_address(*options.listen))
        log.info("metrics on http://%s/metrics", join_address(*options.metrics_listen))
        await stopping.wait()
        log.info("stopping")
        await engine.stop()
        running.cancel()
    logging.getLogger("uvicorn").setLevel(logging.CRITICAL)  # It reports each open stream that is now cancelled.


def _create_engine(options: Options) -> Engine:
    folder, root, driver = options.state_dir, options.host_root, [*PYTHON, "hostengine.driver"]
    if options.simulate:
        folder, root = machine.prepare(options.state_dir, options.simulate)
        driver = [*PYTHON, "hostengine.sim.driver", str(root)]
        log.info("the GPUs are simulated: `hostengine-sim` changes them, and deleting %s starts afresh", folder)
    elif os.geteuid():
        log.info("not running as root: a field that needs root has the reason no_permission")
    about = About(os.environ.get("NODE_NAME") or socket.gethostname(), time.time(), bool(options.simulate))
    sysfs = Sysfs(root)
    try:
        sysfs.poll()
    except OSError as error:
        raise StartError(f"cannot read the host's sys/ and proc/: {error}") from None
    return Engine(about, Database(folder), sysfs, KernelLog(root), driver, options.expect_gpus)


def _listen(address: Address, flag: str) -> socket.socket:
    host, port = address
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        causes = {
            errno.EADDRINUSE: "the port is in use by another engine, DCGM or dcgm-exporter. To run beside them, "
            f"give this one its own ports, as in {flag} {join_address(host, port + 1)}",
            errno.EACCES: "a port below 1024 needs root",
        }
        cause = causes.get(getattr(error, "errno", 0), error)
        raise StartError(f"cannot listen on {join_address(host, port)}: {cause}") from None


def _load_tls(certificate: str, key: str | None) -> ssl.SSLContext:
    def refuse_passphrase() -> NoReturn:
        raise StartError(f"the key in {key} has a passphrase: give one without")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except OSError as error:
        cause = "they are not a PEM certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartError(f"cannot load --tls-cert {certificate} and --tls-key {key}: {cause}") from None
    return context


def _raise_file_limit() -> None:
    """Clients must not be able to use up the descriptors that sysfs and the driver process need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _on_stop_signal() -> asyncio.Event:
    stopping = asyncio.Event()
    deadline = threading.Timer(STOP_S, os._exit, [0])  # A write to a dead disk or log can block for good.
    deadline.daemon = True

    def stop() -> None:
        if not stopping.is_set():
            stopping.set()
            deadline.start()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    return stopping


def _start_logging(simulated: bool) -> logging.handlers.QueueListener:
    """Log through a thread, so that a stalled reader of stderr costs log lines and not monitoring."""
    records: queue.Queue[logging.LogRecord] = queue.Queue(LOG_BACKLOG)
    logging.raiseExceptions = False
    logging.basicConfig(
        level=logging.INFO,
        format=f"%(asctime)s %(levelname)s {'[simulated] ' * simulated}%(message)s",
        handlers=[logging.handlers.QueueHandler(records)],
    )
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # Below that, any client could fill the log.
    listener = logging.handlers.QueueListener(records, logging.StreamHandler())
    listener.start()
    return listener
