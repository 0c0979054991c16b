"""Connect input and output to the engine's socket, for ssh:// and kubectl://."""

import argparse
import os
import socket
import sys
import threading
from contextlib import suppress

from dcgmi_py import Client
from dcgmi_py.arguments import require
from dcgmi_py.exits import Exit, Failure
from dcgmi_py.locations import SOCKET, local_engine
from dcgmi_py.remote import GREETING

EXAMPLE = "dcgmi_py relay"
CHUNK_BYTES = 65_536


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(client: Client, arguments: argparse.Namespace) -> None:
    address = arguments.host or local_engine()
    require(not arguments.host or address.startswith("unix://"), "--host must be unix://PATH")
    path = address.removeprefix("unix://") if address.startswith("unix://") else SOCKET
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(path)
    except OSError as error:
        raise Failure(Exit.UNREACHABLE, f"no engine answers at {path}: {error.strerror or error}") from None
    threading.Thread(target=_send_input, args=[link], daemon=True).start()
    data = GREETING
    with suppress(ConnectionResetError):
        while data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            data = link.recv(CHUNK_BYTES)


def _send_input(link: socket.socket) -> None:
    """The end of the input means that the client is gone, so its streams must end too."""
    with suppress(OSError):
        while data := os.read(0, CHUNK_BYTES):
            link.sendall(data)
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
