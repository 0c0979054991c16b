"""Debian under QEMU's software emulation, with an IOMMU, two cards that pass for GPUs, and no network but loopback.

Its /sys is the tests' own, and its disk forgets every change when it stops.
"""

import json
import shlex
import socket
import subprocess
from contextlib import contextmanager

from tests import harness
from tests.qemu import image

PATIENCE_S = 600
SLOTS = (0, 1)  # PCIe ports with hotplug.
ALL_OK = dict.fromkeys(SLOTS, "ok")
DRIVER = "/sys/bus/pci/drivers/nvidia"
SOCKET = "/run/hostengine/socket"


def address(slot):
    return f"0000:{slot + 1:02x}:00.0"


def device(slot):
    return f"/sys/bus/pci/devices/{address(slot)}"


def until(probe, expected=True):
    return harness.until(probe, expected, seconds=PATIENCE_S, pause_s=0.5)


def card(slot):
    return {"driver": "virtio-rng-pci", "id": f"card{slot}", "bus": f"slot{slot}", "aer": True}


class Guest:
    def __init__(self, folder):
        self.folder = folder
        self.console = folder / "console.log"

    def start(self):
        kernel_flags = "root=/dev/vda rw console=ttyS0 quiet intel_iommu=on mitigations=off"
        words = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none"),
            *("-machine", "q35,accel=tcg", "-cpu", "Nehalem", "-m", "2G", "-device", "intel-iommu"),
            *("-global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"),  # PCIe's own hotplug, as on servers.
            *("-kernel", image.KERNEL, "-initrd", image.INITRAMFS, "-append", kernel_flags),
            *("-drive", f"file={image.DISK},format=raw,if=virtio,snapshot=on"),
            *("-virtfs", f"local,path={harness.PROJECT},mount_tag=checkout,security_model=none,readonly=on"),
            *("-serial", f"file:{self.console}", "-qmp", f"unix:{self.folder}/monitor,server=on,wait=off"),
            *("-chardev", f"socket,id=agent,path={self.folder}/agent,server=on,wait=off"),
            *("-device", "virtio-serial", "-device", "virtserialport,chardev=agent,name=agent"),
        ]
        for slot in SLOTS:
            words += ["-device", f"pcie-root-port,id=slot{slot},slot={slot},disable-acs=on"]  # One IOMMU group.
            words += ["-device", json.dumps(card(slot))]
        self._process = subprocess.Popen(words)

    def connect(self):
        self._agent = until(lambda: self._open("agent"))
        self._monitor = until(lambda: self._open("monitor"))
        self.monitor("qmp_capabilities")
        self.run("true")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def run(self, command, exits=0):
        """Runs a shell command as root, and returns all that it prints."""
        _send(self._agent, {"command": command})
        reply = json.loads(self._agent.readline())
        assert exits in (None, reply["status"]), f"{command} exited with {reply['status']}: {reply['output']}"
        return reply["output"].strip()

    def write(self, path, text):
        self.run(f"printf %s {shlex.quote(text)} > {path}")

    def exists(self, path):
        return self.run(f"test -e {path} && echo yes", exits=None) == "yes"

    def monitor(self, command, **arguments):
        _send(self._monitor, {"execute": command, "arguments": arguments})
        reply = self._read_monitor(lambda message: "return" in message or "error" in message)
        assert "return" in reply, reply
        return reply["return"]

    def plug(self, slot):
        self.monitor("device_add", **card(slot))

    def unplug(self, slot):
        """Presses the slot's button, and waits until the kernel has turned its power off."""
        self.monitor("device_del", id=f"card{slot}")
        self.wait_for_event("DEVICE_DELETED")

    def reboot(self):
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
        self.wait_for_event("RESET")
        self.run("true")

    def wait_for_event(self, name):
        self._read_monitor(lambda message: message.get("event") == name)

    def raise_xid(self, slot, code):
        line = f"NVRM: Xid (PCI:{address(slot)[:-2]}): {code}, pid='<unknown>', name=<unknown>, from a test"
        self.write("/sys/module/nvidia/parameters/log", line)

    @contextmanager
    def job(self, slot):
        """Another user's process holds the GPU. Yields its pid."""
        node = f"/dev/nvidia{self.gpus()[slot]['minor']}"
        self.run(f"systemd-run --unit job --uid nobody sh -c 'exec sleep infinity < {node}'")
        try:
            pid = int(self.unit("MainPID", "job"))
            until(lambda: self.run(f"cat /proc/{pid}/comm"), "sleep")
            yield pid
        finally:
            self.run("systemctl stop job")

    @contextmanager
    def engine_with(self, flags):
        self.write("/etc/default/hostengine", f"HOSTENGINE_FLAGS={flags}\n")
        try:
            self.run("systemctl restart hostengine")
            until(self.states, ALL_OK)
            yield
        finally:
            self.run("rm /etc/default/hostengine; systemctl restart hostengine")

    def driver_of(self, slot):
        return self.run(f"readlink {device(slot)}/driver", exits=None).rpartition("/")[2] or None

    def unit(self, name, unit="hostengine"):
        return self.run(f"systemctl show --value --property {name} {unit}")

    def kill_engine(self, signal):
        """Returns once systemd has started another."""
        pid = self.unit("MainPID")
        self.run(f"kill -{signal} {pid}")
        until(lambda: self.unit("MainPID") not in (pid, "0") and self.unit("SubState") == "running")

    def get(self, path):
        """From the engine's API, over its socket."""
        return json.loads(self.run(f"curl -sS --fail-with-body --unix-socket {SOCKET} 'http://localhost/v1/{path}'"))

    def gpus(self):
        """By slot."""
        return {int(gpu["pci_bus_id"].split(":")[1], 16) - 1: gpu for gpu in self.get("gpus")}

    def states(self):
        """By slot: `ok`, or the reason for another state."""
        return {slot: gpu["reason"] or gpu["state"] for slot, gpu in self.gpus().items()}

    def incidents(self):
        return self.get("health")["incidents"]

    def events(self, kind):
        return [event for event in self.get("events") if event["kind"] == kind]

    def problems(self):
        return [problem["kind"] for problem in self.get("node")["problems"]]

    def _open(self, name):
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(str(self.folder / name)):
                assert self._process.poll() is None, "QEMU has ended"
                return None
            connection.settimeout(PATIENCE_S)
            return connection.makefile("rw")

    def _read_monitor(self, is_wanted):
        return next(filter(is_wanted, map(json.loads, self._monitor)))


def _send(stream, message):
    stream.write(json.dumps(message) + "\n")
    stream.flush()
