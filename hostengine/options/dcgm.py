"""The flags of DCGM's protocol."""

import argparse
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Network, IPv6Network, ip_network

from dcgmi_py.locations import API_PORT, is_loopback
from hostengine.options import values
from hostengine.options.values import LOOPBACK, Address

EVERY_INTERFACE = ("", "0.0.0.0")


@dataclass(frozen=True)
class DcgmSettings:
    is_on: bool
    listen: Address | None
    shares_port: bool  # `listen` covers the API's address, so one socket serves both.
    trusted: tuple[IPv4Network | IPv6Network, ...]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dcgm-protocol",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="serve libdcgm's clients on the socket, and on the API's port if that has no TLS (default on)",
    )
    parser.add_argument(
        "--dcgm-listen",
        type=partial(values.address, port=API_PORT),
        metavar="HOST:PORT",
        help="also serve them here, in the clear and without REST, as for a remote dcgm-exporter",
    )
    parser.add_argument(
        "--dcgm-allow-changes",
        type=_network,
        action="append",
        default=[],
        metavar="NETWORK",
        help="let any such client at this address or network change GPUs, the driver and policies; may repeat",
    )


def settings(parser: argparse.ArgumentParser, given: argparse.Namespace) -> DcgmSettings:
    listen = given.dcgm_listen
    if not given.dcgm_protocol and (listen or given.dcgm_allow_changes):
        parser.error("--no-dcgm-protocol cannot go with --dcgm-listen or --dcgm-allow-changes")
    if listen and given.simulate and not is_loopback(listen[0]):
        parser.error(f"a simulated engine listens on loopback only: give --dcgm-listen {LOOPBACK}:PORT")
    shares_port = bool(listen) and listen[0] in EVERY_INTERFACE and given.listen == (LOOPBACK, listen[1])
    if listen and (listen == given.listen or (shares_port and given.tls_cert)):
        parser.error("--dcgm-listen needs another port than that of --listen")
    return DcgmSettings(given.dcgm_protocol, listen, shares_port, tuple(given.dcgm_allow_changes))


def _network(text: str) -> IPv4Network | IPv6Network:
    """`10.0.0.7/8` is refused, since it may have been meant for one host."""
    try:
        return ip_network(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an address or a network, such as 10.0.0.0/24") from None
