"""Where an engine listens and keeps its token. The engine and the client share this file."""

import codecs
import ipaddress
import os
import socket

API_PORT = 5555
SYSTEM_STATE_DIR = "/var/lib/hostengine"
SOCKET = "/run/hostengine/socket"
SIMULATED_HEADER = "hostengine-simulated"


def default_state_dir(simulated: bool = False) -> str:
    if os.geteuid() == 0 and not simulated:
        return SYSTEM_STATE_DIR
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return os.path.join(base, "hostengine-simulated" if simulated else "hostengine")


def read_token(path: str) -> str:
    """The token in a file, whatever editor or shell saved it. Raises OSError or ValueError."""
    with open(path, "rb") as file:
        data = file.read(4096)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return checked_token(data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace"), path)


def checked_token(text: str, origin: str) -> str:
    token = text.strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise ValueError(f"{origin} does not hold a token, which is one word of ASCII")
    return token


def split_address(text: str, default_port: int) -> tuple[str, int]:
    """HOST, HOST:PORT, :PORT, IPV6 or [IPV6]:PORT. Raises ValueError."""
    if text.startswith("["):
        host, bracket, rest = text[1:].partition("]")
        port = rest.removeprefix(":") if bracket else "?"
    elif text.count(":") == 1:
        host, _, port = text.partition(":")
    else:
        host, port = text, ""
    port = port or str(default_port)
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536) or any(c in "/@" or c <= " " for c in host):
        raise ValueError(f"{text!r} is not an address: give HOST or HOST:PORT, with a port from 1 to 65535")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def local_engine() -> str:
    """Its socket if it has one, where no other user can have taken its place."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return "localhost" if probe.connect_ex(SOCKET) else f"unix://{SOCKET}"
