"""Where an engine listens and keeps its token. The engine and the client share this file."""

import ipaddress
import os
import socket
import stat
import zlib

from dcgmi_py.bounded import read_bytes

API_PORT = 5555
TOKEN_BYTES = 4096
SYSTEM_STATE_DIR = "/var/lib/hostengine"
SOCKET = "/run/hostengine/socket"
REMOTE_SCHEMES = ("ssh", "kubectl")
SIMULATED_HEADER = "hostengine-simulated"
RESERVATION_MEMFD = "hostengine-reservation-"  # The start of its name. A key follows.


def default_state_dir(simulated: bool = False) -> str:
    if os.geteuid() == 0 and not simulated:
        return SYSTEM_STATE_DIR
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return os.path.join(base, "hostengine-simulated" if simulated else "hostengine")


def default_socket(state_dir: str) -> str:
    """Each state folder has its own socket. Only that of the system's folder is where every user can reach it."""
    if os.path.realpath(state_dir) == os.path.realpath(SYSTEM_STATE_DIR):
        return SOCKET
    return private_socket(state_dir)


def private_socket(state_dir: str) -> str:
    """Not in the state folder, since some tools cannot copy a folder that has a socket."""
    return f"/tmp/hostengine-{os.geteuid()}/{zlib.crc32(os.fsencode(os.path.realpath(state_dir))):08x}"


def is_private(folder: str) -> bool:
    """Whether only this user can use the folder. In /tmp, another user may have made it first."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def read_token(path: str) -> str:
    """The token in a file, which may have a byte order mark. Raises OSError or ValueError."""
    return checked_token(read_bytes(path, TOKEN_BYTES, waits_for_pipe=True).decode("utf-8-sig", "replace"), path)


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
        host = text
        port = ""
    port = port or str(default_port)
    is_port = port.isascii() and port.isdigit() and 0 < int(port) < 65536
    is_host = not any(character in "/@" or character <= " " for character in host)
    if not (is_port and is_host):
        raise ValueError(f"{text!r} is not an address: give HOST or HOST:PORT, with a port from 1 to 65535")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_served(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # Its queue is full.
    return True


def local_engine() -> str:
    """The address of this machine's engine: the system's socket, or else the user's own, or else the TCP port."""
    if is_served(SOCKET):
        return f"unix://{SOCKET}"
    own = private_socket(default_state_dir())
    if is_private(os.path.dirname(own)) and is_served(own):
        return f"unix://{own}"
    return "localhost"
