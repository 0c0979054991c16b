"""Handing a card over and taking it back, under the shipped unit, with the kernel's own IOMMU groups and vfio-pci."""

import json
from contextlib import contextmanager

import pytest

from tests.qemu.guest import ALL_OK, address, card, device, until

pytestmark = pytest.mark.qemu

HANDED_OVER = {0: "ok", 1: "vfio-pci"}
# What QEMU does to take a device, by the kernel's vfio.rst. It then keeps only the device's own file open.
VIRTUAL_MACHINE = """
import ctypes, fcntl, os, signal, struct, sys
SET_IOMMU, GET_STATUS, SET_CONTAINER, GET_DEVICE_FD = (ord(";") << 8 | 100 + number for number in (2, 3, 4, 6))
container = os.open("/dev/vfio/vfio", os.O_RDWR)
group = os.open(sys.argv[1], os.O_RDWR)
_, flags = struct.unpack("II", fcntl.ioctl(group, GET_STATUS, struct.pack("II", 8, 0)))
assert flags & 1, "the group is not viable"
fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
fcntl.ioctl(container, SET_IOMMU, 3)
fcntl.ioctl(group, GET_DEVICE_FD, bytearray(sys.argv[2].encode() + bytes(1)))
signal.signal(signal.SIGUSR1, lambda *_: os.close(group))
ctypes.CDLL("libsystemd.so.0").sd_notify(0, b"READY=1")
while True:
    signal.pause()
"""


@contextmanager
def virtual_machine(guest, slot):
    """Yields its pid."""
    group = guest.run(f"basename $(readlink {device(slot)}/iommu_group)")
    guest.write("/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "1")  # Whatever QEMU remaps.
    guest.write("/run/vm.py", VIRTUAL_MACHINE)
    guest.run(f"systemd-run --unit vm --service-type notify python3 /run/vm.py /dev/vfio/{group} {address(slot)}")
    try:
        yield guest.unit("MainPID", "vm")
    finally:
        guest.run("systemctl stop vm")


@contextmanager
def with_functions(guest, *drivers):
    """Plugs the second card in anew, with more functions. Without ACS they share its IOMMU group."""
    guest.unplug(1)
    for number, driver in enumerate(drivers, 1):
        guest.monitor("device_add", driver=driver, bus="slot1", addr=f"0.{number}")
    guest.monitor("device_add", **card(1), addr="0.0", multifunction=True)
    until(guest.states, ALL_OK)
    yield lambda: guest.run(f"readlink {device(1)[:-1]}[1-7]/driver | sed 's,.*/,,'").split()
    guest.unplug(1)  # The whole slot goes.
    guest.plug(1)


def in_background(guest, flags):
    guest.run(f"systemd-run --unit asked --collect dcgmi_py set {flags}")


def test_a_card_waits_for_its_job_and_for_its_virtual_machine_and_returns_to_its_group(guest):
    before = guest.gpus()[1]
    group = json.loads(guest.run(f"dcgmi_py group -c lent -a {before['id']} --format json"))["id"]
    guest.run("modprobe -r vfio-pci; systemctl start nvidia-persistenced")
    with guest.job(1) as pid:
        assert f"process {pid}" in guest.run("dcgmi_py set --hand-over 1 --wait 0", exits=222)
        in_background(guest, "--hand-over 1")
        until(lambda: "virtual machine" in guest.run("dcgmi_py select -n 2", exits=None))
        guest.kill_engine("KILL")
    until(guest.states, HANDED_OVER)
    guest.run("dcgmi_py set --hand-over 1; systemctl is-active nvidia-persistenced")
    with virtual_machine(guest, 1) as pid:
        assert f"process {pid}" in guest.run("dcgmi_py set --take-back 1 --wait 0", exits=222)
        guest.run(f"kill -USR1 {pid}")
        assert "open" in guest.run("dcgmi_py set --take-back 1 --wait 0", exits=222)
        in_background(guest, "--take-back 1")
        assert guest.incidents() == []
    until(guest.states, ALL_OK)
    guest.run("dcgmi_py set --take-back 1; systemctl is-active nvidia-persistenced")
    assert guest.run(f"cat {device(1)}/driver_override") == "(null)"
    assert guest.gpus()[1]["id"] == before["id"]
    assert guest.get(f"groups/{group}")["removed"] == []
    guest.run(f"systemctl stop nvidia-persistenced; dcgmi_py group -d {group}")


def test_the_audio_and_usb_functions_go_with_the_card(guest):
    with with_functions(guest, "intel-hda", "qemu-xhci") as drivers:
        until(drivers, ["snd_hda_intel", "xhci_hcd"])
        guest.run("dcgmi_py set --hand-over 1")
        assert drivers() == ["vfio-pci"] * 2
        with virtual_machine(guest, 1):
            assert guest.states() == HANDED_OVER
        guest.run("dcgmi_py set --take-back 1")
        assert drivers() == ["snd_hda_intel", "xhci_hcd"]


def test_an_unrelated_device_in_the_group_is_named_and_keeps_its_driver(guest):
    with with_functions(guest, "virtio-scsi-pci") as drivers:
        until(drivers, ["virtio-pci"])
        refusal = guest.run("dcgmi_py set --hand-over 1", exits=None)
        assert f"{address(1)[:-1]}1 (a disk controller, virtio-pci)" in refusal
        assert (guest.states(), drivers()) == (ALL_OK, ["virtio-pci"])
