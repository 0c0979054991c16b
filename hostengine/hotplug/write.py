"""Unbinds, binds or resets one card: `ROOT VERB ADDRESS`. It is a process, since such a write can block for good."""

import errno
import os
import sys


def write(root: str, verb: str, address: str) -> None:
    bus = os.path.join(root, "sys/bus/pci")
    device = f"{bus}/devices/{address}"
    is_reset = verb == "reset"
    path = f"{device}/reset" if is_reset else f"{bus}/drivers/nvidia/{verb}"
    if verb == "bind" and (driver := reserved_for(device)):  # The kernel would say only "No such device".
        sys.exit(f"the card's driver_override keeps it for {driver}: write an empty line to that file first")
    try:
        os.write(os.open(path, os.O_WRONLY), b"1" if is_reset else address.encode())
    except OSError as error:
        # The file is absent if the card never had a method, and gives ENOTTY if none is left.
        if is_reset and error.errno in (errno.ENOENT, errno.ENOTTY) and os.path.exists(device):
            sys.exit("the kernel has no way to reset this card: reboot the node")
        sys.exit(f"cannot write to {path}: {error.strerror}")


def reserved_for(device: str) -> str | None:
    """The only driver that may take the card, if that is not nvidia. This waits for the device's lock."""
    try:
        with open(f"{device}/driver_override") as file:
            driver = file.read().strip()
    except FileNotFoundError:
        return None
    return None if driver in ("(null)", "", "nvidia") else driver


if __name__ == "__main__":
    write(*sys.argv[1:])
