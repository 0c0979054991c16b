import os
import subprocess
import sys
from pathlib import Path

import pytest

from hostengine.core.host import Host
from hostengine.hotplug.sysfs import Sysfs
from hostengine.sim import SimulationError
from hostengine.sim.machine import Machine
from tests.harness import PROJECT, can_unshare, run

FIRST, SECOND = "00000000:18:00.0", "00000000:1F:00.0"


@pytest.fixture
def machine(tmp_path):
    return Machine.build(tmp_path, ["h100", "h100"])


def bound(host):
    return sorted(binding.bus_id for binding in host.bound)


def test_an_empty_root_has_no_module_and_no_cards(tmp_path):
    assert Sysfs(tmp_path).poll() == Host()


def test_an_unbind_shows_before_it_completes(machine):
    sysfs = Sysfs(machine.root)
    with machine.job(0), pytest.raises(SimulationError, match="still held"):
        machine.unbind(0, timeout_s=0)
    host = sysfs.poll()
    assert (bound(host), host.leaving, host.cards) == ([SECOND], {FIRST}, {FIRST: None, SECOND: "nvidia"})
    machine.unbind(0, timeout_s=0)
    assert not sysfs.poll().leaving


def test_a_rebind_between_two_polls_is_a_new_binding(machine):
    sysfs = Sysfs(machine.root)
    before = sysfs.poll()
    machine.unbind(1, timeout_s=0)
    machine.bind(1)
    assert [binding.bus_id for binding in sysfs.poll().bound - before.bound] == [SECOND]


def test_a_card_is_not_bound_until_its_probe_is_over(machine):
    (machine.root / "proc/driver/nvidia/gpus/0000:18:00.0").rename(machine.root / "elsewhere")
    assert bound(Sysfs(machine.root).poll()) == [SECOND]


@pytest.mark.parametrize(
    "files",
    [
        {"vendor": "0x10de", "class": "0x040300"},
        {"vendor": "0x10de", "class": "0x068000"},
        {"vendor": "0x1002", "class": "0x030000"},
        {"vendor": "0x10de", "class": "0x030200", "physfn": ""},
    ],
    ids=["audio", "nvswitch", "amd", "virtual function"],
)
def test_other_devices_are_not_cards(machine, files):
    (device := machine.root / "sys/bus/pci/devices/0000:18:00.1").mkdir()
    for name, text in files.items():
        (device / name).write_text(f"{text}\n")
    assert list(Sysfs(machine.root).poll().cards) == [FIRST, SECOND]


def test_an_error_does_not_read_as_no_gpus(machine):
    (folder := machine.root / "sys/bus/pci/drivers/nvidia").rename(machine.root / "elsewhere")
    folder.symlink_to(folder)
    with pytest.raises(OSError, match="symbolic links"):
        Sysfs(machine.root).poll()


@pytest.mark.skipif(not can_unshare("-rn"), reason="needs a private network namespace")
def test_uevents_wake_the_engine_also_after_an_overflow():
    script = Path(__file__).with_name("send_uevents.py")
    done = run(["unshare", "-rn", sys.executable, script, os.readlink("/proc/self/ns/net")])
    if done.stdout == "no libudev\n":
        pytest.skip("needs libudev")
    assert done.stdout.split() == ["bind", "flood", "unbind"]


@pytest.mark.skipif(not can_unshare("-rn"), reason="needs a private network namespace")
@pytest.mark.parametrize("outer", ["os.readlink('/proc/self/ns/net')", "''"], ids=["the same", "unknown"])
def test_no_uevent_is_sent_unless_the_outer_namespace_was_left(outer):
    # In a private one all the same, so that a guard which fails harms nothing.
    script = f"import os; from tests.parts.send_uevents import send; send({outer}, 'bind')"
    done = subprocess.run(["unshare", "-rn", sys.executable, "-c", script], cwd=PROJECT, capture_output=True, text=True)
    assert "RuntimeError: uevents need a private network namespace" in done.stderr


def test_one_unreadable_device_hides_nothing(machine):
    (machine.root / "sys/bus/pci/devices/0000:01:00.0/vendor").mkdir(parents=True)
    assert bound(Sysfs(machine.root).poll()) == [FIRST, SECOND]
