"""What the engine says where a real kernel refuses a write, and that the simulator refuses the same."""

import errno
import os

import pytest

from hostengine.hotplug.write import write
from hostengine.sim import SimulationError
from hostengine.sim.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine.build(tmp_path, ["a6000", "a6000"])


def set_override(machine, driver):
    machine.write_sysfs(f"sys/bus/pci/devices/{machine.world.cards[0].address}/driver_override", driver)


def test_a_bind_names_the_override_that_prevents_it(machine):
    address = machine.world.cards[0].address
    machine.write_sysfs("sys/bus/pci/drivers/nvidia/bind", "")
    set_override(machine, "vfio-pci")
    with pytest.raises(SystemExit, match="driver_override keeps it for vfio-pci"):
        write(str(machine.root), "bind", address)
    for harmless in ("(null)", "nvidia"):
        set_override(machine, harmless)
        write(str(machine.root), "bind", address)
    assert (machine.root / "sys/bus/pci/drivers/nvidia/bind").read_text() == address


def test_the_simulated_driver_leaves_a_card_with_an_override(machine):
    set_override(machine, "vfio-pci")
    machine.unload()
    machine.load()
    assert [machine.driver_of(card) for card in machine.world.cards] == [None, "nvidia"]
    with pytest.raises(SimulationError, match="vfio-pci"):
        machine.bind(0)
    machine.bind(0, "vfio-pci")


@pytest.mark.parametrize(("number", "words"), [(errno.ENOTTY, "no way to reset"), (errno.EIO, "Input/output error")])
def test_a_reset_that_the_kernel_refuses_says_why(machine, monkeypatch, number, words):
    def refuse(file, text):
        os.close(file)
        raise OSError(number, os.strerror(number))

    address = machine.world.cards[0].address
    machine.write_sysfs(f"sys/bus/pci/devices/{address}/reset", "")
    monkeypatch.setattr(os, "write", refuse)
    with pytest.raises(SystemExit, match=words):
        write(str(machine.root), "reset", address)


def test_a_card_that_is_gone_is_not_said_to_lack_a_reset(machine):
    with pytest.raises(SystemExit, match="reset: No such file"):
        write(str(machine.root), "reset", "0000:ff:00.0")
