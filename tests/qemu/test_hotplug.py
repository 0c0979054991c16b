"""The engine, under its unit, while a real kernel binds, unbinds, resets and removes its cards."""

import pytest

from tests.qemu.guest import ALL_OK, DRIVER, address, device, until

pytestmark = pytest.mark.qemu

UNBOUND = {0: "ok", 1: "unbound"}
VANISHED = {0: "ok", 1: "vanished"}
LISTEN = """
import asyncio, os
from hostengine.hotplug.uevents import follow_uevents

async def main():
    woken = asyncio.Event()
    follow_uevents(woken.set)
    os.system("{command}")
    await asyncio.wait_for(woken.wait(), 60)

asyncio.run(main())
"""
# A descriptor that waits in a socket holds its file, and no process shows it.
HOLD_UNSEEN = """
import os, signal, socket
sender, receiver = socket.socketpair()
with open("/dev/nvidia{minor}") as node:
    socket.send_fds(sender, [b"."], [node.fileno()])
os.mkdir("/run/held")
signal.pause()
"""


def test_the_engine_lets_go_for_an_unbind_by_hand(guest):
    guest.write(f"{DRIVER}/unbind", address(1))  # It returns only once nothing holds the card.
    assert f"remove device {address(1)} with non-zero usage count" in guest.run("dmesg")
    until(guest.states, UNBOUND)
    assert guest.problems() == []
    guest.write(f"{DRIVER}/bind", address(1))


def test_the_kernels_uevents_wake_the_engine(guest):
    for verb in ("unbind", "bind"):
        guest.write("/run/listen.py", LISTEN.format(command=f"echo {address(1)} > {DRIVER}/{verb}"))
        guest.run("/opt/hostengine/bin/python /run/listen.py")
    assert "polling alone" not in guest.run("journalctl --unit hostengine")


def test_a_job_blocks_an_unbind_and_the_engine_goes_on(guest):
    with guest.job(1) as pid:
        assert f"sleep (process {pid}, nobody)" in guest.run("dcgmi_py set --unbind 1", exits=222)
        guest.run(f"echo {address(1)} > {DRIVER}/unbind &")
        until(guest.states, UNBOUND)
        assert guest.driver_of(1) is None
        guest.run("systemctl restart hostengine")  # A start must not wait for the device's lock either.
        until(guest.states, UNBOUND)
        (holder,) = guest.get("gpus/1/holders")
        assert (holder["pid"], holder["unit"]) == (pid, "job.service")
        assert "still busy" in guest.run("dcgmi_py set --bind 1", exits=222)
        assert guest.exists(f"/proc/driver/nvidia/gpus/{address(1)}")
    until(lambda: guest.exists(f"/proc/driver/nvidia/gpus/{address(1)}"), False)
    guest.run("dcgmi_py set --bind 1")


def test_the_engine_unbinds_after_letting_go_and_follows_new_minor_numbers(guest):
    waits = guest.run("dmesg").count("non-zero usage count")
    guest.run("dcgmi_py set --unbind 0; dcgmi_py set --unbind 1")
    assert (guest.driver_of(0), guest.driver_of(1)) == (None, None)
    assert guest.run("dmesg").count("non-zero usage count") == waits
    guest.run("dcgmi_py set --bind 1; dcgmi_py set --bind 0")
    assert {slot: (gpu["id"], gpu["minor"]) for slot, gpu in guest.gpus().items()} == {0: (0, 1), 1: (1, 0)}


def test_an_xid_in_the_kernels_log_is_counted_once_and_a_reset_clears_it(guest):
    before = len(guest.events("xid"))
    guest.run(f"echo 'NVRM: Xid (PCI:{address(0)[:-2]}): 79, from a program' > /dev/kmsg")
    guest.raise_xid(1, 48)
    assert {incident["gpu"] for incident in until(guest.incidents)} == {1}
    guest.run("systemctl restart hostengine")
    until(guest.states, ALL_OK)
    assert until(guest.incidents)
    assert "is reset" in guest.run("dcgmi_py set --reset 1")
    assert [event["data"]["xid"] for event in guest.events("xid")[before:]] == [48]


def test_a_reset_whose_unbind_is_stuck_in_the_kernel_outlasts_a_kill(guest):
    guest.write("/run/hold.py", HOLD_UNSEEN.format(minor=guest.gpus()[1]["minor"]))
    guest.run("systemd-run --unit holder python3 /run/hold.py")
    try:
        until(lambda: guest.exists("/run/held"))
        guest.run("dcgmi_py set --reset 1 &")
        until(guest.states, UNBOUND)
        guest.kill_engine("KILL")  # systemd cannot end the process that writes, and gives up on it.
        until(guest.states, UNBOUND)
        until(guest.problems, ["reset_unfinished"])
    finally:
        guest.run("systemctl stop holder; rmdir /run/held")


def test_a_card_that_has_no_way_to_be_reset_goes_back_to_its_driver(guest):
    guest.write(f"{device(1)}/reset_method", "\n")
    try:
        assert "no way to reset" in guest.run("dcgmi_py set --reset 1", exits=253)
        assert guest.driver_of(1) == "nvidia"
    finally:
        guest.write(f"{device(1)}/reset_method", "default")


def test_remove_and_rescan(guest):
    guest.write(f"{device(1)}/remove", "1")
    until(guest.states, VANISHED)
    assert guest.problems() == ["slot_empty"]
    guest.write("/sys/bus/pci/rescan", "1")


def test_a_card_is_unplugged_and_plugged_in(guest):
    guest.unplug(1)
    until(guest.states, VANISHED)
    assert guest.problems() == ["slot_empty"]
    guest.plug(1)


def test_a_card_on_vfio_is_left_alone(guest):
    assert guest.exists(f"{device(1)}/iommu_group")
    guest.run("modprobe vfio-pci; dcgmi_py set --unbind 1")
    guest.write(f"{device(1)}/driver_override", "vfio-pci")
    guest.write("/sys/bus/pci/drivers_probe", address(1))
    until(guest.states, {0: "ok", 1: "vfio-pci"})
    assert "belongs to vfio-pci" in guest.run("dcgmi_py set --reset 1", exits=None)
    assert guest.incidents() == []
    guest.write("/sys/bus/pci/drivers/vfio-pci/unbind", address(1))
    until(guest.states, UNBOUND)
    try:
        assert "driver_override" in guest.run("dcgmi_py set --bind 1", exits=253)
    finally:
        guest.write(f"{device(1)}/driver_override", "\n")
        guest.run("dcgmi_py set --bind 1")


def test_the_module_unloads_only_while_the_engine_is_detached(guest):
    assert "in use" in guest.run("rmmod nvidia", exits=1)
    guest.run("dcgmi_py maintenance -- sh -ec 'rmmod nvidia; rm /dev/nvidia*; modprobe nvidia'")
    assert guest.states() == ALL_OK


def test_a_reboot_ends_a_detach_and_a_fatal_pcie_error_and_an_empty_slot_is_remembered(guest):
    # QEMU passes an error on only with SERR# enabled. Its firmware does that, but not for a card that was plugged in.
    guest.run(rf"printf '\001' | dd of={device(1)}/config bs=1 seek=5 conv=notrunc")
    guest.monitor("human-monitor-command", **{"command-line": "pcie_aer_inject_error card1 MALF_TLP"})
    until(lambda: [(each["rule"], each["severity"]) for each in guest.incidents()], [("pcie_fatal_logged", "failure")])
    guest.run("dcgmi_py set --detach-driver; systemctl restart hostengine")
    assert guest.get("driver")["state"] == "detached"
    guest.unplug(0)
    guest.reboot()
    until(guest.states, {1: "ok"})
    assert (guest.gpus()[1]["id"], guest.problems()) == (1, ["slot_empty"])
    guest.plug(0)
    until(guest.states, ALL_OK)
    assert guest.gpus()[0]["id"] == 0
