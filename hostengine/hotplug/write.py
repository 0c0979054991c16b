"""Changes a device's driver, or resets it: `ROOT VERB ADDRESS`. It is a process, since that can block for good."""

import errno
import glob
import os
import sys

VFIO = "vfio-pci"
GROUP_IS_OPEN = 3  # The exit code of check-group.


def write(root: str, verb: str, address: str) -> None:
    bus = os.path.join(root, "sys/bus/pci")
    device = f"{bus}/devices/{address}"
    if verb == "to-vfio":
        _to_vfio(bus, device, address)
    elif verb == "from-vfio":
        _put(f"{device}/driver_override", "\n")
        if driver_of(device) == VFIO:
            _put(f"{device}/driver/unbind", address)
    elif verb == "probe":
        _put(f"{bus}/drivers_probe", address)
    elif verb == "check-group":
        _check_group(root, device)
    else:
        _write_for_nvidia(bus, device, verb, address)


def _write_for_nvidia(bus: str, device: str, verb: str, address: str) -> None:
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


def _to_vfio(bus: str, device: str, address: str) -> None:
    """By the override, since vfio-pci's new_id would also take every other card of that model."""
    _put(f"{device}/driver_override", VFIO)
    driver = driver_of(device)
    if driver == "nvidia":  # Only the engine can unbind that safely.
        sys.exit(f"nvidia has taken {address} again")
    if driver not in (None, VFIO):
        _put(f"{device}/driver/unbind", address)
    _put(f"{bus}/drivers_probe", address)
    if driver_of(device) != VFIO:  # A probe that fails is no error of the write.
        sys.exit(f"{VFIO} did not take {address}: the kernel's log may say why")


def _check_group(root: str, device: str) -> None:
    """A group opens only once, and not while one of its devices is open. So no guest is missed, in any container."""
    if driver_of(device) != VFIO:
        return
    group = group_of(device)
    node = f"/dev/vfio/{group}"
    try:
        os.close(os.open(root.rstrip("/") + node, os.O_RDWR))
    except OSError as error:
        if error.errno != errno.EBUSY:
            sys.exit(f"the engine cannot open {node}: {error.strerror}")
        print(f"a virtual machine has IOMMU group {group} open{_holder(root, node)}", file=sys.stderr)
        sys.exit(GROUP_IS_OPEN)


def _holder(root: str, node: str) -> str:
    for link in glob.iglob("proc/[0-9]*/fd/*", root_dir=root):
        try:
            if os.readlink(os.path.join(root, link)) == node:
                return f" (process {link.split('/')[1]})"
        except OSError:  # It has been closed.
            continue
    return ""


def _put(path: str, text: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(text.encode())
    except OSError as error:
        sys.exit(f"cannot write to {path}: {error.strerror}")


def driver_of(device: str) -> str | None:
    return _linked_name(f"{device}/driver")


def group_of(device: str) -> str | None:
    return _linked_name(f"{device}/iommu_group")


def _linked_name(link: str) -> str | None:
    try:
        return os.path.basename(os.readlink(link))
    except FileNotFoundError:
        return None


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
