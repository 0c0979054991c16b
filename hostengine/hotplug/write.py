"""Unbinds, binds or resets one card: `ROOT VERB ADDRESS`. It is a process, since such a write can block for good."""

import os
import sys


def write(root: str, verb: str, address: str) -> None:
    is_reset = verb == "reset"
    path = f"{root}/sys/bus/pci/{f'devices/{address}' if is_reset else 'drivers/nvidia'}/{verb}"
    try:
        os.write(os.open(path, os.O_WRONLY), b"1" if is_reset else address.encode())
    except OSError as error:
        sys.exit(f"cannot write to {os.path.normpath(path)}: {error.strerror}")


if __name__ == "__main__":
    write(*sys.argv[1:])
