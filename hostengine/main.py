"""Starts the engine: claims its ports and its folder, puts the parts together, and runs until a signal."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from dcgmi_py.locations import SIMULATED_HEADER, is_loopback, join_address
from hostengine.api.app import create_app
from hostengine.api.server import serve
from hostengine.collectors.ports import PORTS
from hostengine.collectors.start import add_collectors
from hostengine.core.messages import ROOT_FLAG
from hostengine.daemon import StartError
from hostengine.daemon.dcgm import NO_REST, DcgmLoader, for_loopback_only
from hostengine.daemon.local import LocalSocket
from hostengine.daemon.logs import start_logging
from hostengine.daemon.ports import MetricsPort, listen, load_tls, load_web_config
from hostengine.daemon.reload import Reloader
from hostengine.daemon.scheduler import create_scheduler
from hostengine.daemon.systemd import Systemd
from hostengine.engine import About, Engine
from hostengine.export import ExportError, counters
from hostengine.export.arrivals import ARRIVALS
from hostengine.export.page import Page
from hostengine.hotplug.sysfs import Sysfs
from hostengine.modules import TABLES, Commands, Modules
from hostengine.options import Options, parse
from hostengine.services import Services
from hostengine.sim import SimulationError
from hostengine.store import StoreError
from hostengine.store.database import Database
from hostengine.store.folder import Folder

log = logging.getLogger(__name__)

STOP_S = 4
SETTINGS_S = 45  # Half of the time that systemd gives a start.
DCGM_COUNTERS = "/etc/dcgm-exporter/default-counters.csv"
PYTHON = (sys.executable, "-P", "-m")  # -P keeps the working folder out of the path of a process that runs as root.


def main() -> None:
    options = parse()
    if options.only_checks:
        _check(options)
        return
    if name := os.environ.pop("HOSTENGINE_NAME", None):  # For scripts that look for DCGM's process.
        with suppress(OSError):
            Path("/proc/self/comm").write_text(name)
    logs = start_logging(bool(options.simulate), options.log_as_json, options.debug)
    try:
        uvloop.run(_run(options))
    except (StartError, StoreError, ExportError, SimulationError) as error:
        sys.exit(f"hostengine: {error}")
    finally:
        logs.stop()


def _check(options: Options) -> None:
    """Reads the files that a start would read."""
    export = options.export
    try:
        if not export.inline_counters:
            counters.load(export.counters or counters.DEFAULT_FILE)
        if export.web_config:
            load_web_config(export.web_config)
        if options.tls_cert:
            load_tls(options.tls_cert, options.tls_key, options.tls_admin_ca)
    except (StartError, ExportError) as error:
        sys.exit(f"hostengine: {error}")
    for notice in (*export.notices, *options.config.notices):
        print(f"hostengine: {notice}", file=sys.stderr)
    print(f"{options.config_path or 'The command line'} is valid.")


async def _run(options: Options) -> None:
    # What can be refused comes first, so that an engine which does not start has written nothing.
    systemd = Systemd()
    export = options.export
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    for notice in export.notices:
        log.warning("%s", notice)
    chosen = export.inline_counters or counters.load(export.counters or counters.DEFAULT_FILE)
    tls = load_tls(options.tls_cert, options.tls_key, options.tls_admin_ca) if options.tls_cert else None
    api_socket = None if options.dcgm.shares_port else listen(options.listen, "--listen")
    dcgm_socket = listen(options.dcgm.listen, "--dcgm-listen") if options.dcgm.listen else None
    metrics_socket, metrics_address = _metrics_socket(options, systemd)
    metrics = MetricsPort(metrics_socket, export.web_config)
    local_socket = LocalSocket()
    if options.socket:
        local_socket.listen(options.socket)
    state = Folder(options.state_dir)
    if options.default_socket:
        local_socket.listen_if_possible(options.default_socket)
    _raise_file_limit()
    stopping = _on_stop_signal()
    if not (export.counters or export.inline_counters or export.config_map) and os.path.exists(DCGM_COUNTERS):
        log.info("the built-in counters are used: give -f %s for dcgm-exporter's file", DCGM_COUNTERS)

    engine, root = _create_engine(options, state, local_socket.path)
    commands = Commands((*PYTHON, "hostengine.worker", *_root_flags(options)), (*PYTHON, "hostengine.hotplug.write"))
    if options.simulate:
        commands = Commands((*PYTHON, "hostengine.sim.worker", str(root)), (*PYTHON, "hostengine.sim.write"))
    scheduler = create_scheduler(options, root)
    modules = Modules(engine, options.actions_dir, root, commands, scheduler)
    modules.reservations.quota = options.reservation_quota
    reloader = Reloader(engine, modules, options)
    page = Page(engine, modules, export, chosen, root)
    services = Services(engine, modules)
    dcgm = DcgmLoader(services, options.dcgm.trusted, engine.dcgm_refusals).load if options.dcgm.is_on else None
    api = create_app(services, state.token, engine.about.simulated)
    headers = [(SIMULATED_HEADER.encode(), b"true")] if options.simulate else []
    gc.freeze()  # All of this stays, and a full collection that walked it would hold up the loop.
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(engine.run()), tasks.create_task(systemd.feed_watchdog())]
        await engine.started()
        if api_socket:
            serve(api, api_socket, headers, tls, dcgm)
        if dcgm_socket:
            serve(for_loopback_only(api) if options.dcgm.shares_port else NO_REST, dcgm_socket, headers, dcgm=dcgm)
        local_socket.serve(partial(serve, api, headers=headers, dcgm=dcgm))
        metrics.open(engine, page, headers)
        for source in page.sources:
            source.start()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, page, reloader)
        log.info("REST API on %s://%s", "https" if tls else "http", join_address(*options.listen))
        log.info("metrics on %s://%s/metrics", "https" if metrics.config.tls else "http", metrics_address)
        _log_dcgm(options)
        running.append(tasks.create_task(_notify_ready(systemd, modules)))
        await stopping.wait()
        systemd.notify("STOPPING=1")
        log.info("stopping")
        await asyncio.gather(engine.stop(), modules.ledger.save(), modules.recorder.save())
        if scheduler:
            await scheduler.close()
        local_socket.close()
        for task in running:
            task.cancel()


async def _notify_ready(systemd: Systemd, modules: Modules) -> None:
    """The units that are ordered after this one, such as slurmd, find the declared settings made."""
    await modules.settings.wait(SETTINGS_S)
    systemd.notify("READY=1")


def _log_dcgm(options: Options) -> None:
    dcgm = options.dcgm
    if dcgm.listen:
        log.info("DCGM's protocol on %s, in the clear", join_address(*dcgm.listen))
    elif dcgm.is_on and options.tls_cert:
        log.info("a port with TLS does not serve DCGM's protocol: its clients need the socket, or --dcgm-listen")
    if dcgm.trusted:
        networks = ", ".join(map(str, dcgm.trusted))
        log.warning("over DCGM's protocol, anyone at %s may change the GPUs, the driver and policies", networks)


def _reload(page: Page, reloader: Reloader) -> None:
    page.reload()
    reloader.reload()


def _metrics_socket(options: Options, systemd: Systemd) -> tuple[socket.socket, str]:
    """With its address."""
    if options.export.uses_systemd_socket:
        if passed := systemd.passed_socket():
            host, port = passed.getsockname()[:2]
            if options.simulate and not is_loopback(host):
                raise StartError(f"a simulated engine listens on loopback only, and systemd's socket is on {host}")
            return passed, join_address(host, port)
        log.warning("--web-systemd-socket has no effect: systemd passed no socket")
    return listen(options.metrics_listen, "--metrics-listen"), join_address(*options.metrics_listen)


def _create_engine(options: Options, state: Folder, socket_path: str | None) -> tuple[Engine, Path]:
    folder = options.state_dir
    root = options.host_root
    driver = [*PYTHON, "hostengine.driver"]
    if options.simulate:
        from hostengine.sim import machine

        folder, root = machine.prepare(options.state_dir, options.simulate)
        state.on_remade.append(partial(machine.prepare, options.state_dir, options.simulate))
        driver = [*PYTHON, "hostengine.sim.driver", str(root)]
        log.info("the GPUs are simulated: `hostengine-sim` changes them, and deleting %s starts afresh", folder)
    elif os.geteuid():
        log.info("not running as root: a field that needs root has the reason no_permission")
    about = About(os.environ.get("NODE_NAME") or socket.gethostname(), time.time(), bool(options.simulate), socket_path)
    sysfs = Sysfs(root)
    driver += [str(root), *_root_flags(options)]
    try:
        engine = Engine(about, Database(folder, (*TABLES, ARRIVALS, PORTS), state), sysfs, options.expect_gpus)
    except OSError as error:
        raise StartError(f"cannot read the host's sys/ and proc/: {error}") from None
    add_collectors(engine, sysfs, driver, options.checks)
    return engine, root


def _root_flags(options: Options) -> list[str]:
    return [f"{ROOT_FLAG}{folder}" for folder in options.driver_roots]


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

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    return stopping
