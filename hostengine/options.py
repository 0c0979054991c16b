"""The engine's command line."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dcgmi_py import __version__
from dcgmi_py.locations import API_PORT, default_state_dir, is_loopback, join_address, split_address
from hostengine.core import limits
from hostengine.sim.presets import DEFAULT_PRESET, PRESETS

METRICS_PORT = 9400
ACTIONS_DIR = "/etc/hostengine/actions"
LOOPBACK = "127.0.0.1"

Address = tuple[str, int]


@dataclass(frozen=True)
class Options:
    listen: Address
    metrics_listen: Address
    state_dir: Path
    host_root: Path
    actions_dir: Path
    interval_s: float
    expect_gpus: int
    tls_cert: str | None
    tls_key: str | None
    simulate: str | None


def parse(arguments: Sequence[str] | None = None) -> Options:
    parser = _parser()
    given = parser.parse_args(arguments)
    metrics_listen = given.metrics_listen or (LOOPBACK if given.simulate else "", METRICS_PORT)
    host_root = Path(given.host_root or "/").absolute()
    if bool(given.tls_cert) != bool(given.tls_key):
        parser.error("--tls-cert and --tls-key go together")
    if given.simulate and given.host_root:
        parser.error("--simulate brings its own host, so it cannot take --host-root")
    if given.simulate and not (is_loopback(given.listen[0]) and is_loopback(metrics_listen[0])):
        parser.error(f"a simulated engine listens on loopback only: give {LOOPBACK}:PORT")
    if not (is_loopback(given.listen[0]) or given.tls_cert or given.unsafe_no_tls):
        parser.error(
            f"--listen {join_address(*given.listen)} would take the token over the network in the clear: "
            "give --tls-cert and --tls-key, or --unsafe-no-tls"
        )
    if not os.path.isdir(host_root):
        parser.error(f"--host-root {host_root} is not a folder")
    return Options(
        listen=given.listen,
        metrics_listen=metrics_listen,
        state_dir=Path(given.state_dir or default_state_dir(bool(given.simulate))).absolute(),
        host_root=host_root,
        actions_dir=Path(given.actions_dir).absolute(),
        interval_s=given.collect_interval / 1000,
        expect_gpus=given.expect_gpus,
        tls_cert=given.tls_cert,
        tls_key=given.tls_key,
        simulate=given.simulate,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hostengine",
        description="Monitors NVIDIA GPUs, and stays up while they and the driver come and go.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"hostengine {__version__}")
    add(
        "--listen",
        type=partial(_address, port=API_PORT),
        default=(LOOPBACK, API_PORT),
        metavar="HOST:PORT",
        help=f"the REST API's address (default {LOOPBACK}:{API_PORT})",
    )
    add(
        "--metrics-listen",
        type=partial(_address, port=METRICS_PORT),
        metavar="HOST:PORT",
        help=f"the address of /metrics, /health and /ready (default :{METRICS_PORT}, every interface)",
    )
    add("--state-dir", metavar="DIR", help="for the token and the database (default /var/lib/hostengine for root)")
    add("--host-root", metavar="DIR", help="where the host's sys/, proc/ and dev/ are (default /)")
    add("--actions-dir", metavar="DIR", default=ACTIONS_DIR, help=f"programs that policies may run ({ACTIONS_DIR})")
    add(
        "-c",
        "--collect-interval",
        type=_whole_number(round(limits.MIN_INTERVAL_S * 1000), limits.MAX_INTERVAL_S * 1000),
        default=1000,
        metavar="MILLISECONDS",
        help="how often the fields on /metrics are sampled (default 1000)",
    )
    add(
        "--expect-gpus",
        type=_whole_number(0, 1024),
        default=0,
        metavar="N",
        help="fewer bound GPUs than this is a failure of the node",
    )
    add("--tls-cert", metavar="FILE", help="serve the REST API over TLS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="the certificate's PEM key, without a passphrase")
    add("--unsafe-no-tls", action="store_true", help="allow --listen beyond loopback without TLS")
    add(
        "--simulate",
        nargs="?",
        const=DEFAULT_PRESET,
        choices=PRESETS,
        metavar="PRESET",
        help=f"monitor a simulated machine: {' or '.join(PRESETS)} (default {DEFAULT_PRESET})",
    )
    return parser


def _address(text: str, port: int) -> Address:
    try:
        return split_address(f"{LOOPBACK}:{text}" if text.isdigit() else text, port)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return convert
