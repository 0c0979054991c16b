"""The engine's own flags."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dcgmi_py import __version__
from dcgmi_py.locations import (
    API_PORT,
    SOCKET,
    default_socket,
    default_state_dir,
    is_loopback,
    join_address,
    private_socket,
)
from dcgmi_py.yaml_file import UnusableFile
from hostengine.collectors.checks import CheckSettings
from hostengine.core.entity import GPU
from hostengine.export.settings import ExportSettings
from hostengine.modules.repair.settings import Level
from hostengine.modules.reservations import Quota
from hostengine.modules.tenants import TenantSettings
from hostengine.options import dcgm, exporter, values
from hostengine.options.configured import Config
from hostengine.options.dcgm import DcgmSettings
from hostengine.options.values import LOOPBACK, Address
from hostengine.schedulers.kubernetes.settings import KubernetesSettings
from hostengine.sim import SimulationError
from hostengine.sim.presets import DEFAULT_PRESET, PRESETS

if TYPE_CHECKING:
    from hostengine.sim.recording import Recording

ACTIONS_DIR = "/etc/hostengine/actions"


@dataclass(frozen=True)
class Options:
    listen: Address
    metrics_listen: Address
    socket: Path | None  # One that was asked for.
    default_socket: Path | None  # Used if none was asked for. The engine starts even if it cannot have this one.
    dcgm: DcgmSettings
    state_dir: Path
    host_root: Path
    actions_dir: Path
    checks: CheckSettings
    driver_roots: list[Path]
    watch_health: bool
    export: ExportSettings
    tenants: TenantSettings
    debug: bool
    log_as_json: bool
    expect_gpus: int
    recorder_mb: int
    reservation_quota: Quota
    scheduler: str | None
    node_name: str | None  # Only if it was given, as each scheduler has a default of its own.
    repair: Level
    kubernetes: KubernetesSettings
    tls_cert: str | None
    tls_key: str | None
    tls_admin_ca: str | None
    simulate: "str | Recording | None"  # A preset's name, or a recording.
    config_path: Path | None
    config: Config  # Of its flags, only those that nothing overrides.
    only_checks: bool
    read_again: Callable[[], "Options"] = field(compare=False)  # It can block, and raises BadOptions.


class BadOptions(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It does not exit, since a reload gets here too."""
        raise BadOptions(message)


def parse(arguments: Sequence[str] | None = None) -> Options:
    words = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    try:
        return _with_config(parser, parser.parse_args(words), {word.partition("=")[0] for word in words})
    except BadOptions as error:
        argparse.ArgumentParser.error(parser, str(error))


def _with_config(parser: argparse.ArgumentParser, command_line: argparse.Namespace, typed: set[str]) -> Options:
    """Reads the file, which gives the flags that were not typed. Raises BadOptions."""
    given = copy(command_line)
    try:
        file = _load_config(given.config, parser) if given.config else Config()
    except UnusableFile as error:
        parser.error(str(error))
    taken = exporter.fill_in_absent_flags(parser, given, file.flags)
    own = file.flags.keys() - {flag.key for flag in exporter.FLAGS}
    overridden = {action.dest for action in parser._actions if typed.intersection(action.option_strings)}
    for name in own - overridden:
        setattr(given, name, file.flags[name].value)
        taken.add(name)
    unused = [f"flags.{flag.key}" for name, flag in file.flags.items() if name not in taken]
    if given.expect_gpus and GPU in file.expected and file.expected[GPU].at_least not in (0, given.expect_gpus):
        unused.append("expect.gpu.count")
    flags = {name: flag for name, flag in file.flags.items() if name in taken}
    file = file._replace(flags=flags, overridden=tuple(unused))
    try:
        return _options(parser, given, file, partial(_with_config, parser, command_line, typed))
    except BadOptions as error:
        # The flags that do not go together are named as on the command line, so this adds where they stand.
        mentioned = {name.replace("-", "_") for name in re.findall(r"--([a-z-]+)", str(error))}
        places = [f"{flag.place}: flags.{flag.key}: " for flag in file.flags.values() if flag.key in mentioned]
        parser.error("".join([*places[:1], str(error)]))


def _options(
    parser: argparse.ArgumentParser, given: argparse.Namespace, file: Config, read_again: Callable[[], Options]
) -> Options:
    metrics_listen = given.metrics_listen or (LOOPBACK if given.simulate else "", exporter.METRICS_PORT)
    host_root = Path(given.host_root or "/").absolute()
    if bool(given.tls_cert) != bool(given.tls_key):
        parser.error("--tls-cert and --tls-key go together")
    if given.tls_admin_ca and not given.tls_cert:
        parser.error("--tls-admin-ca needs --tls-cert and --tls-key")
    if given.simulate and (given.host_root or given.driver_root):
        parser.error("--simulate brings its own host, so it cannot take --host-root or --driver-root")
    if given.simulate and not (is_loopback(given.listen[0]) and is_loopback(metrics_listen[0])):
        parser.error(f"a simulated engine listens on loopback only: give {LOOPBACK}:PORT")
    if not (is_loopback(given.listen[0]) or given.tls_cert or given.unsafe_no_tls):
        parser.error(
            f"--listen {join_address(*given.listen)} would take the token over the network in the clear: "
            "give --tls-cert and --tls-key, or --unsafe-no-tls"
        )
    if given.repair != Level.OFF and not given.scheduler:
        parser.error(f"--repair {given.repair} needs --scheduler slurm or --scheduler kubernetes")
    if given.simulate and given.scheduler and not given.node_name:
        parser.error("--simulate with --scheduler needs --node-name, since a simulated fault drains that real node")
    if not os.path.isdir(host_root):
        parser.error(f"--host-root {host_root} is not a folder")
    state_dir = Path(given.state_dir or default_state_dir(bool(given.simulate))).absolute()
    usual_socket = Path(private_socket(str(state_dir)) if given.simulate else default_socket(str(state_dir)))
    return Options(
        listen=given.listen,
        metrics_listen=metrics_listen,
        socket=Path(given.socket).absolute() if given.socket else None,
        default_socket=usual_socket if given.socket is None else None,
        dcgm=dcgm.settings(parser, given),
        state_dir=state_dir,
        host_root=host_root,
        actions_dir=Path(given.actions_dir).absolute(),
        checks=CheckSettings(
            folder=given.checks_dir,
            interval_s=given.checks_interval,
            timeout_s=given.checks_timeout,
            user=given.checks_user,
            sees_host=given.checks_view == "host",
        ),
        driver_roots=[Path(root).absolute() for root in given.driver_root],
        watch_health=given.watch_health,
        export=exporter.settings(given),
        tenants=TenantSettings(given.names_for_local_users, given.names_on_metrics, given.idle_after),
        debug=given.debug,
        log_as_json=given.log_format == "json",
        expect_gpus=given.expect_gpus,
        recorder_mb=given.recorder_mb,
        reservation_quota=Quota(given.reserve_max_gpus, given.reserve_max_seconds),
        scheduler=given.scheduler,
        node_name=given.node_name,
        repair=Level(given.repair),
        kubernetes=KubernetesSettings(given.kubernetes_drain, given.kubernetes_gpu_nodes, given.reboot_sentinel),
        tls_cert=given.tls_cert,
        tls_key=given.tls_key,
        tls_admin_ca=given.tls_admin_ca,
        simulate=given.simulate,
        config_path=given.config,
        config=file,
        only_checks=given.check,
        read_again=read_again,
    )


def _load_config(path: Path, parser: argparse.ArgumentParser) -> Config:
    from hostengine.options import config

    return config.load(path, parser)


def _config_path(text: str) -> Path:
    """An empty variable must not start an engine that has no declaration."""
    if not text:
        raise argparse.ArgumentTypeError("it needs the name of a file")
    return Path(text).absolute()


def _node_name(text: str) -> str:
    """Slurm would take a comma or brackets for a list of nodes."""
    if not re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of one node")
    return text


def _sentinel(text: str) -> str:
    """A file that outlasted the boot would make kured reboot the node again and again."""
    if not re.fullmatch(r"/run(/\w[\w.-]{0,200})+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file under /run, which a reboot empties")
    return text


def _simulated(text: str) -> "str | Recording":
    """The file is read here and once, so that a bad one is refused before anything is written, and a pipe works."""
    if text in PRESETS:
        return text
    if not os.path.lexists(text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a file nor one of the presets {', '.join(PRESETS)}")
    from hostengine.sim.recording import load

    try:
        return load(text)
    except SimulationError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hostengine",
        description="Monitors NVIDIA GPUs, and stays up while they and the driver come and go.",
        usage="hostengine [FLAGS]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"hostengine {__version__}")
    add(
        "--config",
        type=_config_path,
        metavar="FILE",
        help="the YAML file with flags, what the node should have, groups and policies; SIGHUP reloads it",
    )
    add("--check", action="store_true", help="check the flags and the files that they name, and start nothing")
    add(
        "--listen",
        type=partial(values.address, port=API_PORT),
        default=(LOOPBACK, API_PORT),
        metavar="HOST:PORT",
        help=f"the REST API's address (default {LOOPBACK}:{API_PORT})",
    )
    add(
        "--socket",
        metavar="PATH",
        help=f"the API's Unix socket (default {SOCKET}, or one in /tmp/hostengine-UID for another state folder)",
    )
    add("--no-socket", dest="socket", action="store_const", const="", help="serve the API on its port alone")
    add("--state-dir", metavar="DIR", help="for the token and the database (default /var/lib/hostengine for root)")
    add("--host-root", metavar="DIR", help="where the host's sys/, proc/ and dev/ are (default /)")
    add("--actions-dir", metavar="DIR", default=ACTIONS_DIR, help=f"programs that policies may run ({ACTIONS_DIR})")
    add(
        "--checks-dir",
        type=values.path,
        metavar="DIR",
        help="a site's checks, which answer as Nagios's plugins do (default: the host's /etc/hostengine/checks)",
    )
    add(
        "--checks-interval",
        type=values.whole_number(1, 86_400),
        default=CheckSettings.interval_s,
        metavar="SECONDS",
        help="from one start of a check to the next (default %(default)s)",
    )
    add(
        "--checks-timeout",
        type=values.whole_number(1, 3600),
        default=CheckSettings.timeout_s,
        metavar="SECONDS",
        help="a check that takes longer is killed (default %(default)s)",
    )
    add("--checks-user", type=values.user, metavar="USER", help="NAME, UID or UID:GID to run checks (default nobody)")
    add(
        "--checks-view",
        type=values.one_of("host", "engine"),
        default="host",
        metavar="host|engine",
        help="whose mounts and network the checks see (default host)",
    )
    roots = "where the driver's files are, for a container; may repeat, and the first with the library counts"
    add("--driver-root", metavar="DIR", action="append", default=[], help=roots)
    add(
        "--watch-health",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="watch the health of all GPUs, whatever clients set or clear (default on)",
    )
    add(
        "--expect-gpus",
        type=values.whole_number(0, 1024),
        default=0,
        metavar="N",
        help="fewer bound GPUs than this is a failure of the node",
    )
    add(
        "--recorder-mb",
        type=values.whole_number(10, 100_000),
        default=100,
        metavar="MB",
        help="disk space for the flight recorder's recordings and the cards' records (default 100)",
    )
    add(
        "--reserve-max-gpus",
        type=values.whole_number(1, 1024),
        metavar="N",
        help="how many GPUs one user may have reserved at a time (default: all)",
    )
    add(
        "--reserve-max-seconds",
        type=values.whole_number(1, 366 * 86_400),
        metavar="SECONDS",
        help="a user's reservation ends after this long, though its command goes on (default: with its command)",
    )
    add(
        "--names-for-local-users",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="show everyone on the Unix socket who uses the GPUs (default off: each user sees their own)",
    )
    add(
        "--names-on-metrics",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="show users, programs and containers on /metrics (default off: only pods and jobs)",
    )
    add(
        "--idle-after",
        type=values.whole_number(1, 30 * 86_400),
        default=TenantSettings().idle_after_s,
        metavar="SECONDS",
        help="a GPU that is held and does no work for this long is named as idle (default %(default)s)",
    )
    add("--scheduler", choices=("slurm", "kubernetes"), help="where this node's health is shown, and it is drained")
    add("--node-name", type=_node_name, metavar="NAME", help="its name there (default: $NODE_NAME, or the host's name)")
    add(
        "--repair",
        choices=[level.value for level in Level],
        default=Level.OFF.value,
        help="how far the repair of a sick node may go; dry-run only journals what it would do (default off)",
    )
    defaults = KubernetesSettings()
    add(
        "--kubernetes-drain",
        choices=("taint", "cordon"),
        default=defaults.drain,
        help="how new pods are kept off the node (default %(default)s)",
    )
    add(
        "--kubernetes-gpu-nodes",
        default=defaults.gpu_nodes,
        metavar="SELECTOR",
        help="the labels of the nodes that the breaker counts (default %(default)s)",
    )
    add(
        "--reboot-sentinel",
        type=_sentinel,
        default=defaults.reboot_sentinel,
        metavar="FILE",
        help="the host's file that kured watches (default %(default)s)",
    )
    add("--tls-cert", metavar="FILE", help="serve the REST API over TLS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="the certificate's PEM key, without a passphrase")
    add("--tls-admin-ca", metavar="FILE", help="a client certificate from this PEM CA counts as the token does")
    add("--unsafe-no-tls", action="store_true", help="allow --listen beyond loopback without TLS")
    add(
        "--simulate",
        nargs="?",
        const=DEFAULT_PRESET,
        type=_simulated,
        metavar="PRESET|FILE",
        help=f"monitor a simulated machine: {', '.join(PRESETS)} (default {DEFAULT_PRESET}), "
        "or a real one replayed from a file with its `nvidia-smi -q -x`",
    )
    dcgm.add_flags(parser)
    exporter.add_flags(parser)
    return parser
